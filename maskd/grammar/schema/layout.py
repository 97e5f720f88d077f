"""Writing cases out as rules over JSON's terminals."""

from __future__ import annotations

from collections.abc import Iterator

from maskd.grammar.cfg import Production, Rule, Text, reachable
from maskd.grammar.regular import strings
from maskd.grammar.schema import arrays, objects
from maskd.grammar.schema.builder import Builder
from maskd.grammar.schema.cases import Array, Case, Goal, Number, Object, String, Values


class Layout(Builder):
    def grammar(self, goal: Goal) -> Rule:
        root = self.value(goal)
        self.write_values()
        return root

    def write_values(self) -> None:
        """Writes the rules that `value` has handed out, and those that they need in turn."""
        while self._unwritten:
            rule, cases = self._unwritten.popleft()
            for case in cases:
                marks = tuple(map(self.gap, case.gaps))
                rule.productions += [(*marks, *body) for body in self._productions(case)]
            self.reserve(0)

    def mark_lone_strings(self) -> None:
        """Among the rules written so far. Only below a fork can a text be read in two ways."""
        forks = Rule((rule,) for cases, rule in self._by_cases.items() if _is_fork(cases))
        shared = set(reachable(forks))
        for rule in self._by_cases.values():
            if rule not in shared and any(isinstance(body[0], Text) for body in rule.productions):
                rule.productions = [
                    (Text(body[0].language, True),) if isinstance(body[0], Text) else body
                    for body in rule.productions
                ]

    def _productions(self, case: Case) -> Iterator[Production]:
        if isinstance(case, Values):
            texts = list(map(self.scalar, case.values))
            yield (texts[0] if len(texts) == 1 else strings.one_of(texts),)
        elif isinstance(case, String):
            yield self.text(case.texts(), case.place)
        elif isinstance(case, Number):
            yield self.number(case)
        elif isinstance(case, Array):
            yield from arrays.productions(case, self)
        else:
            assert isinstance(case, Object)
            yield from objects.productions(case, self)


def _is_fork(cases: tuple[Case, ...]) -> bool:
    kinds = [case.kind for case in cases if case.kind in ("object", "array", "string")]
    return len(set(kinds)) < len(kinds) or any(
        (isinstance(case, Array) and case.contains)
        or (isinstance(case, Object) and case.needed_rules)
        for case in cases
    )
