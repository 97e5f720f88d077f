"""Keys that must differ: the other spellings of one, and a language without those already used.

A key is the bytes of one terminal. Two are equal if their bytes are, or their values as JSON.
"""

from __future__ import annotations

import heapq
import json
import math
import re
import weakref
from collections.abc import Iterator
from decimal import Decimal

from maskd._memo import MANY, MOST, SOME, remember
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import numbers, patterns, strings, utf8
from maskd.grammar.regular.algebra import Op, Re
from maskd.grammar.regular.shortest import Shortest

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


@remember(MOST)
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


@remember(MOST)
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
        self.has_fractions = _holds_a_point(language)
        self._lengths: list[int] = []
        self._values: set[object] = set()
        self._texts = _texts(language)

    def length(self, used: int) -> int | None:
        """Whichever `used` keys are gone, another is at most this long. None if there is none."""
        while len(self._lengths) <= used:
            if (text := next(self._texts, None)) is None:
                return None
            if (value := _value(text, self.has_fractions)) not in self._values:
                self._values.add(value)
                self._lengths.append(len(text))
        return self._lengths[used]

    def count(self, limit: int) -> int:
        self.length(limit - 1)
        return min(limit, len(self._lengths))


class Seen:
    """The keys of one object or array so far. One more shares nearly all with the set before."""

    __slots__ = (
        "__weakref__",
        "_after",
        "_plain",
        "_quoted",
        "_waiting",
        "count",
        "has_odd",
        "longest",
    )

    def __init__(self) -> None:
        self.count = self.longest = 0
        # One of them is not a string with a letter or a digit, so a token may hold all of it.
        self.has_odd = False
        self._quoted: _Trie | None = None
        self._plain: _Trie | None = None
        # The newest key's texts, and whether it is a string. Many sets are never looked into.
        self._waiting: tuple[bool, list[_Spelling]] = False, []
        self._after = weakref.WeakValueDictionary[tuple[bytes, bool], Seen]()

    def adding(self, key: bytes, supply: Supply) -> Seen:
        """The same object for the same key, so that equal states stay equal."""
        if (following := self._after.get((key, supply.has_fractions))) is None:
            self._write_newest()
            following = self._after[key, supply.has_fractions] = Seen()
            following.count, following.longest = self.count + 1, max(self.longest, len(key))
            following._quoted, following._plain = self._quoted, self._plain
            is_string, texts = following._waiting = _spellings(key, supply.has_fractions)
            following.has_odd = self.has_odd or not is_string or is_odd(texts[0][0])
        return following

    def spellings(self) -> Re:
        """Every text that is equal to one of them."""
        self._write_newest()
        return a.alt(a.cat(_QUOTE, self._quoted or a.NOTHING), self._plain or a.NOTHING)

    def _write_newest(self) -> None:
        (is_string, texts), self._waiting = self._waiting, (False, [])
        for spelling in texts:
            if is_string:
                self._quoted = _adding(self._quoted, spelling, True)
            else:
                self._plain = _adding(self._plain, spelling, False)


NONE_SEEN = Seen()


def is_odd(key: str) -> bool:
    return not any(map(str.isalnum, key))


@remember(SOME)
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
        if (node := stack.pop()).op == Op.CHARS and any(s <= _POINT < e for s, e in node.data):
            return True
        # An intersection takes no byte that its first part does not.
        stack += set(node.parts[: 1 if node.op == Op.AND else None]) - met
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


@remember(MANY)
def _exponent(power: int) -> Re:
    sign = "-" if power < 0 else r"\+?" if power else "[+-]?"
    return patterns.whole(f"[eE]{sign}0*{abs(power)}")


class _Trie(a.Deferred):
    """Texts by their next character. `ends` is what follows those that have none left."""

    __slots__ = ("_in_string", "_spelled", "branches", "ends")

    def __init__(self, branches: dict[str, _Trie], ends: Re, in_string: bool) -> None:
        super().__init__(ends.nullable)
        self.branches, self.ends, self._in_string = branches, ends, in_string
        self._spelled: dict[int, Re] = {}

    def after(self, code: int) -> Re:
        """Most bytes stand for themselves, and need no derivative of the whole."""
        character = chr(code)
        if not self._in_string or (" " <= character < "\x80" and character not in '"\\'):
            branch, end = self._branch(character), self.ends.after(code)
            return branch if end is a.NOTHING else a.alt(branch, end)
        if code not in self._spelled and (code in b'"\\' or code >= 0xC2):
            firsts = [c for c in self.branches if character == "\\" or c >= "\x80"]
            ways = [(_in_a_string(c).after(code), c) for c in firsts]
            options = [a.cat(way, self._branch(c)) for way, c in ways if way is not a.NOTHING]
            self._spelled[code] = a.alt(self.ends.after(code), *options)
        return self._spelled.get(code, a.NOTHING)

    def write(self) -> Re:
        spell = _in_a_string if self._in_string else a.literal
        return a.alt(self.ends, *[a.cat(spell(c), self._branch(c)) for c in self.branches])

    def _branch(self, character: str) -> Re:
        return self.branches.get(character, a.NOTHING)


def _adding(trie: _Trie | None, spelling: _Spelling, in_string: bool) -> _Trie:
    """One more text changes one path, so the other branches and their derivatives are shared."""
    text, rest = spelling
    path = [trie]
    for character in text:
        path.append(path[-1] and path[-1].branches.get(character))
    old = path.pop()
    node = _Trie(old.branches if old else {}, a.alt(old.ends, rest) if old else rest, in_string)
    for character, old in zip(reversed(text), reversed(path), strict=True):
        branches = {**old.branches, character: node} if old else {character: node}
        node = _Trie(branches, old.ends if old else a.NOTHING, in_string)
    return node


@remember(MOST)
def _in_a_string(character: str) -> Re:
    return utf8.encode(strings.every_spelling(character), {})
