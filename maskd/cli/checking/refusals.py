"""Every refusal of a grammar. The daemon stops at the first, so each is removed to see the next."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import maskd_client as mc
from maskd.cli.checking.pieces import MAPS, Piece, at, pieces, subschemas, value_of

# Finding each refusal takes a compile.
_MAX_PER_SCHEMA = 100
_ADVICE = ", or pass best_effort=True to have it checked when the output ends"
_CONTRADICTION = "no value can satisfy"
_NEGATING = {"not", "oneOf", "if", "maxContains"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}


def every_refusal(
    client: mc.Client, spec: mc.Spec, backend: str, first: mc.GrammarError
) -> list[mc.GrammarError]:
    """`first` is what compiling the whole grammar raised."""
    found = {str(first): first}
    for piece in pieces(spec):
        for error in _of_piece(client, piece, backend):
            found.setdefault(str(error), error)
    return list(found.values())


def _of_piece(client: mc.Client, piece: Piece, backend: str) -> Iterator[mc.GrammarError]:
    lenient = dataclasses.replace(piece.spec, best_effort=True)
    negations = [p for p, inner in subschemas(piece.schema).items() if _NEGATING & inner.keys()]
    for removed in range(_MAX_PER_SCHEMA):
        try:
            grammar = client.compile(lenient, backend)
        except mc.GrammarError as error:
            if not (removed and _may_come_from_removing(error, negations)):
                yield error
            if not _remove(piece.schema, error):
                return
            continue
        for gap in () if piece.spec.best_effort else grammar.unenforced:
            refusal = mc.GrammarError(f"{gap}{_ADVICE}")
            vars(refusal).update(vars(gap))
            yield refusal
        return
    yield mc.GrammarError(f"a schema has {_MAX_PER_SCHEMA} refusals or more; the rest are left out")


def _may_come_from_removing(error: mc.GrammarError, negations: list[str]) -> bool:
    """Under a negation, removing a keyword can itself leave no value."""
    value = value_of((error.pointer or "").rpartition("/")[0])
    return _CONTRADICTION in str(error) and any(f"{p}/".startswith(f"{value}/") for p in negations)


def _remove(root: Any, error: mc.GrammarError) -> bool:
    """False if the refusal names nothing that is in the schema."""
    if error.pointer is None:
        return False
    keyword = error.keyword
    schema = at(root, error.pointer.rpartition("/")[0] if keyword else error.pointer)
    if not isinstance(schema, dict) or not schema or (keyword and keyword not in schema):
        return False
    if not keyword:
        schema.clear()
    elif not _remove_members(keyword, schema[keyword]):
        del schema[keyword]
    return True


def _remove_members(keyword: str, value: Any) -> bool:
    """One member that is no schema must not hide the refusals of the others."""
    members: Any = ()
    if keyword in MAPS and isinstance(value, dict):
        members = value.items()
    elif keyword in _LISTS and isinstance(value, list):
        members = enumerate(value)
    bad = [key for key, member in members if not isinstance(member, dict)]
    for key in bad:
        value[key] = {}
    return bool(bad)
