"""The symbols of rules as expressions over bytes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from maskd._memo import MANY, remember
from maskd.grammar import cfg
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import strings, utf8
from maskd.grammar.regular.algebra import Op, Re

# Whether a terminal, in this production of this rule, is structure and not a value.
IsStructure = Callable[[cfg.Rule, cfg.Production, cfg.Symbol], bool]


class Mark(NamedTuple):
    """What state ids note on a terminal. Its derivatives keep the mark."""

    is_structure: bool = False
    # If not 0, the terminal lacks a length limit, which cannot matter for this many bytes.
    slack: int = 0


STRUCTURE = Mark(is_structure=True)


class Symbols:
    def __init__(
        self, call: Callable[[cfg.Rule], Re], is_structure: IsStructure | None = None
    ) -> None:
        self._call, self._is_structure = call, is_structure

    def body(self, rule: cfg.Rule) -> Re:
        return a.alt(*[self.sequence(rule, production) for production in rule.productions])

    def parts(self, rule: cfg.Unordered, skipped: Sequence[int]) -> list[Re]:
        """Those that its Group takes, without so many first symbols of each named entry."""
        parts = [self.sequence(rule, rule.separator)]
        parts += [self.sequence(rule, *entry) for entry in zip(rule.named, skipped, strict=True)]
        for before, key, after in rule.free:
            parts += [self.sequence(rule, before), self.symbol(key), self.sequence(rule, after)]
        return parts

    def sequence(self, rule: cfg.Rule, production: cfg.Production, first: int = 0) -> Re:
        return a.cat(*[self.symbol(s, self.mark(rule, production, s)) for s in production[first:]])

    def mark(self, rule: cfg.Rule, production: cfg.Production, symbol: cfg.Symbol) -> Mark | None:
        is_structure = self._is_structure and self._is_structure(rule, production, symbol)
        return STRUCTURE if is_structure else None

    def symbol(self, symbol: cfg.Symbol, mark: Mark | None = None) -> Re:
        if isinstance(symbol, cfg.Rule):
            return self._call(symbol)
        if isinstance(symbol, cfg.Repeat):
            return a.repeat(self._call(symbol.rule), symbol.low, symbol.high)
        return a.terminal(spell(symbol), mark)


def unmarked(rest: Re) -> tuple[Re, Mark]:
    """What is left of an item's terminal, and its mark."""
    return (rest.parts[0], rest.data) if rest.op == Op.TERMINAL else (rest, Mark())


def marked(language: Re, mark: Mark) -> Re:
    return a.terminal(language, mark) if any(mark) else language


# Most schemas share their strings and numbers.
@remember(MANY)
def spell(token: str | Re | cfg.Text) -> Re:
    if isinstance(token, str):
        return utf8.literal(token)
    return utf8.encode(strings.quoted(token.language) if isinstance(token, cfg.Text) else token, {})
