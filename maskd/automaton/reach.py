"""Measuring a grammar's rules for token budgets: how short each can be, and its *reach*.

A reach bounds the shortest ending after any one token. While a budget is above it, no token can
break that budget, and the vocabulary need not be looked at.
"""

import contextlib
import graphlib
import math
from typing import NamedTuple

from maskd.automaton.calls import Measure
from maskd.automaton.follower import first_bytes
from maskd.automaton.rule_texts import shortest_texts
from maskd.grammar import cfg
from maskd.grammar.regular import shortest
from maskd.grammar.regular.algebra import Re
from maskd.grammar.symbols import spell

# JSON nests only after one of these, and a token holds few of them.
OPENERS = b"{["

# The most bytes that JSON takes for a character: two escaped surrogates.
_CHARACTER_BYTES = 12

_Terminal = str | Re | cfg.Text


class Measured(NamedTuple):
    rules: dict[cfg.Rule, Measure]
    # The most bytes that a shortest ending has, from any point. Infinite if no bound is known.
    longest_ending: float
    # The same within any one terminal that is an intersection.
    terminal_reach: float


def measure(root: cfg.Rule, depth: int) -> Measured:
    """`depth` is the most OPENERS that one token holds."""
    return _Measurer(root).run(depth)


def has_free_keys(root: cfg.Rule) -> bool:
    return any(rule.free for rule in cfg.unordered_in(root))


class _Measurer:
    def __init__(self, root: cfg.Rule) -> None:
        self._root, self._rules, self._shortest = root, cfg.reachable(root), shortest.Shortest()
        self._longest = shortest.LongestEnding(self._shortest)
        self._texts = shortest_texts(self._rules, lambda s: self._shortest[self._spelled(s)])
        self._terminal_reach = 0.0

    def run(self, depth: int) -> Measured:
        reach = dict[cfg.Rule, float]()
        for rule in _without_cycles({r: _calls(r, nested=True) for r in self._rules}):
            reach[rule] = self._of_rule(rule, reach, reach)
        longest = math.inf if has_free_keys(self._root) else reach.get(self._root, math.inf)
        # Each round lets a token go one level deeper into the recursive rules.
        recursive = {rule for rule in self._rules if rule not in reach}
        order = _without_cycles({r: _calls(r, nested=False) & recursive for r in recursive})
        inner = reach | {rule: self._least(rule) for rule in recursive}
        for _ in range(1 + depth if recursive else 0):
            outer = {rule: bound for rule, bound in reach.items() if rule not in recursive}
            for rule in order:
                outer[rule] = self._of_rule(rule, outer, inner)
            reach = inner = outer
        rules = {r: Measure(self._texts.get(r), reach.get(r, math.inf)) for r in self._rules}
        # The terminals of the rules that were left out have not been measured.
        return Measured(
            rules, longest, math.inf if recursive - set(order) else self._terminal_reach
        )

    def _of_rule(
        self, rule: cfg.Rule, outer: dict[cfg.Rule, float], inner: dict[cfg.Rule, float]
    ) -> float:
        """`inner` has the reach of the rules that stand after an opener, and `outer` of others."""
        if not isinstance(rule, cfg.Unordered):
            return max((self._of_body(body, outer, inner) for body in rule.productions), default=0)
        lacking = rule.counts.low - max(1, rule.counts.required)
        if lacking and rule.free:
            return math.inf
        entry = max(self._of_body((*rule.separator, *e), outer, inner) for e in rule.entries())
        # Any one entry, and then as much as a shortest whole, though cheap entries may be gone.
        whole = self._least(rule) + sum(map(self._least, rule.separator))
        return entry + whole + (lacking * entry if lacking else 0)

    def _of_body(
        self, body: cfg.Production, outer: dict[cfg.Rule, float], inner: dict[cfg.Rule, float]
    ) -> float:
        most = following = 0.0
        opening = _opening(body)
        for index, symbol in reversed(list(enumerate(body))):
            known = inner if index > opening else outer
            if isinstance(symbol, cfg.Repeat):
                more = (symbol.low - 1) * self._least(symbol.rule) if symbol.low > 1 else 0
                reach = known.get(symbol.rule, math.inf) + more
            elif isinstance(symbol, cfg.Rule):
                reach = known.get(symbol, math.inf)
            else:
                reach = self._of_terminal(symbol)
            most, following = max(most, reach + following), following + self._least(symbol)
        return most

    def _of_terminal(self, symbol: _Terminal) -> float:
        if isinstance(symbol, str):
            return self._least(symbol)
        if (spelled := self._spelled(symbol)).plain:
            return self._longest[spelled]
        reach = self._longest[spelled]
        if reach == math.inf:
            language = symbol.language if isinstance(symbol, cfg.Text) else symbol
            reach = _CHARACTER_BYTES * (shortest.farthest_end(language) + 1) + 2
        self._terminal_reach = max(self._terminal_reach, reach)
        return reach

    def _least(self, symbol: cfg.Symbol) -> float:
        if isinstance(symbol, cfg.Repeat):
            return symbol.low * self._least(symbol.rule) if symbol.low else 0
        if isinstance(symbol, cfg.Rule):
            return math.inf if (text := self._texts.get(symbol)) is None else len(text)
        if isinstance(symbol, str):
            return len(symbol.encode(errors="surrogatepass"))
        return self._shortest.length(self._spelled(symbol))

    def _spelled(self, symbol: cfg.Symbol) -> Re:
        assert isinstance(symbol, _Terminal)
        return spell(symbol)


def _opening(body: cfg.Production) -> float:
    """The index of the first symbol that must begin with an opener."""
    for index, symbol in enumerate(body):
        if isinstance(symbol, str) and symbol and symbol[0] in OPENERS.decode():
            return index
        if isinstance(symbol, Re) and not symbol.nullable and _opens(symbol):
            return index
    return math.inf


def _opens(terminal: Re) -> bool:
    is_ascii = all(end <= 128 for ranges in terminal.edges().values() for _, end in ranges)
    return is_ascii and first_bytes(terminal).issubset(OPENERS)


def _calls(rule: cfg.Rule, nested: bool) -> set[cfg.Rule]:
    """The rules that it calls. Those after an opener count only with `nested`."""
    bodies = rule.productions
    if isinstance(rule, cfg.Unordered):
        bodies = [rule.separator, *rule.entries()]
    ends = [len(body) if nested else int(min(len(body), _opening(body))) for body in bodies]
    return {other for b, end in zip(bodies, ends, strict=True) for other in cfg.rules_in(b[:end])}


def _without_cycles(needs: dict[cfg.Rule, set[cfg.Rule]]) -> list[cfg.Rule]:
    """The rules that lead to no cycle, each after those that it needs."""
    sorter, order = graphlib.TopologicalSorter(needs), list[cfg.Rule]()
    # After this error, the sorter still gives all that no cycle blocks.
    with contextlib.suppress(graphlib.CycleError):
        sorter.prepare()
    while ready := sorter.get_ready():
        order += ready
        sorter.done(*ready)
    return order
