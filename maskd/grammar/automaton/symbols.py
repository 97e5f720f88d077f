"""The symbols of rules as expressions over bytes."""

from collections.abc import Callable

from maskd.grammar import cfg
from maskd.grammar.automaton import utf8
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import strings
from maskd.grammar.regular.algebra import Re


class Symbols:
    def __init__(self, call: Callable[[cfg.Rule], Re]) -> None:
        self._call, self._encoded = call, dict[Re, Re]()
        self._tokens: dict[cfg.Symbol, Re] = {}

    def body(self, rule: cfg.Rule) -> Re:
        return a.alt(*map(self.sequence, rule.productions))

    def parts(self, rule: cfg.Unordered, named: list[cfg.Production] | None = None) -> list[Re]:
        """Those that its Group takes, with these in place of its named entries."""
        free = [part for before, key, after in rule.free for part in (before, (key,), after)]
        return list(map(self.sequence, [rule.separator, *(named or rule.named), *free]))

    def sequence(self, production: cfg.Production) -> Re:
        return a.cat(*map(self.symbol, production))

    def symbol(self, symbol: cfg.Symbol) -> Re:
        if isinstance(symbol, cfg.Rule):
            return self._call(symbol)
        if isinstance(symbol, cfg.Repeat):
            return a.repeat(self._call(symbol.rule), symbol.low, symbol.high)
        if symbol not in self._tokens:
            self._tokens[symbol] = a.terminal(spell(symbol, self._encoded))
        return self._tokens[symbol]


def spell(token: str | Re | cfg.Text, done: dict[Re, Re]) -> Re:
    if isinstance(token, str):
        return utf8.literal(token)
    return utf8.encode(
        strings.quoted(token.language) if isinstance(token, cfg.Text) else token, done
    )
