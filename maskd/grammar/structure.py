"""Telling a grammar's *structure* from its values.

Structure is keys, punctuation and tools' names, which say little about a user. All else is a value:
a listed one, a Boolean, a string, and anything in a grammar file.
"""

from maskd._memo import MANY, remember
from maskd.grammar import cfg
from maskd.grammar.lower import Lowered
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re
from maskd.grammar.symbols import IsStructure

_PUNCTUATION = a.ranges_of("{}[],: \t\r\n")


def find(lowered: Lowered) -> IsStructure | None:
    """None if the grammar has no structure, and a state may show any part of a user's text."""
    if lowered.kind in ("file", "substring"):
        return None
    around_calls = set[cfg.Rule]()
    if lowered.kind == "tools":
        frame = lowered.frame()
        around_calls.update(cfg.reachable(frame.root, [slot.rule for slot in frame.slots]))

    def is_structure(rule: cfg.Rule, production: cfg.Production, symbol: cfg.Symbol) -> bool:
        if rule in around_calls:
            return True
        if isinstance(symbol, str):
            # A key stands beside its value's rule, and a value only beside empty ones.
            is_key = any(any(other.productions) for other in cfg.rules_in(production))
            return is_key or not a.overlap(a.ranges_of(symbol), a.invert(_PUNCTUATION))
        return isinstance(symbol, Re) and _is_punctuation(symbol)

    return is_structure


@remember(MANY)
def _is_punctuation(terminal: Re) -> bool:
    if terminal.op == Op.CHARS:
        return not a.overlap(terminal.data, a.invert(_PUNCTUATION))
    parts = a.sequence(terminal) if terminal.op == Op.CAT else terminal.parts
    return terminal.plain and all(map(_is_punctuation, parts))
