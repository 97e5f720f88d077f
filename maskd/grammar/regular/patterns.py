"""Reading a regular expression.

JSON Schema means ECMA-262, yet users validate with Python, and the two disagree: on what
`\\d`, `\\w`, `\\s` and `.` match, and on `$` before a last newline. So a pattern is read either
narrowly, as what matches under both, or widely, as what matches under either.

Under the flag `u`, and in a bare regex, Rust's reading of `\\w` and `.` takes the place of
ECMA's. `\\d` stays ASCII, since a digit of another script is only a spelling.
"""

import re
import sys
import warnings
from typing import Any, NamedTuple

import regex

from maskd._memo import MANY, remember
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Re
from maskd.grammar.regular.spellings import characters_of, to_python

# Python's own parser, so that the syntax is read exactly as a validator reads it.
_parser: Any = sys.modules["re._parser"]

# Masks slow down with each range of a class, so where that matters, these stand for all letters.
ACCENTED = "\xc0-\xd6\xd8-\xf6\xf8-\u024f\u1e00-\u1eff"
# Greek, Cyrillic, Devanagari, Thai, kana, Han and Hangul, and then Hebrew and Arabic.
RIGHTWARD = (
    "\u0388-\u038a\u0391-\u03a1\u03a3-\u03a9\u03ac-\u03ce\u0400-\u0481\u0902-\u0939\u093e-\u094d"
    "\u0e01-\u0e32\u0e34-\u0e3a\u0e40-\u0e4e\u3041-\u3096\u30a1-\u30fa\u30fc\u4e00-\u9fef"
    "\uac00-\ud7a3"
)
LEFTWARD = "\u05d0-\u05ea\u0621-\u063a\u0641-\u064a"
LETTERS = ACCENTED + RIGHTWARD + LEFTWARD

_ECMA = {
    "DIGIT": a.ranges_of("0123456789"),
    "WORD": ((0x30, 0x3A), (0x41, 0x5B), (0x5F, 0x60), (0x61, 0x7B)),
    "SPACE": a.merge(
        [
            (0x2000, 0x200B),
            *a.ranges_of("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"),
        ]
    ),
}
_ALPHABETS = int(re.ASCII | re.UNICODE)
# A flag of our own, above those of `re`.
_COARSE = 1 << 16
_POSITIONAL = ("AT", "ASSERT", "ASSERT_NOT", "FAILURE")


class BadPattern(Exception):
    """Not a regular expression."""


class Unsupported(Exception):
    """A regular expression with a feature that no automaton here can express."""


class _Rest(NamedTuple):
    """What the rest of the text must match, if nothing came before it and if something did."""

    at_start: Re
    later: Re


@remember(MANY)
def search(pattern: str, wide: bool = False, is_coarse: bool = False) -> Re:
    """The texts in which the pattern is found."""
    rest = _read(pattern, wide, a.ANYTHING, _COARSE * is_coarse)
    if rest.at_start is rest.later:
        always = rest.later.nullable and a.sequence(rest.later)[-1] is a.ANYTHING
        return a.ANYTHING if always else a.cat(a.ANYTHING, rest.later)
    return a.alt(rest.at_start, a.cat(a.ANY_CHAR, a.ANYTHING, rest.later))


@remember(MANY)
def whole(pattern: str) -> Re:
    """The texts that the pattern matches from start to end, read narrowly."""
    return _read(pattern, False, a.EMPTY).at_start


@remember(MANY)
def bare(pattern: str, is_coarse: bool = False) -> Re:
    """As `whole`, for a regex outside a schema. If coarse, `\\w` has only the usual letters."""
    return _read(pattern, False, a.EMPTY, re.UNICODE | _COARSE * is_coarse).at_start


def _read(pattern: str, wide: bool, after: Re, flags: int = 0) -> _Rest:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            parsed = _parser.parse(to_python(pattern))
    except (re.error, regex.error, OverflowError, ValueError) as error:
        raise BadPattern(str(getattr(error, "msg", error))) from None
    return _Reader(wide, flags).items(parsed, _Rest(after, after))


