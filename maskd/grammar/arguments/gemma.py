"""Gemma's arguments: JSON with bare keys, and raw strings between a special token."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable
from typing import Any

from maskd.grammar import markers
from maskd.grammar.arguments.keys import readable, written
from maskd.grammar.arguments.layout import How, between
from maskd.grammar.arguments.lookalikes import Coerced
from maskd.grammar.cfg import Keyed, Production
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns
from maskd.grammar.regular.algebra import Re
from maskd.grammar.schema.builder import keyed
from maskd.grammar.schema.cases import Case, Goal, Place
from maskd.grammar.spec import Spec

_KEY = re.compile(r"\s*+([^:}][^:]*):")
_PLAIN = re.compile(r"[^][{},<]+|.", re.DOTALL)


class Gemma(Coerced):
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

    def raw_key(self, name: str) -> str | None:
        if set(name).isdisjoint("[]{},") or readable(self.style).matches(name):
            return super().raw_key(name)
        self.unwritable.append(name)
        return None

    def member(self, name: str, goal: Goal) -> Production:
        if (key := self.raw_key(name)) is None:
            return (a.NOTHING,)
        return f"{key}:", *self._after_colon, self.value(goal)

    def other_member(self, keys: Re, place: Place | None, goal: Goal) -> Keyed:
        keys = written(keys, self.style)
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


def read(text: str, quote: str, unquote: Callable[[str], str]) -> Any:
    """The value of a text that the masks allowed. Raises ValueError."""
    pieces, brackets, place = [""], list[str](), 0
    while place < len(text):
        expects_key = brackets[-1:] == ["{"] and pieces[-1] in ("{", ",")
        if expects_key and (key := _KEY.match(text, place)):
            piece, place = f"{json.dumps(key[1])}:", key.end()
        elif text.startswith(quote, place):
            end = text.index(quote, place + len(quote))
            piece, place = json.dumps(unquote(text[place + len(quote) : end])), end + len(quote)
        else:
            found = _PLAIN.match(text, place)
            assert found is not None
            piece, place = found[0], found.end()
            if piece in ("[", "{"):
                brackets.append(piece)
            elif piece in ("]", "}"):
                del brackets[-1:]
        pieces.append(piece)
    return json.loads("".join(pieces))
