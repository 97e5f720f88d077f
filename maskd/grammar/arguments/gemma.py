"""Gemma's arguments: JSON with bare keys, and raw strings between a special token."""

from __future__ import annotations

import dataclasses

from maskd.grammar import markers
from maskd.grammar.arguments.layout import Clear, How, between
from maskd.grammar.cfg import Keyed, Production
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns
from maskd.grammar.regular.algebra import Re
from maskd.grammar.schema.builder import keyed
from maskd.grammar.schema.cases import Case, Goal, Place
from maskd.grammar.spec import Spec


class Gemma(Clear):
    def __init__(self, spec: Spec, how: How) -> None:
        is_loose = how.is_loose or (spec.whitespace == "flexible" and not how.style.is_rigid)
        # Its template writes no spaces.
        super().__init__(
            dataclasses.replace(spec, whitespace="flexible" if is_loose else "compact"), how
        )
        free = patterns.whole(rf"[ \t\n]{{0,{how.max_whitespace}}}")
        self._after_colon = markers.maybe_empty(free) if is_loose else ()

    def cases(self, goal: Goal) -> tuple[Case, ...]:
        return self.style.misreading.kept(super().cases(goal))

    def member(self, name: str, goal: Goal) -> Production:
        if (key := self.raw_key(name)) is None:
            return (a.NOTHING,)
        return f"{key}:", *self._after_colon, self.value(goal)

    def other_member(self, keys: Re, place: Place | None, goal: Goal) -> Keyed:
        keys = self.raw_keys(keys)
        key = self.terminal(between("", keys, ":"), keys, place)
        return keyed(key, (*self._after_colon, self.value(goal)))

    def text(self, language: Re, place: Place | None) -> Production:
        return self.raw(language, place, self.style.quote, self.style.quote)

    def around_grammar(self) -> tuple[str, str]:
        return self.style.quote, self.style.quote

    def scalar(self, value: object) -> str:
        return (
            self.style.quote + value + self.style.quote
            if isinstance(value, str)
            else super().scalar(value)
        )
