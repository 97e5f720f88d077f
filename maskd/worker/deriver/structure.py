"""Telling the tokens that write structure from those that write a user's text or number.

Structure is keys, punctuation, listed values and whitespace. A client learns drafts for speculative
decoding only from those, so that one user's text cannot show in another's timing.
"""

import bisect
from collections.abc import Callable, Sequence

from maskd.grammar.automaton.states import Automaton
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re

_WHITESPACE = frozenset(b" \t\r\n")
_DIGITS = frozenset(b"0123456789")
_MAX_PREFIXES = 2048


class Prefixes:
    def __init__(self, tokens: Sequence[bytes]) -> None:
        self._ids = sorted(range(len(tokens)), key=tokens.__getitem__)
        self._texts = [tokens[token] for token in self._ids]

    def spelling(self, text: bytes) -> list[int] | None:
        """The tokens with exactly this text. None if no token even begins with it."""
        start = bisect.bisect_left(self._texts, text)
        if start == len(self._texts) or not self._texts[start].startswith(text):
            return None
        return self._ids[start : bisect.bisect_right(self._texts, text, start)]


class Structure:
    """A byte is structure if its terminal allows no other, or is a list of fixed texts."""

    def __init__(self, automaton: Automaton, prefixes: Prefixes) -> None:
        self._automaton, self._prefixes = automaton, prefixes
        self._steps: dict[Re, dict[int, Re]] = {}

    def tokens(self, state: Re, is_wanted: Callable[[bytes], bool]) -> list[int]:
        found: list[int] = []
        reached = [(b"", state)]
        for text, rest in reached:
            for byte, following in self._steps_from(rest).items():
                longer = text + bytes([byte])
                if (tokens := self._prefixes.spelling(longer)) is not None and is_wanted(longer):
                    found += tokens
                    reached += [(longer, following)] * (len(reached) < _MAX_PREFIXES)
        return found

    def _steps_from(self, state: Re) -> dict[int, Re]:
        if state not in self._steps:
            options: dict[int, list[Re]] = {}
            for terminal, tail in self._automaton.terminals(state):
                for byte in _fixed_bytes(language := terminal.parts[0]):
                    rest = a.cat(a.terminal(language.after(byte)), tail)
                    options.setdefault(byte, []).append(rest)
            self._steps[state] = {byte: a.alt(*rests) for byte, rests in options.items()}
        return self._steps[state]


def _fixed_bytes(language: Re) -> set[int]:
    ranges = [bounds for ranges in language.edges().values() for bounds in ranges]
    first = {byte for start, end in ranges for byte in range(start, end)}
    if (len(first) == 1 and not language.nullable) or first <= _WHITESPACE:
        return first
    # Digits never count, since the rest of a bounded number or a date can look like a list too.
    return first - _DIGITS if _is_listed(language) else set()


def _is_listed(language: Re) -> bool:
    if language.op is Op.CHARS:
        return sum(end - start for start, end in language.data) == 1
    if language.op is Op.REPEAT and (item := language.parts[0]).op is Op.CHARS:
        return all(_WHITESPACE.issuperset(range(*bounds)) for bounds in item.data)
    parts = a.sequence(language) if language.op is Op.CAT else language.parts
    return language.op in (Op.EMPTY, Op.CAT, Op.ALT) and all(map(_is_listed, parts))
