"""The pieces from which a schema's rules are made: values, marks, strings and gaps."""

from __future__ import annotations

import json
from collections import deque

from maskd.grammar.cfg import Production, Rule, Symbol, Text
from maskd.grammar.regular import algebra, patterns, strings
from maskd.grammar.schema.cases import Case, Gap, Goal, Place
from maskd.grammar.schema.close import close
from maskd.grammar.schema.solve import Solver
from maskd.grammar.spec import Whitespace

MAX_WHITESPACE = 64


class Builder:
    def __init__(
        self, whitespace: Whitespace, extra_properties: bool, max_whitespace: int = MAX_WHITESPACE
    ) -> None:
        self.solver = Solver()
        # Empty rules that mark a production as allowing too much.
        self.gaps: dict[Rule, Gap] = {}
        self._extra_properties = extra_properties
        self._by_goal: dict[Goal, Rule] = {}
        self._by_cases: dict[tuple[Case, ...], Rule] = {}
        self._by_content: dict[tuple[Production, ...], Rule] = {}
        self._unwritten: deque[tuple[Rule, tuple[Case, ...]]] = deque()
        self._marks: dict[str, Symbol] = {mark: mark for mark in "{}[],:"}
        if whitespace == "spaced":
            self._marks |= {",": ", ", ":": ": "}
        elif whitespace == "flexible":
            gap = patterns.whole(rf"[ \t\n\r]{{0,{max_whitespace}}}")
            for mark in self._marks:
                before = algebra.EMPTY if mark in "{[" else gap
                after = algebra.EMPTY if mark in "}]" else gap
                self._marks[mark] = algebra.cat(before, algebra.literal(mark), after)

    def cases(self, goal: Goal) -> tuple[Case, ...]:
        cases = self.solver.solve(goal)
        return cases if self._extra_properties else close(cases)

    def value(self, goal: Goal) -> Rule:
        if goal not in self._by_goal:
            cases = self.cases(goal)
            rule = self._by_goal[goal] = self._by_cases.setdefault(cases, new := Rule())
            if rule is new:
                self._unwritten.append((rule, cases))
        return self._by_goal[goal]

    def rule(self, *productions: Production) -> Rule:
        """Equal rules are shared, as the tails of similar objects often are."""
        if productions not in self._by_content:
            self._by_content[productions] = Rule(productions)
        return self._by_content[productions]

    def gap(self, gap: Gap) -> Rule:
        rule = Rule([()])
        self.gaps[rule] = gap
        return rule

    def mark(self, mark: str) -> Symbol:
        return self._marks[mark]

    def text(self, language: algebra.Re, place: Place | None) -> Production:
        """A string token. If it may be a dead end, it is widened and marked."""
        try:
            return (algebra.NOTHING if algebra.is_empty(language) else Text(language),)
        except algebra.TooComplex:
            reason = "with the other rules for this string it takes too many states; drop one"
            gap = self.gap(Gap(place or Place(None, "pattern"), reason))
            return gap, Text(algebra.ANYTHING)

    @staticmethod
    def scalar(value: object) -> str:
        return strings.dumps(value) if isinstance(value, str) else json.dumps(value)
