"""Following the whitespace of JSON, so that an object can keep the layout that it began with.

This only says which whitespace to expect. Whether it is allowed is for the grammar to say.

The grammar allows any bounded whitespace, which alone would force almost nothing. A copy of its
rules for each layout could not hold the indentation, so the layout is followed beside it.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from maskd._memo import MOST, SOME, remember

# JSON allows this byte nowhere, so a grammar that takes it is in free text.
ONLY_IN_FREE_TEXT = b"\x01"

# What `Spacing.last` holds after a string, after any other finished value, and within a number.
_STRING, _VALUE, _NUMBER = b'"', b"v", b"0"
_CLOSERS = {b"{": b"}", b"[": b"]"}
_BRACKET = re.compile(rb"[{\[]")
_REST_OF_STRING = re.compile(rb'(?:[^"\\]|\\.)*("|\\|)', re.DOTALL)
_LEXEME = re.compile(rb'([ \t\r\n]+|[{}\[\],:"])|([a-z]+)|[^ \t\r\n{}\[\],:"a-z]+')
_LINE = re.compile(rb"(?:\r?\n( *|\t*))| ?")
_TIGHT, _SPACED = re.compile(rb"[:,]\S"), re.compile(rb"[:,]\s")
_MAX_INDENT_STEP = 8


class Mode:
    """Not an Enum, which is slow to look up and to hash."""

    OUTSIDE, BETWEEN, IN_STRING, ESCAPED = range(4)


class Container(NamedTuple):
    """An open object or array, and the whitespace that it has shown. None if not yet shown."""

    bracket: bytes
    parent: Container | None
    # The line break and the indentation of the line that it began on, if there was a break.
    line: bytes
    opening: bytes | None = None
    colon: bytes | None = None
    comma: bytes | None = None

    @property
    def inner_line(self) -> bytes:
        return next((g for g in (self.comma, self.opening) if g and b"\n" in g), self.line)

    @property
    def closing(self) -> bytes:
        opening = self.opening or b""
        return (self.line or _last_line(opening).rstrip(b" \t")) if b"\n" in opening else opening


class Spacing(NamedTuple):
    mode: int = Mode.OUTSIDE
    container: Container | None = None
    # The last mark or kind of value, and the whitespace since.
    last: bytes = b""
    gap: bytes = b""

    def after(self, text: bytes) -> Spacing:
        mode, lexemes = read(self.mode, text)
        if not lexemes and mode == self.mode:
            return self
        _, container, last, gap = self
        for lexeme in lexemes:
            if container is not None and lexeme.isspace():
                gap += lexeme
                continue
            container = container and _having_shown(container, last, gap)
            # A colon that follows no string is in some string's text, and not in JSON.
            last, gap = _NUMBER if lexeme == b":" and last != _STRING else lexeme, b""
            if lexeme in _CLOSERS:
                container = Container(lexeme, container, container.inner_line if container else b"")
            elif lexeme in b"}]":
                container, last = container and container.parent, _VALUE
        return OUTSIDE if container is None else Spacing(mode, container, last, gap)

    def expected(self, habit: Container | None = None) -> bytes | None:
        """The whitespace that belongs here, as shown by this object or else by `habit`.

        After a value, it is the whitespace before the closing bracket.
        """
        if (own := self.container) is None or self.mode != Mode.BETWEEN:
            return None
        if self.last in (_STRING, _VALUE) or (self.last == _NUMBER and self.gap):
            return own.closing
        if own.bracket == b"[" or self.last not in b"{:,":
            return None
        shown = {b"{": None, b":": own.colon, b",": own.comma}[self.last]
        if shown is not None or habit is None:
            return shown
        if self.last == b":":
            return habit.colon
        if self.last == b",":
            return own.colon if habit.comma is None or b"\n" in habit.comma else habit.comma
        if b"\n" in (opening := habit.opening or b"") and own.line:
            return own.line + opening.removeprefix(habit.closing)
        return opening

    @property
    def closer(self) -> bytes:
        return _CLOSERS[self.container.bracket] if self.container else b""

    def usual_texts(self) -> Callable[[bytes], bool]:
        """False for a text that ends in whitespace which no pretty-printer writes here."""
        line = self.container and self.container.inner_line
        return _usual_texts(self.mode, line, self.gap)

    def departs_from(self, habit: Container) -> bool:
        """Whether the open containers have whitespace that such a model would not write."""
        if (expected := self.expected(habit)) is not None and not expected.startswith(self.gap):
            return True
        is_flat, own = b"\n" not in (habit.opening or b""), self.container
        while own is not None:
            opening = habit.opening if own.bracket == b"{" else b"" if is_flat else None
            gaps = (own.opening, opening), (own.colon, habit.colon), (own.comma, habit.comma)
            if any(_differ(shown, usual) for shown, usual in gaps):
                return True
            own = own.parent
        return is_flat and b"\n" in self.gap


OUTSIDE = Spacing()


class Habit:
    """The layout of the latest document. A model's is the same from one schema to the next."""

    def __init__(self) -> None:
        self.shown = Container(b"{", None, b"", b"", b" ", b" ")

    def note(self, spacing: Spacing) -> None:
        """Only outer objects count, since inner ones are often written on one line."""
        own = spacing.container
        if own is not None and own.colon is not None:
            outer = own.parent
            if outer is None or (outer.bracket == b"[" and outer.parent is None):
                self.shown = own

    def is_against(self, spacing: Spacing, text: bytes) -> bool:
        """Whether the text has whitespace after a comma or a colon and the habit none, or not."""
        before = spacing.last + spacing.gap if spacing.mode == Mode.BETWEEN else b""
        return bool((_TIGHT if self.shown.colon else _SPACED).search(before + text))


