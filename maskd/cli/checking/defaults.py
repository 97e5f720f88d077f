"""What the default options leave out of a schema, and which options a text needs."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import maskd_client as mc
from maskd.cli.checking.pieces import Piece, subschemas, value_of
from maskd.cli.checking.trace import trace

_SPEAKS_OF_OTHERS = {"additionalProperties", "unevaluatedProperties", "patternProperties"}
_SPEAKS_OF_OTHERS |= {"propertyNames", "x-kubernetes-preserve-unknown-fields"}
_MAX_NAMED = 3
_WIDEST = {
    "--whitespace flexible": ("whitespace", "flexible"),
    "--key-order any": ("key_order", "any"),
    "--extra-properties": ("extra_properties", True),
}


def narrowings(found: list[Piece]) -> Iterator[str]:
    """Where a default loses values that the schema allows, and not only ways to write them."""
    closed, untyped = list[str](), list[str]()
    for piece in found:
        schemas = subschemas(piece.schema)
        for pointer, schema in schemas.items():
            if not isinstance(schema.get("properties"), dict):
                continue
            # A schema under `if` or `not` only tests a value, so no default narrows it.
            if {"if", "not"} & set(pointer.removeprefix(value_of(pointer)).split("/")):
                continue
            # Inside a document, one that lists none is free-form.
            if not schema["properties"] and value_of(pointer):
                continue
            place = f"#{pointer}" + (f" of tool {piece.tool!r}" if piece.tool else "")
            keywords = schema.keys() | schemas.get(value_of(pointer), {}).keys()
            if not piece.spec.extra_properties:
                closed += [place] * (not keywords & _SPEAKS_OF_OTHERS)
                is_arguments = piece.definition is not None and not pointer
                untyped += [place] * ("type" not in keywords and not is_arguments)
    if closed:
        yield (
            f"by default only the listed properties are written at {_some(closed)}; pass "
            '--extra-properties to allow others, or say "additionalProperties": false'
        )
    if untyped:
        yield f'by default a schema with properties and no "type" is an object, at {_some(untyped)}'


def flags_that_accept(client: mc.Client, spec: mc.Spec, backend: str, text: str) -> list[str]:
    """The fewest flags under which the grammar takes the text, or none if no flags help."""
    if not isinstance(spec, mc.JsonSchema | mc.Tools | mc.StructuralTag):
        return []

    def accepts(flags: tuple[str, ...]) -> bool:
        options: dict[str, Any] = dict(_WIDEST[flag] for flag in flags)
        try:
            grammar = client.compile(dataclasses.replace(spec, **options), backend)
            return bool(trace(client, grammar, text)["accepted"])
        except mc.GrammarError:
            return False

    if not accepts(tuple(_WIDEST)):
        return []
    fewer = (flags for count in (1, 2) for flags in itertools.combinations(_WIDEST, count))
    return list(next(filter(accepts, fewer), _WIDEST))


def _some(places: list[str]) -> str:
    more = len(places) - _MAX_NAMED
    return ", ".join(places[:_MAX_NAMED]) + (f" and {more} more" if more > 0 else "")
