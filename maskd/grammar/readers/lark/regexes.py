"""A terminal's regex: parsed as Python does, after what only Rust's syntax has is rewritten."""

import re
import sys
import warnings
from functools import lru_cache
from typing import Any

import lark
import regex
from lark import load_grammar

from maskd._memo import MOST, remember
from maskd.grammar.readers.source import Mistake
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import spellings
from maskd.grammar.regular.algebra import Ranges

_parser: Any = sys.modules["re._parser"]
_to_pattern: Any = load_grammar._literal_to_pattern

_POSIX_NAMES = "alnum|alpha|ascii|blank|cntrl|digit|graph|lower|print|punct|space|upper|word|xdigit"
_POSIX = re.compile(rf"\[:\^?(?:{_POSIX_NAMES}):\]")
_RUST = re.compile(
    rf"""(?P<named>{_POSIX.pattern}|\\[pP](?:\{{[^}}]*\}}|[A-Z]))
    | \\(?:[xuU]\{{(?P<braced>\w+)\}}|(?P<code>x\w{{2}}|u\w{{4}}|U\w{{8}}))
    | \\. | \[\^?\]? | \] | \(\?<(?![=!]) | \(\?(?P<flags>[imsx]+)\) | [()|]""",
    re.VERBOSE | re.DOTALL,
)
_ERRORS = (re.error, regex.error, lark.GrammarError, OverflowError, ValueError)


def parse(pattern: str) -> Any:
    """Raises re.error."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _parser.parse(pattern)


def checked(literal: str, line: int) -> str:
    """Lark would name no line for a mistake in a string or a regex. Raises Mistake."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pattern = _to_pattern(lark.Token("REGEXP" if literal[0] == "/" else "STRING", literal))
        # As it stands when it is a part of a longer terminal.
        parse(f"(?:{pattern.to_regexp()})")
    except _ERRORS as error:
        reason = error.args[-1] if isinstance(error, lark.GrammarError) else error
        shown = literal.partition("\n")[0][:60]
        raise Mistake(line, f"{shown} is malformed: {getattr(reason, 'msg', reason)}") from None
    return literal


def for_lark(literal: str, line: int) -> str:
    """Unchanged if Lark can read it. Raises Mistake."""
    body, _, flags = literal[1:].rpartition("/")
    try:
        if not _POSIX.search(body):
            return checked(literal, line)
    except Mistake:
        pass
    try:
        return checked(f"/{_from_rust(body)}/{flags}", line)
    except (Mistake, *_ERRORS):
        checked(literal, line)
        raise Mistake(line, f"{literal[:60]} is malformed") from None


def _from_rust(pattern: str) -> str:
    in_class = False
    # For each open group, the flags that have been switched on within it.
    scopes: list[list[str]] = [[]]

    def rewrite(found: re.Match[str]) -> str:
        nonlocal in_class
        text = found[0]
        if found["named"] and (in_class or text[0] != "["):
            members = "".join(f"{_char(low)}-{_char(end - 1)}" for low, end in _named(text))
            return members if in_class else f"[{members}]"
        if digits := found["braced"] or (found["code"] or "")[1:]:
            return _char(int(digits, 16))
        if text[0] == "\\":
            return r"\Z" if text == r"\z" else text
        if in_class or text[0] in "[]":
            in_class = text[-1] != "]" or (not in_class and text in ("[]", "[^]"))
            return text
        if found["flags"]:
            scopes[-1].append(f"(?{found['flags']}:")
            return scopes[-1][-1]
        if text == "|":
            return ")" * len(scopes[-1]) + "|" + "".join(scopes[-1])
        if text == ")":
            return ")" * (1 + len(scopes.pop())) if len(scopes) > 1 else text
        scopes.append([])
        return "(?P<" if text == "(?<" else text

    return _RUST.sub(rewrite, pattern) + ")" * len(scopes[0])


def _named(text: str) -> Ranges:
    if text[0] != "[":
        return a.overlap(spellings.characters_of(text, regex), a.SCALARS)
    test = regex.compile(f"[{text.replace('^', '')}]", regex.ASCII)
    ranges = a.ranges_of("".join(filter(test.match, map(chr, range(128)))))
    return a.invert(ranges) if "^" in text else ranges


def _char(code: int) -> str:
    """Lark turns an escape into its character before the regex is parsed."""
    char = chr(code)
    if char.isascii() and char.isprintable() and char != '"':
        return char if char.isalnum() else "\\" + char
    return f"\\U{code:08x}"


@remember(MOST)
def members(op: Any, argument: Any, flags: int) -> Ranges:
    """The characters that one item of a parsed pattern takes."""
    if op.name == "ANY":
        return a.invert(a.ranges_of("" if flags & re.DOTALL else "\n"))
    items = list(argument) if op.name == "IN" else [(_parser.LITERAL, argument)]
    negated = op.name == "NOT_LITERAL" or items[0][0].name == "NEGATE"
    ranges: list[tuple[int, int]] = []
    for kind, value in items:
        if kind.name == "CATEGORY":
            letter = value.name.rpartition("_")[2][0].lower()
            found = spellings.characters_of(f"(?{'a' if flags & re.ASCII else 'u'}:\\{letter})", re)
            ranges += a.invert(found) if "NOT" in value.name else found
        elif kind.name != "NEGATE":
            low, high = value if kind.name == "RANGE" else (value, value)
            ranges.append((low, high + 1))
    plain = a.invert(ranges) if negated else a.overlap(a.merge(ranges), a.SCALARS)
    if not flags & re.IGNORECASE:
        return plain
    # Python's rules for case have many exceptions, so it is asked about each letter that has one.
    state = _parser.State()
    state.flags = flags
    item = _parser.SubPattern(state, [(op, items if op.name == "IN" else argument)])
    taken = "".join(sys.modules["re._compiler"].compile(item).findall(_cased()))
    return a.merge([*a.overlap(plain, _uncased()), *a.ranges_of(taken)])


@lru_cache(maxsize=1)
def _cased() -> str:
    # No character past the first two planes has a case.
    chars = [char for char in map(chr, range(0x20000)) if char.lower() != char.upper()]
    return "".join(sorted({*chars, *"".join(chars).lower(), *"".join(chars).upper()}))


@lru_cache(maxsize=1)
def _uncased() -> Ranges:
    return a.invert(a.ranges_of(_cased()))