def read(mode: int, text: bytes) -> tuple[int, tuple[bytes, ...]]:
    """The mode after the text, and all in it that matters to the layout."""
    if mode == Mode.IN_STRING and b'"' not in text and b"\\" not in text:
        return mode, ()
    return _read_short(mode, text) if len(text) < 64 else _read(mode, text)


def _read(mode: int, text: bytes) -> tuple[int, tuple[bytes, ...]]:
    lexemes, start = [], 0
    if mode == Mode.OUTSIDE:
        if (bracket := _BRACKET.search(text)) is None:
            return mode, ()
        mode, start = Mode.BETWEEN, bracket.start()
    while start < len(text):
        if mode == Mode.ESCAPED:
            mode, start = Mode.IN_STRING, start + 1
            continue
        found = (_REST_OF_STRING if mode == Mode.IN_STRING else _LEXEME).match(text, start)
        assert found is not None
        start = found.end()
        if mode == Mode.IN_STRING:
            mode = {b'"': Mode.BETWEEN, b"\\": Mode.ESCAPED}.get(found[1], mode)
        else:
            lexemes.append(found[1] or (_VALUE if found[2] else _NUMBER))
            mode = Mode.IN_STRING if found[1] == _STRING else mode
    return mode, tuple(lexemes)


_read_short = remember(4 * MOST)(_read)


@remember(SOME)
def _usual_texts(mode: int, line: bytes | None, gap: bytes) -> Callable[[bytes], bool]:
    """Many states are alike in this much, and each asks about the same hundreds of tokens."""
    container = None if line is None else Container(b"[", Container(b"[", None, line), line)

    def is_usual(text: bytes) -> bool:
        _, own, _, last_gap = Spacing(mode, container, b",", gap).after(text)
        if own is None or not text[-1:].isspace():
            return True
        longest = len(own.inner_line) + _MAX_INDENT_STEP + 1
        return len(last_gap) <= longest and _LINE.fullmatch(last_gap) is not None

    return cache(is_usual)


def _differ(shown: bytes | None, usual: bytes | None) -> bool:
    """Indentation does not count, since each level has its own."""
    if shown is None or usual is None:
        return False
    return shown != usual and not (b"\n" in shown and b"\n" in usual)


def _last_line(gap: bytes) -> bytes:
    """From the last line break on."""
    start = gap.rindex(b"\n")
    return gap[start - gap.endswith(b"\r", 0, start) :]


def _having_shown(own: Container, last: bytes, gap: bytes) -> Container:
    if last in _CLOSERS:
        # An object whose first member is on a line of its own has each of them so.
        is_indented = b"\n" in gap and last == b"{"
        return own._replace(opening=gap, comma=_last_line(gap) if is_indented else None)
    if own.bracket == b"[":
        return own
    if last == b":" and own.colon is None:
        return own._replace(colon=gap)
    return own._replace(comma=gap) if last == b"," else own
