"""Writing the parts of terminals as rules, where a reader cannot take the terminals whole."""

import itertools
from collections.abc import Callable

from maskd.grammar import cfg
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re


class Unfolder:
    def __init__(self, stays_whole: Callable[[Re], bool]) -> None:
        """One character always stays whole, and so does an intersection or a complement."""
        self._stays_whole, self._rules = stays_whole, dict[Re, cfg.Rule]()

    def production(self, language: Re) -> cfg.Production:
        if language is a.EMPTY:
            return ()
        if language.op not in (Op.CAT, Op.ALT, Op.REPEAT) or self._stays_whole(language):
            return (language,)
        if language.op == Op.REPEAT:
            return self._repetition(language.parts[0], *language.data)
        if language.op == Op.ALT:
            return (self._rule(language),)
        symbols: list[cfg.Symbol] = []
        for is_whole, run in itertools.groupby(a.sequence(language), self._stays_whole):
            parts = list(run)
            symbols += [a.cat(*parts)] if is_whole else sum(map(self.production, parts), ())
        return tuple(symbols)

    def _repetition(self, item: Re, low: int, high: int | None) -> cfg.Production:
        """`(x | y)*` is `x* (y x*)*`, in which a run of `x` is one terminal."""
        options = item.parts if item.op == Op.ALT and (low, high) == (0, None) else ()
        run = a.repeat(a.alt(*filter(self._stays_whole, options)))
        if run is a.EMPTY:
            return (cfg.Repeat(self._rule(item), low, high),)
        others = a.alt(*itertools.filterfalse(self._stays_whole, options))
        return run, cfg.Repeat(self._rule(a.cat(others, run)), 0, None)

    def _rule(self, language: Re) -> cfg.Rule:
        if language not in self._rules:
            is_split = language.op == Op.ALT and not self._stays_whole(language)
            options = language.parts if is_split else [language]
            self._rules[language] = cfg.Rule(map(self.production, options))
        return self._rules[language]


def into_characters(root: cfg.Rule) -> None:
    """Rewrites the rules in place."""
    unfolder = Unfolder(lambda _: False)
    for rule in cfg.reachable(root):
        rule.productions = [
            tuple(t for s in body for t in (unfolder.production(s) if isinstance(s, Re) else [s]))
            for body in rule.productions
        ]
