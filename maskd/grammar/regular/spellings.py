"""The ways in which JavaScript, Rust and Go write a regular expression, rewritten for Python."""

import re
from functools import cache
from typing import Any

import numpy as np
import regex

from maskd._memo import MANY, SOME, remember
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Ranges

_ESCAPE = (
    r"\\[pP](?:\{[^}]*\}|[A-Z])|\\[xuU]\{\w+\}|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\N\{[^}]*\}"
    r"|\\c[A-Za-z]|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\Q.*?(?:\\E|\Z)|\\."
)
_OUTSIDE = re.compile(
    rf"\\k<[^>]+>|{_ESCAPE}|\(\?#[^)]*\)|\(\?P?<(?![=!])[^>]+>|\(\?[a-zA-Z-]+[:)]|.", re.DOTALL
)
_INSIDE = re.compile(rf"{_ESCAPE}|\[:\^?[a-z]+:\]|.", re.DOTALL)
_SET_ESCAPE = re.compile(r"\\[dDwWsSpP]|\[:")
# Without an operator beside it, a bracket in a class is a bracket.
_SET_OPERATOR = re.compile(r"(&&|--|~~)(\[|\\[dDwWsSpP])|(?<!\\)\](&&|--|~~)|\A\[\^?\[.+\]\[.+\]\]")
_POSIX = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t-\r",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
# JavaScript reads an unknown escape as its letter. The letters that Perl gives a meaning are left
# out, since their author may have meant that.
_PLAIN_LETTERS = "gijlmoqyEFIJLMOTY"
_NO_CHARACTER, _ANY_CHARACTER = r"[^\x00-\U0010ffff]", r"[\x00-\U0010ffff]"


@remember(MANY)
def to_python(pattern: str) -> str:
    """What is malformed stays so. Raises ValueError or `regex.error`.

    A flag holds to the end of its group, so each run under one becomes a group of its own.
    """
    pieces, place = list[str](), 0
    # For each open group, the flags that were set in it, and whether comments were on at its start.
    groups, is_verbose = [(list[str](), False)], False
    names = set[str]()
    while found := _OUTSIDE.match(pattern, place):
        text, place, flags = found[0], found.end(), groups[-1][0]
        if text == "[":
            text, place = _class(pattern, found.start())
        elif text == "#" and is_verbose:
            text, place = "", pattern.find("\n", place) + 1 or len(pattern)
        elif text == "|":
            text = ")" * len(flags) + "|" + "".join(flags)
        elif text == ")" and len(groups) > 1:
            text, is_verbose = ")" * (len(flags) + 1), groups.pop()[1]
        elif text[0] == "(" and not text.startswith("(?#"):
            groups += [] if text[-1] == ")" else [([], is_verbose)]
            if text[-1] in ":)":
                on, _, off = text[2:-1].partition("-")
                is_verbose = ("x" in on or is_verbose) and "x" not in off
                flags += [_with_flags(on, off)] * (text[-1] == ")")
                text = _with_flags(on, off)
            elif text[-1] == ">":
                name = text.partition("<")[2][:-1]
                text = f"(?P<{name}>" if name.isidentifier() and name not in names else "("
                names.add(name)
        elif text.startswith(r"\k<"):
            text = f"(?P={text[3:-1]})"
        elif text[:2] in (r"\p", r"\P"):
            text = _members_in_brackets(_members(text))
        elif text[0] == "\\":
            text = r"\Z" if text == r"\z" else _escape(text)
        pieces.append(text)
    return "".join(pieces) + ")" * len(groups[0][0])


def _with_flags(on: str, off: str) -> str:
    """Laziness changes no language. Python has no way to turn Unicode off, but to turn ASCII on."""
    on = on.replace("U", "") + "a" * ("u" in off)
    off = off.replace("U", "").replace("u", "")
    return f"(?{on}{'-' * bool(off)}{off}:"


def _class(pattern: str, start: int) -> tuple[str, int]:
    """Also returns where it ends."""
    if pattern.startswith("[^]", start) and _end_of_class(pattern, start, nests=False) is None:
        return _ANY_CHARACTER, start + 3
    if re.match(r"\[\^\][*+?{]", pattern[start : start + 4]):
        return _ANY_CHARACTER, start + 3
    nested = _end_of_class(pattern, start, nests=True)
    if nested and _SET_OPERATOR.search(pattern[start:nested]):
        pieces = _INSIDE.findall(pattern, start, nested)
        text = "".join(_members(p) if p[:2] in (r"\x", r"\u") else p for p in pieces)
        return _members_in_brackets(_written(characters_of(f"(?V1){text}", regex))), nested
    if (end := _end_of_class(pattern, start, nests=False)) is None:
        return (_NO_CHARACTER, start + 2) if pattern.startswith("[]", start) else ("[", start + 1)
    negated = pattern.startswith("[^", start)
    pieces = _INSIDE.findall(pattern, start + 1 + negated, end - 1)
    sets = {n for n, piece in enumerate(pieces) if _SET_ESCAPE.match(piece)}
    # Beside a set, a hyphen makes no range.
    members = [
        r"\-" if piece == "-" and {n - 1, n + 1} & sets else _members(piece)
        for n, piece in enumerate(pieces)
    ]
    return f"[{'^' * negated}{''.join(members)}]", end


def _end_of_class(pattern: str, start: int, nests: bool) -> int | None:
    """A closing bracket that comes first in its class is a member."""
    depth, first = 1, start + 1 + pattern.startswith("[^", start)
    for found in _INSIDE.finditer(pattern, first):
        if found[0] == "[" and nests:
            depth, first = depth + 1, found.end() + pattern.startswith("^", found.end())
        elif found[0] == "]" and found.start() != first and not (depth := depth - 1):
            return found.end()
    return None


def _members(piece: str) -> str:
    """One piece of a class."""
    if piece.startswith("[:") and len(piece) > 2:
        name = piece[2:-2].removeprefix("^")
        if name not in _POSIX:
            raise ValueError(f"{piece} is no class")
        ranges = characters_of(f"[{_POSIX[name]}]", re)
        return _written(a.invert(ranges) if piece[2] == "^" else ranges)
    if piece[:2] in (r"\p", r"\P"):
        return _written(characters_of(piece, regex))
    return "\\" + piece if piece in "[&~|" else _escape(piece) if piece[0] == "\\" else piece


def _escape(text: str) -> str:
    if text[2:3] == "{" and text[1] in "xuU":
        return rf"\U{int(text[3:-1], 16):08x}"
    if text[:2] == r"\u" and text.count("\\") == 2:
        pair = bytes.fromhex(text.replace("\\u", "")).decode("utf-16-be")
        return rf"\U{ord(pair):08x}"
    if text[:2] == r"\c" and len(text) > 2:
        return rf"\x{ord(text[2]) % 32:02x}"
    if text[:2] == r"\Q":
        return re.escape(text[2:].removesuffix(r"\E"))
    return text[1] if len(text) == 2 and text[1] in _PLAIN_LETTERS else text


def _written(ranges: Ranges) -> str:
    return "".join(rf"\U{low:08x}-\U{end - 1:08x}" for low, end in ranges)


def _members_in_brackets(members: str) -> str:
    return f"[{members}]" if members else _NO_CHARACTER


@cache
def _every_character() -> str:
    return np.arange(a.END, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@remember(SOME)
def characters_of(escape: str, library: Any) -> Ranges:
    return tuple(found.span() for found in library.finditer(f"{escape}+", _every_character()))
