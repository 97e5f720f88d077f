"""Writing cases out as rules over JSON's tokens."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterator

from maskd.grammar.cfg import Production, Rule, Symbol, Text
from maskd.grammar.regular import algebra, numbers, patterns, strings
from maskd.grammar.schema import arrays, objects
from maskd.grammar.schema.cases import Array, Case, Gap, Goal, Number, Object, Place, String, Values
from maskd.grammar.schema.close import close
from maskd.grammar.schema.solve import Solver
from maskd.grammar.spec import Refused, Whitespace

MAX_WHITESPACE = 64

_MAX_RULES = 200_000


class Layout:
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

    def grammar(self, goal: Goal) -> Rule:
        root = self.value(goal)
        while self._unwritten:
            rule, cases = self._unwritten.popleft()
            for case in cases:
                marks = tuple(map(self.gap, case.gaps))
                rule.productions += [(*marks, *body) for body in self._productions(case)]
            if len(self._by_content) > _MAX_RULES:
                raise Refused(f"the schema takes more than {_MAX_RULES} rules; split it up")
        return root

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

    def _productions(self, case: Case) -> Iterator[Production]:
        if isinstance(case, Values):
            texts = list(map(self.scalar, case.values))
            yield (texts[0] if len(texts) == 1 else algebra.alt(*map(algebra.literal, texts)),)
        elif isinstance(case, String):
            yield self.text(case.texts(), case.place)
        elif isinstance(case, Number):
            yield self._number(case)
        elif isinstance(case, Array):
            yield from arrays.productions(case, self)
        else:
            assert isinstance(case, Object)
            yield from objects.productions(case, self)

    def _number(self, case: Number) -> Production:
        bounds = case.low, case.high, case.integer
        try:
            return (numbers.language(*bounds, case.divisor, case.non_divisors),)
        except algebra.TooComplex:
            reason = "this divisor takes too many states; list the values, or use a rounder one"
            gap = self.gap(Gap(case.place or Place(None, "multipleOf"), reason))
            return gap, numbers.language(*bounds, None, frozenset())