class _Reader:
    def __init__(self, wide: bool, flags: int) -> None:
        self._wide, self._flags = wide, flags

    def items(self, items: Any, rest: _Rest) -> _Rest:
        """Goes from right to left, since an assertion constrains all that follows it."""
        for op, argument in reversed(items):
            rest = self._item(op.name, argument, rest)
        return rest

    def _item(self, op: str, argument: Any, rest: _Rest) -> _Rest:
        if not _is_positional(op, argument):
            head = self._plain(op, argument)
            later = a.cat(head, rest.later)
            if rest.at_start is rest.later or not head.nullable:
                return _Rest(later, later)
            consumed = a.cat(a.with_length(head, 1, None), rest.later)
            return _Rest(a.alt(consumed, rest.at_start), later)
        match op:
            case "FAILURE":
                return _Rest(a.NOTHING, a.NOTHING)
            case "AT":
                return self._anchor(argument.name, rest)
            case "SUBPATTERN":
                return self._group(argument).items(argument[3], rest)
            case "BRANCH":
                return _union([self.items(branch, rest) for branch in argument[1]])
            case "ASSERT" | "ASSERT_NOT":
                if argument[0] < 0:
                    raise Unsupported("a lookbehind")
                negated = op == "ASSERT_NOT"
                reader = _Reader(self._wide != negated, self._flags)
                ahead = reader.items(argument[1], _Rest(a.ANYTHING, a.ANYTHING))
                tests = map(a.other_than, ahead) if negated else ahead
                return _Rest(*map(a.both, tests, rest))
        return self._repeat_with_assertions(argument, rest)

    def _repeat_with_assertions(self, argument: Any, rest: _Rest) -> _Rest:
        low, high, body = argument
        # A body that starts with ^ cannot match again once it has matched some text.
        once_only = self.items(body, _Rest(a.ANYTHING, a.ANYTHING)).later is a.NOTHING
        if low <= 1 and once_only and body.getwidth()[0]:
            high = min(high, 1)
        if high > 8:
            raise Unsupported("an anchor or a lookahead inside a repetition")
        options = [rest]
        while len(options) <= high:
            options.append(self.items(body, options[-1]))
        return _union(options[low : high + 1])

    def _anchor(self, name: str, rest: _Rest) -> _Rest:
        if self._flags & re.MULTILINE and name in ("AT_BEGINNING", "AT_END"):
            raise Unsupported("an anchor under the multiline flag")
        if name.startswith("AT_BEGINNING"):
            return _Rest(rest.at_start, a.NOTHING)
        if not name.startswith("AT_END"):
            raise Unsupported("a word boundary")
        ends = ["", "\n"] if self._wide and name == "AT_END" else [""]
        return _Rest(*(a.alt(*[a.literal(e) for e in ends if r.matches(e)]) for r in rest))

    def _group(self, argument: Any) -> "_Reader":
        _, added, removed, _ = argument
        removed |= _ALPHABETS & ~added if added & _ALPHABETS else 0
        return _Reader(self._wide, (self._flags | added) & ~removed)

    def _sequence(self, items: Any) -> Re:
        return a.cat(*[self._plain(op.name, argument) for op, argument in items])

    def _plain(self, op: str, argument: Any) -> Re:
        match op:
            case "LITERAL" | "NOT_LITERAL":
                return self._class([(_parser.LITERAL, argument)], op == "NOT_LITERAL")
            case "IN":
                negated = argument[0][0].name == "NEGATE"
                return self._class(argument[negated:], negated)
            case "ANY":
                breaks = "\n" if self._wide or self._flags & re.UNICODE else "\n\r\u2028\u2029"
                return a.chars(a.invert(a.ranges_of("" if self._flags & re.DOTALL else breaks)))
            case "BRANCH":
                return a.alt(*map(self._sequence, argument[1]))
            case "SUBPATTERN":
                return self._group(argument)._sequence(argument[3])
            case "MAX_REPEAT" | "MIN_REPEAT":
                low, high, body = argument
                return a.repeat(
                    self._sequence(body), low, None if high == _parser.MAXREPEAT else high
                )
        raise Unsupported("a back-reference" if "GROUPREF" in op else "a possessive match")

    def _class(self, members: Any, negated: bool) -> Re:
        wide = self._wide != negated
        ranges: list[tuple[int, int]] = []
        categories = set()
        for op, argument in members:
            if op.name == "CATEGORY":
                categories.add(argument.name.removeprefix("CATEGORY_"))
            else:
                low, high = argument if op.name == "RANGE" else (argument, argument)
                ranges.append((low, high + 1))
        if self._flags & re.IGNORECASE:
            ranges = _either_case(ranges, wide)
        # The class is built whole under each reading, or [\s\S] would have holes.
        ecma, python = list(ranges), list(ranges)
        for category in categories:
            name, complement = category.removeprefix("NOT_"), category.startswith("NOT_")
            is_rusts = name == "WORD" and self._flags & re.UNICODE
            usual = f"[0-9A-Za-z_{LETTERS}]" if self._flags & _COARSE else r"\w"
            other = characters_of(usual, regex) if is_rusts else _ECMA[name]
            # Python's digits and word characters include ECMA's, which spares a scan of Unicode.
            same = self._flags & re.ASCII or (
                name != "SPACE" and not is_rusts and wide == complement and len(categories) == 1
            )
            unicode = other if same else characters_of("\\" + name[0].lower(), re)
            if name == "SPACE" and self._flags & re.ASCII:
                unicode = a.ranges_of(" \t\n\v\f\r")
            ecma += a.invert(other) if complement else other
            python += a.invert(unicode) if complement else unicode
        matched = a.merge(ecma + python)
        if categories and not wide:
            matched = a.overlap(a.merge(ecma), a.merge(python))
        return a.chars(a.invert(matched) if negated else matched)


def _either_case(ranges: list[tuple[int, int]], wide: bool) -> list[tuple[int, int]]:
    members = "".join(rf"\U{low:08x}-\U{end - 1:08x}" for low, end in ranges)
    if not members:
        return ranges
    if wide or any(end > 128 for _, end in ranges):
        return list(characters_of(f"(?i:[{members}])", re))
    text = "".join(chr(code) for low, end in ranges for code in range(low, end))
    return list(a.ranges_of(text + text.swapcase()))


def _is_positional(op: str, argument: Any) -> bool:
    if op in _POSITIONAL:
        return True
    bodies = []
    if op == "BRANCH":
        bodies = argument[1]
    elif op in ("SUBPATTERN", "MAX_REPEAT", "MIN_REPEAT"):
        bodies = [argument[-1]]
    return any(_is_positional(inner.name, value) for body in bodies for inner, value in body)


def _union(options: list[_Rest]) -> _Rest:
    return _Rest(a.alt(*[o.at_start for o in options]), a.alt(*[o.later for o in options]))
