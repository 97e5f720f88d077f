"""Turning rules into the calls that the follower expands, each when it is first reached."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

from maskd.automaton import stored
from maskd.automaton.calls import Loosened, Measure, RuleCall
from maskd.automaton.groups import Forgets, Group, Memory
from maskd.grammar import cfg
from maskd.grammar.regular.algebra import Re
from maskd.grammar.symbols import STRUCTURE, IsStructure, Symbols


class Reader:
    def __init__(
        self,
        forgets: Forgets = Forgets.NOTHING,
        is_loose: Callable[[cfg.Unordered], bool] = lambda _: False,
        is_structure: IsStructure | None = None,
        measures: Mapping[cfg.Rule, Measure] | None = None,
    ) -> None:
        """`is_loose` picks the groups that get a loose reading too. Endings need `measures`."""
        self._forgets, self._is_loose, self._measures = forgets, is_loose, dict(measures or {})
        self._symbols = Symbols(self.call, is_structure)
        self._calls: dict[cfg.Rule, Re] = {}

    def read(self, rules: stored.Stored, parts: Sequence[stored.Stored] = ()) -> Re:
        """`parts` are what `stored.dump` gave for the content of each slot."""
        root, slots, measures = stored.load(rules)
        self._measures |= measures
        for slot, part in zip(slots, parts, strict=True):
            self._calls[slot] = RuleCall(partial(self.read, part), None)
        return self.call(root)

    def call(self, rule: cfg.Rule) -> Re:
        if rule not in self._calls:
            self._calls[rule] = self._new_call(rule)
        return self._calls[rule]

    def _new_call(self, rule: cfg.Rule) -> Re:
        measure = self._measures.get(rule)
        if not isinstance(rule, cfg.Unordered):
            return RuleCall(partial(self._symbols.body, rule), measure)
        group = cache(partial(self._group, rule))
        if self._is_loose(rule):
            return Loosened(group)
        return RuleCall(lambda: group().between(Memory()), measure)

    def _group(self, rule: cfg.Unordered) -> Group:
        """Thousands of keys would take a step a second to spell, so they stay bytes."""
        starts = [body[0] if isinstance(body[0], str) else "" for body in rule.named]
        parts = self._symbols.parts(rule, list(map(bool, starts)))
        encoded = [start.encode(errors="surrogatepass") for start in starts]
        are_keys = all(self._symbols.mark(rule, body, body[0]) for body in rule.named)
        return Group(rule.counts, parts, self._forgets, encoded, STRUCTURE if are_keys else None)
