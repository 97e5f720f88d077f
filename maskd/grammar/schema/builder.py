"""The pieces from which a schema's rules are made: values, marks, strings and gaps."""

from __future__ import annotations

import json
from collections import deque

from maskd.grammar.cfg import JSON_WHOLE_ENTRY, Keyed, Production, Rule, Symbol, Text
from maskd.grammar.regular import algebra, numbers, patterns, strings
from maskd.grammar.schema.cases import Case, Gap, Goal, Number, Place
from maskd.grammar.schema.close import close
from maskd.grammar.schema.solve import Solver
from maskd.grammar.spec import Refused, Spec

MAX_WHITESPACE = 64

_MAX_RULES = 200_000


class Builder:
    """It spells JSON. Another syntax overrides `comma` and the methods from `enclose` on."""

    def __init__(self, spec: Spec, max_whitespace: int = MAX_WHITESPACE) -> None:
        self.spec, self.solver = spec, Solver()
        self.writes_json = True
        # Empty rules that mark a production as allowing too much.
        self.gaps: dict[Rule, Gap] = {}
        self.unordered: dict[object, Rule] = {}
        self._by_goal: dict[Goal, Rule] = {}
        self._by_cases: dict[tuple[Case, ...], Rule] = {}
        self._by_content: dict[tuple[Production, ...], Rule] = {}
        self._unwritten: deque[tuple[Rule, tuple[Case, ...]]] = deque()
        self._marks: dict[str, Symbol] = {mark: mark for mark in "{}[],:"}
        if spec.whitespace == "spaced":
            self._marks |= {",": ", ", ":": ": "}
        elif spec.whitespace != "compact":
            self._marks = _loose_marks(spec.whitespace == "flexible", max_whitespace)
        self.comma: Production = (self._marks[","],)

    def cases(self, goal: Goal) -> tuple[Case, ...]:
        cases = self.solver.solve(goal)
        return cases if self.spec.extra_properties else close(cases)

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

    def reserve(self, rules: int) -> None:
        """Raises Refused, before they are written, if there is no room for so many more."""
        if len(self._by_content) + rules > _MAX_RULES:
            raise Refused(f"the schema takes more than {_MAX_RULES} rules; split it up")

    def gap(self, gap: Gap) -> Rule:
        rule = Rule([()])
        self.gaps[rule] = gap
        return rule

    def mark(self, mark: str) -> Symbol:
        return self._marks[mark]

    def number(self, case: Number) -> Production:
        """Symbols that end in a number's terminal.

        If that has too many states, it is widened and a gap comes first.
        """
        bounds = case.low, case.high, case.integer
        try:
            return (numbers.language(*bounds, case.divisor, case.non_divisors),)
        except algebra.TooComplex:
            reason = "this divisor takes too many states; list the values, or use a rounder one"
            gap = self.gap(Gap(case.place or Place(None, "multipleOf"), reason))
            return gap, numbers.language(*bounds, None, frozenset())

    def whole_entry_pattern(self) -> bytes:
        """As `Unordered` takes it."""
        has_json_marks = self.comma == (self.mark(","),) and all(
            self.enclose(bracket, ()) == Builder.enclose(self, bracket, ()) for bracket in "{["
        )
        return JSON_WHOLE_ENTRY if has_json_marks else b""

    def enclose(self, bracket: str, inside: Production) -> Production:
        """An object for "{" or an array for "[". With nothing inside, the empty one."""
        closing = "}" if bracket == "{" else "]"
        return self.mark(bracket), *inside, self.mark(closing) if inside else closing

    def member(self, name: str, goal: Goal) -> Production:
        return self.scalar(name), self.mark(":"), self.value(goal)

    def other_member(self, keys: algebra.Re, place: Place | None, goal: Goal) -> Keyed:
        """A member with any of these keys, none of which the schema names."""
        return keyed(self.text(keys, place), (self.mark(":"), self.value(goal)))

    def item(self, goal: Goal) -> Production:
        return (self.value(goal),)

    def listed_item(self, value: object) -> Production:
        return (self.scalar(value),)

    def distinct_item(self, terminal: Production) -> Keyed:
        """An item under uniqueItems, given what `text` returns, or a number or a `scalar`."""
        return keyed(terminal, ())

    def text(self, language: algebra.Re, place: Place | None) -> Production:
        """Symbols that end in a string's terminal.

        If that may be a dead end, it is widened and a gap comes first.
        """
        try:
            return (algebra.NOTHING if algebra.is_empty(language) else Text(language),)
        except algebra.TooComplex:
            reason = "with the other rules for this string it takes too many states; drop one"
            gap = self.gap(Gap(place or Place(None, "pattern"), reason))
            return gap, Text(algebra.ANYTHING)

    def scalar(self, value: object) -> str:
        return strings.dumps(value) if isinstance(value, str) else json.dumps(value)


def _loose_marks(is_flexible: bool, max_whitespace: int) -> dict[str, Symbol]:
    """No usual layout has whitespace before a comma or a colon, and without it they are forced."""
    gap = patterns.whole(rf"[ \t\n\r]{{0,{max_whitespace}}}")
    before = dict.fromkeys("}],:" if is_flexible else "}]", gap)
    after = dict.fromkeys("{[,", gap) | {":": gap if is_flexible else patterns.whole(" ?")}
    return {
        mark: algebra.cat(
            before.get(mark, algebra.EMPTY), algebra.literal(mark), after.get(mark, algebra.EMPTY)
        )
        for mark in "{}[],:"
    }


def keyed(opening: Production, after: Production) -> Keyed:
    """The key is the last symbol of `opening`."""
    key = opening[-1]
    assert isinstance(key, str | algebra.Re | Text)
    return Keyed(opening[:-1], key, after)
