"""Reading llama.cpp's GBNF, and the same syntax as xgrammar widens it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from maskd.grammar import cfg
from maskd.grammar.readers import source
from maskd.grammar.readers.source import Foreign, Mistake, Read, Vocabulary
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Re

_HEAD = re.compile(r"^[ \t]*([\w.\-]+)\s*::=", re.MULTILINE | re.ASCII)
_LEXEME = re.compile(
    r"""(?P<skipped>\s+|\#[^\n]*)
    | (?P<attributes>[\w.\-]+\[(?:"(?:[^"\\\n]|\\.)*+"|[^\]"\n])*+\][ \t]*::=)
    | (?P<head>[\w.\-]+)\s*::=
    | (?P<string>"(?:[^"\\]|\\.)*+")
    | (?P<set>\[(?:[^\]\\]|\\.)*+\])
    | (?P<token>!?<[^>\n]+>)
    | (?P<count>[*+?]|\{\s*\d{0,12}\s*(?:,\s*(?:-1|\d{0,12})\s*)?\})
    | (?P<name>[\w.\-]+)
    | (?P<mark>\(=|[()|])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHAR = r"\\(?:x[0-9a-fA-F]{1,2}|c[A-Za-z]|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|."
_CHARS = re.compile(_CHAR, re.DOTALL)
_RANGE = re.compile(rf"({_CHAR})(?:-({_CHAR}))?", re.DOTALL)
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_UNCLOSED = {'"': "a string", "[": "a class", "<": "a token", "{": "a count such as {2,5}"}
_MACROS = {"TagDispatch", "TokenTagDispatch", "Token", "ExcludeToken", "Regex", "Substring"}


class _Lexeme(NamedTuple):
    kind: str
    text: str
    line: int


def read(text: str, vocabulary: Vocabulary | None) -> Read:
    """Raises Mistake or Foreign."""
    reader = _Reader(source.normal(text), vocabulary)
    try:
        return reader.read()
    except Mistake:
        if reader.overrun is None:
            raise
        # A string may span lines, but before a mistake it has more likely lost its end.
        raise _unclosed(reader.overrun.text, reader.overrun.line) from None


def _unclosed(text: str, line: int) -> Mistake:
    if text[0] in _UNCLOSED:
        return Mistake(line, f"{text[0]} opens {_UNCLOSED[text[0]]} that is not closed")
    return Mistake(line, f"unexpected {text[0]!r}; a rule is written as name ::= ...")


class _Reader:
    def __init__(self, text: str, vocabulary: Vocabulary | None) -> None:
        self._vocabulary, self._names = vocabulary, set(_HEAD.findall(text))
        self._rules: dict[str, cfg.Rule] = defaultdict(cfg.Rule)
        self._used: dict[str, int] = {}
        self._mentions: list[str] = []
        # The first string or class that runs past the end of its line.
        self.overrun: _Lexeme | None = None
        self._lexemes = self._split(text)
        self._next = _Lexeme("", "", 1)

    def read(self) -> Read:
        defined: dict[str, int] = {}
        self._take()
        while (head := self._next).kind != "end":
            if head.kind != "head":
                hint = "closes nothing" if head.text == ")" else "is not followed by ::="
                raise Mistake(head.line, f"{head.text[:40]!r} {hint}")
            if head.text in defined:
                reason = f"the rule {head.text!r} is defined on line {defined[head.text]} too"
                raise Mistake(head.line, reason)
            defined[self._take().text] = head.line
            self._rules[head.text].productions = self._alternatives()
        for name, line in self._used.items():
            if name not in defined:
                raise Mistake(line, f"the rule {name!r} is not defined")
        if "root" not in defined:
            raise Mistake(1, "there is no rule named 'root', where an output starts")
        if not source.drop_dead_ends(self._rules["root"]):
            raise source.never_finishes("root", defined["root"])
        return Read(self._rules["root"], "\n".join(self._mentions))

    def _split(self, text: str) -> Iterator[_Lexeme]:
        offset, line = 0, 1
        while offset < len(text):
            if (found := _LEXEME.match(text, offset)) is None:
                raise _unclosed(text[offset], line)
            lexeme = _Lexeme(kind := found.lastgroup or "", found[kind], line)
            is_macro = lexeme.text in _MACROS and lexeme.text not in self._names
            if kind == "attributes" or lexeme.text == "(=" or (is_macro and kind == "name"):
                raise Foreign(line, lexeme.text)
            if kind in ("string", "set") and "\n" in lexeme.text:
                self.overrun = self.overrun or lexeme
            if kind == "name" and lexeme.text not in self._names:
                # xgrammar's names may hold dots. In llama.cpp each is any character.
                pieces = filter(None, re.split(r"(\.)", lexeme.text))
                yield from (_Lexeme("dot" if p == "." else kind, p, line) for p in pieces)
            elif kind != "skipped":
                yield lexeme
            offset, line = found.end(), line + found[0].count("\n")
        yield _Lexeme("end", "", line)

    def _take(self) -> _Lexeme:
        taken, self._next = self._next, next(self._lexemes, self._next)
        return taken

    def _alternatives(self) -> list[cfg.Production]:
        bodies: list[list[cfg.Symbol]] = [[]]
        while self._next.kind not in ("head", "end") and self._next.text != ")":
            lexeme, body = self._take(), bodies[-1]
            if lexeme.text == "|":
                bodies.append([])
            elif lexeme.kind != "count":
                body.append(self._symbol(lexeme))
            elif not body:
                raise Mistake(lexeme.line, f"{lexeme.text} has nothing before it to repeat")
            else:
                item = body[-1] if isinstance(body[-1], cfg.Rule) else cfg.Rule([(body[-1],)])
                body[-1] = cfg.Repeat(item, *_count(lexeme))
        return list(map(tuple, bodies))

    def _symbol(self, lexeme: _Lexeme) -> cfg.Symbol:
        kind, text, line = lexeme
        match kind:
            case "name":
                self._used.setdefault(text, line)
                return self._rules[text]
            case "dot":
                return a.ANY_CHAR
            case "set":
                return _set(text[1:-1], line)
            case "string":
                codes = [_code(char, line) for char in _CHARS.findall(text[1:-1])]
                if any(0xD800 <= code < 0xE000 for code in codes):
                    raise Mistake(line, "a surrogate is no character; write \\U and 8 digits")
                self._mentions.append("".join(map(chr, codes)))
                return a.literal(self._mentions[-1])
            case "token":
                name = text.removeprefix("!")
                tokens, named = source.read_tokens(name, name != text, line, self._vocabulary)
                self._mentions.append(named)
                return tokens
        group = cfg.Rule(self._alternatives())
        if self._next.text != ")":
            raise Mistake(line, "( is not closed")
        self._take()
        return group


def _count(lexeme: _Lexeme) -> tuple[int, int | None]:
    if lexeme.text in _COUNTS:
        return _COUNTS[lexeme.text]
    bounds = [bound.strip() for bound in lexeme.text[1:-1].split(",")]
    if not any(bounds):
        raise Mistake(lexeme.line, "a count needs a number, as in {2} or {2,5}")
    low, high = int(bounds[0] or 0), None if bounds[-1] in ("", "-1") else int(bounds[-1])
    source.check_count(low, high, lexeme.line)
    return low, high


def _set(text: str, line: int) -> Re:
    pairs = []
    for first, last in _RANGE.findall(text.removeprefix("^")):
        pairs.append((_code(first, line), _code(last or first, line) + 1))
        if pairs[-1][0] >= pairs[-1][1]:
            raise Mistake(line, f"the range {first}-{last} runs backwards")
    return a.chars(a.invert(pairs) if text.startswith("^") else a.merge(pairs))


def _code(char: str, line: int) -> int:
    if len(char) == 1:
        return ord(char)
    if len(char) > 2:
        if char[1] == "c":
            return ord(char[2]) % 32
        if (code := int(char[2:], 16)) >= a.END:
            raise Mistake(line, f"{char} is past the end of Unicode")
        return code
    if char[1] in "xuU":
        digits = {"x": 2, "u": 4, "U": 8}[char[1]]
        raise Mistake(line, f"{char} takes {digits} hexadecimal digits")
    if char[1].isalnum() and char[1] not in _ESCAPES:
        raise Mistake(line, f"unknown escape {char}")
    return ord(_ESCAPES.get(char[1], char[1]))
