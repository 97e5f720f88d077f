"""Every refusal of a grammar. The daemon stops at the first, so each is removed to see the next."""

import dataclasses
from collections.abc import Iterator

import maskd_client as mc
from maskd.cli.checking.pieces import Piece, pieces, subschemas, value_of
from maskd.grammar.schema.mend import remove
from maskd.grammar.spec import CONTRADICTION, PASSED_OVER, UNENFORCEABLE

# Finding each refusal takes a compile.
_MAX_PER_SCHEMA = 100
_NEGATING = {"not", "oneOf", "if", "maxContains"}


def every_refusal(
    client: mc.Client, spec: mc.Spec, backend: str, first: mc.GrammarError
) -> list[mc.GrammarError]:
    """`first` is what compiling the whole grammar raised."""
    found = {first._fact or str(first): first}
    for piece in pieces(spec):
        for error in _of_piece(client, piece, backend):
            found.setdefault(error._fact or str(error), error)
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
            if error.pointer is None or not remove(
                piece.schema, error.pointer, error.keyword or ""
            ):
                return
            continue
        for gap in () if piece.spec.best_effort else grammar.unenforced:
            refusal = mc.GrammarError(gap._fact)
            vars(refusal).update(vars(gap))
            refusal._cause = "" if gap._cause == PASSED_OVER else UNENFORCEABLE
            yield refusal
        return
    yield mc.GrammarError(f"a schema has {_MAX_PER_SCHEMA} refusals or more; the rest are left out")


def _may_come_from_removing(error: mc.GrammarError, negations: list[str]) -> bool:
    """Under a negation, removing a keyword can itself leave no value."""
    value = value_of((error.pointer or "").rpartition("/")[0])
    return error._cause == CONTRADICTION and any(f"{p}/".startswith(f"{value}/") for p in negations)
