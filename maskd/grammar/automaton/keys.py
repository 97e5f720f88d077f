"""Keys that must differ: the other spellings of one, and a language without those already used.

A key is the bytes of one terminal. Two are equal if their bytes are, or their values as JSON.
"""

from __future__ import annotations

import heapq
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache

from maskd.grammar.automaton import utf8
from maskd.grammar.automaton.shortest import Shortest
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import numbers, patterns, strings
from maskd.grammar.regular.algebra import Op, Re

_MAX_REMEMBERED = 4096
_QUOTE, _POINT = a.literal('"'), ord(".")
_NUMBER = re.compile(rb"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_ZEROS, _ZERO_FRACTION = patterns.whole("0*"), patterns.whole(r"(\.0+)?")

# A text, and what must follow it.
_Spelling = tuple[str, Re]


class Unseen(a.Deferred):
    """The texts of `base` that are not in `seen`. Every derivative that is left can still end."""

    __slots__ = ("base", "seen")

    def __init__(self, base: Re, seen: Re) -> None:
        super().__init__(base.nullable and not seen.nullable)
        self.base, self.seen, self.plain, self.shortest = base, seen, False, base.shortest

    def after(self, code: int) -> Re:
        return unseen(self.base.after(code), self.seen.after(code))

    def write(self) -> Re:
        options = [a.cat(a.chars((r,)), unseen(*pair)) for r, pair in _pairs(self.base, self.seen)]
        return a.alt(*options, *[a.EMPTY] * self.nullable)


@lru_cache(_MAX_REMEMBERED)
def unseen(base: Re, seen: Re) -> Re:
    if seen is a.NOTHING or base is a.NOTHING:
        return base
    stack, met = [(base, seen)], set()
    while stack:
        left, right = pair = stack.pop()
        if left.nullable and not right.nullable:
            return Unseen(base, seen)
        met.add(pair)
        for target, ranges in left.edges().items():
            for byte in (byte for bounds in ranges for byte in range(*bounds)):
                if (following := right.after(byte)) is a.NOTHING and is_live(target):
                    return Unseen(base, seen)
                if following is not a.NOTHING and (target, following) not in met:
                    stack.append((target, following))
    return a.NOTHING


def is_live(language: Re) -> bool:
    """Whether it has a text. An intersection may have none, and yet not be NOTHING."""
    if language.plain or isinstance(language, Unseen):
        return language is not a.NOTHING
    return _has_text(language)


@lru_cache(_MAX_REMEMBERED)
def _has_text(language: Re) -> bool:
    try:
        return not a.is_empty(language)
    except a.TooComplex:
        return True


def _pairs(left: Re, right: Re) -> Iterator[tuple[tuple[int, int], tuple[Re, Re]]]:
    """The derivatives of both, over each range of bytes that `left` takes."""
    starts = sorted({start for start, _ in (*left.steps, *right.steps) if start < 256})
    for start, end in zip(starts, [*starts[1:], 256], strict=True):
        if (state := left.after(start)) is not a.NOTHING:
            yield (start, end), (state, right.after(start))


class Supply:
    """The distinct keys of a language, shortest first, listed as far as they are asked for."""

    def __init__(self, language: Re) -> None:
        self._has_fractions = _holds_a_point(language)
        self._lengths: list[int] = []
        self._values: set[object] = set()
        self._texts = _texts(language)

    def length(self, used: int) -> int | None:
        """Whichever `used` keys are gone, another is at most this long. None if there is none."""
        while len(self._lengths) <= used:
            if (text := next(self._texts, None)) is None:
                return None
            if (value := _value(text, self._has_fractions)) not in self._values:
                self._values.add(value)
                self._lengths.append(len(text))
        return self._lengths[used]

    def count(self, limit: int) -> int:
        self.length(limit - 1)
        return min(limit, len(self._lengths))

    def spellings(self, keys: frozenset[bytes]) -> Re:
        """Every text that is equal to one of these."""
        quoted, plain = list[_Spelling](), list[_Spelling]()
        for key in keys:
            is_string, found = _spellings(key, self._has_fractions)
            (quoted if is_string else plain).extend(found)
        return a.alt(
            a.cat(_QUOTE, _trie(frozenset(quoted), 0, True)), _trie(frozenset(plain), 0, False)
        )


@lru_cache(256)
def supply(language: Re) -> Supply:
    return Supply(language)


def _texts(language: Re) -> Iterator[bytes]:
    """Yields texts by length, then alphabetically.

    Of a range of bytes, only the next one waits in the queue.
    """
    least = Shortest().length
    queue = [(least(language), b"", 0, language)]
    while queue and queue[0][0] < math.inf:
        length, text, range_end, state = heapq.heappop(queue)
        if text and text[-1] + 1 < range_end:
            heapq.heappush(queue, (length, text[:-1] + bytes([text[-1] + 1]), range_end, state))
        if state.nullable:
            yield text
        for target, ranges in state.edges().items():
            for start, end in ranges:
                entry = len(text) + 1 + least(target), text + bytes([start]), end, target
                heapq.heappush(queue, entry)


def _holds_a_point(language: Re) -> bool:
    stack, met = [language], set[Re]()
    while stack:
        if (node := stack.pop()).op is Op.CHARS and any(s <= _POINT < e for s, e in node.data):
            return True
        # An intersection takes no byte that its first part does not.
        stack += set(node.parts[: 1 if node.op is Op.AND else None]) - met
        met.update(stack)
    return False


def _value(key: bytes, has_fractions: bool) -> str | float | bytes:
    if has_fractions and _NUMBER.fullmatch(key):
        return float(key)
    if key[:1] == key[-1:] == b'"':
        try:
            return str(json.loads(key))
        except ValueError:
            pass
    return key


@lru_cache(_MAX_REMEMBERED)
def _spellings(key: bytes, has_fractions: bool) -> tuple[bool, list[_Spelling]]:
    """Whether it is a string, and then its value. Otherwise its texts, a character per byte."""
    if isinstance(value := _value(key, has_fractions), str):
        return True, [(value, _QUOTE)]
    found = [(key.decode("latin-1"), a.EMPTY)]
    if isinstance(value, float) and math.isfinite(value):
        found += [("-0", _ZERO_FRACTION)] * (value == 0)
        found += [(str(int(value)), _ZERO_FRACTION)] * value.is_integer()
        found += [text for near in numbers.decimals_of(value) for text in _notations(near)]
    return False, found


def _notations(number: Decimal) -> Iterator[_Spelling]:
    mantissa, _, exponent = f"{number:e}".partition("e")
    yield f"{number:f}", _ZEROS if "." in f"{number:f}" else _ZERO_FRACTION
    yield mantissa, a.cat(_ZEROS if "." in mantissa else _ZERO_FRACTION, _exponent(int(exponent)))


@lru_cache(1024)
def _exponent(power: int) -> Re:
    sign = "-" if power < 0 else r"\+?" if power else "[+-]?"
    return patterns.whole(f"[eE]{sign}0*{abs(power)}")


class _Trie(a.Deferred):
    """Texts that begin alike, from an offset on."""

    __slots__ = ("_branches", "_ends", "_in_string", "_offset", "_spelled")

    def __init__(self, texts: frozenset[_Spelling], offset: int, in_string: bool) -> None:
        branches = defaultdict(list)
        for spelling in texts:
            branches[spelling[0][offset : offset + 1]].append(spelling)
        self._ends = a.alt(*[rest for _, rest in branches.pop("", ())])
        super().__init__(self._ends.nullable)
        self._branches, self._offset, self._in_string = branches, offset, in_string
        self._spelled: dict[int, Re] = {}

    def after(self, code: int) -> Re:
        """Most bytes stand for themselves, and need no derivative of the whole."""
        character = chr(code)
        if not self._in_string or (" " <= character < "\x80" and character not in '"\\'):
            branch, end = self._branch(character), self._ends.after(code)
            return branch if end is a.NOTHING else a.alt(branch, end)
        if code not in self._spelled and (code in b'"\\' or code >= 0xC2):
            firsts = [c for c in self._branches if character == "\\" or c >= "\x80"]
            ways = [(_in_a_string(c).after(code), c) for c in firsts]
            options = [a.cat(way, self._branch(c)) for way, c in ways if way is not a.NOTHING]
            self._spelled[code] = a.alt(self._ends.after(code), *options)
        return self._spelled.get(code, a.NOTHING)

    def write(self) -> Re:
        spell = _in_a_string if self._in_string else a.literal
        return a.alt(self._ends, *[a.cat(spell(c), self._branch(c)) for c in self._branches])

    def _branch(self, character: str) -> Re:
        texts = self._branches.get(character)
        return _trie(frozenset(texts), self._offset + 1, self._in_string) if texts else a.NOTHING


@lru_cache(_MAX_REMEMBERED)
def _trie(texts: frozenset[_Spelling], offset: int, in_string: bool) -> Re:
    """One more key changes one path, so the other branches and their derivatives are shared."""
    return _Trie(texts, offset, in_string) if texts else a.NOTHING


@lru_cache(4096)
def _in_a_string(character: str) -> Re:
    return utf8.encode(strings.every_spelling(character), {})
