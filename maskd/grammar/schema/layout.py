"""Writing cases out as rules over JSON's tokens."""

from __future__ import annotations

from collections.abc import Iterator

from maskd.grammar.cfg import Production, Rule
from maskd.grammar.regular import algebra
from maskd.grammar.schema import arrays, objects
from maskd.grammar.schema.builder import Builder
from maskd.grammar.schema.cases import Array, Case, Goal, Number, Object, String, Values
from maskd.grammar.spec import Refused

_MAX_RULES = 200_000


class Layout(Builder):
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

    def _productions(self, case: Case) -> Iterator[Production]:
        if isinstance(case, Values):
            texts = list(map(self.scalar, case.values))
            yield (texts[0] if len(texts) == 1 else algebra.alt(*map(algebra.literal, texts)),)
        elif isinstance(case, String):
            yield self.text(case.texts(), case.place)
        elif isinstance(case, Number):
            yield self.number(case)
        elif isinstance(case, Array):
            yield from arrays.productions(case, self)
        else:
            assert isinstance(case, Object)
            yield from objects.productions(case, self)
