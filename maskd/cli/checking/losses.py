"""Where a schema would lose data that its author seems to expect."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from maskd.cli.checking.pieces import Piece, subschemas, value_of
from maskd.grammar.spec import Problem

_ALLOWS_OTHERS = ("additionalProperties", "unevaluatedProperties")
_SPEAKS_OF_OTHERS = {"patternProperties", "propertyNames", "x-kubernetes-preserve-unknown-fields"}
# Its keys are listed somewhere else, or it is meant to be empty.
_ELSEWHERE = {"$ref", "$dynamicRef", "const", "enum", "maxProperties", "dependentSchemas"}


def losses(piece: Piece) -> Iterator[Problem]:
    by_value = defaultdict(list)
    for pointer, schema in subschemas(piece.schema).items():
        by_value[value_of(pointer)].append(schema)
    for pointer, schemas in by_value.items():
        keywords = {keyword for schema in schemas for keyword in schema}
        others = [schema[word] for schema in schemas for word in _ALLOWS_OTHERS if word in schema]
        if keywords & (_SPEAKS_OF_OTHERS | _ELSEWHERE) or any(o is not False for o in others):
            continue
        listed = {name for schema in schemas for name in _names(schema)}
        is_closed_by_default = "properties" in keywords and not piece.spec.extra_properties
        # Inside a document, an object that lists no key is free-form. A tool may take no arguments.
        is_arguments = piece.definition is not None and not pointer
        if not listed and not is_arguments and (others or (is_closed_by_default and not pointer)):
            advice = 'list its keys, or say "additionalProperties": true'
            yield Problem(f"this object can only be {{}}; {advice}", pointer, tool=piece.tool)
        elif listed and is_closed_by_default and not others:
            for key in sorted({key for schema in schemas for key in _shown(schema)} - listed):
                reason = f"its examples or its default have {key!r}, which is not listed"
                yield Problem(f"{reason} and so is never written", pointer, tool=piece.tool)


def _names(schema: dict[str, Any]) -> Iterator[str]:
    for keyword in ("properties", "required"):
        if isinstance(given := schema.get(keyword), dict | list):
            yield from (name for name in given if isinstance(name, str))


def _shown(schema: dict[str, Any]) -> Iterator[str]:
    """The keys of the objects that a schema gives as samples."""
    examples = found if isinstance(found := schema.get("examples"), list) else []
    for sample in (*examples, schema.get("example"), schema.get("default")):
        yield from sample if isinstance(sample, dict) else ()
