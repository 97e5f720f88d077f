"""Rewriting llguidance's extensions as plain Lark, line for line, so that Lark can read them."""

import json
import re
from dataclasses import dataclass, field

from maskd.grammar.readers import source
from maskd.grammar.readers.lark import regexes
from maskd.grammar.readers.source import Foreign, Mistake

# Stands for no upper bound, which Lark's `~` cannot say.
UNBOUNDED = source.MAX_COUNT + 1

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_REGEX = r"/(?:[^/\\]|\\[\s\S])++/[imslux]*"
_NAME = r"[A-Za-z_](?:[A-Za-z_0-9]|-(?!>))*+"
_HEAD = rf"^[ \t]*[?!]*({_NAME})(?:\.[+-]?\d+)?[ \t]*(?:\{{[\w, \t]*\}}[ \t]*)?[:.\[]"
_ATTRIBUTE = re.compile(rf"(\w+)(?:\s*=\s*({_STRING}i?|{_REGEX}|[\w.\-]+))?")
_LEXEME = re.compile(
    rf"""(?P<comment>(?://|\#)[^\n]*)
    | ^[ \t]*[?!]*(?P<rule>{_NAME})[ \t]*
      \[(?P<attributes>(?:{_STRING}|{_REGEX}|[^\]"/\n])*+)\][ \t]*:
    | (?P<string>{_STRING}i?)
    | (?P<regex>{_REGEX})
    | (?P<directive>%\w+)
    | (?P<token><[^<>\s]+>)
    | (?P<count>\{{[ \t]*(?=,?[ \t]*\d)\d{{0,12}}[ \t]*(?:,[ \t]*\d{{0,12}}[ \t]*)?\}})
    | ~[ \t]*(?P<times>[+-]?\d{{1,12}}(?:[ \t]*\.\.[ \t]*[+-]?\d{{1,12}})?)
    | (?P<name>{_NAME})
    | (?P<foreign>[&~@]|(?<=\w)::(?=[\w\[]))""",
    re.VERBOSE | re.MULTILINE,
)
_PLAIN_NAME = re.compile("_?[a-z][_a-z0-9]*|_?[A-Z][_A-Z0-9]*")
_FOREIGN = {"%regex", "%lark", "%if", "%int_ranges", "%grammar_options", "%structural_tag"}
# These change nothing that a mask or a reader of the output could see.
_IDLE_OPTIONS = {"no_forcing", "allow_initial_skip"}
_IDLE_ATTRIBUTES = {"capture", "stop_capture", "temperature"}
_SURROGATES = re.compile(r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\.")


@dataclass
class Plain:
    text: str = ""
    # Whether Lark itself would have refused the file.
    is_extended: bool = False
    # Rules that are only declared, and stand for a schema's JSON or a token, with its line.
    schemas: dict[str, tuple[str, int]] = field(default_factory=dict)
    tokens: dict[str, tuple[str, int]] = field(default_factory=dict)
    # Terminals that end as soon as they can.
    lazy: set[str] = field(default_factory=set)
    # The lines on which each name stands, and those on which it is defined.
    lines: dict[str, list[int]] = field(default_factory=dict)
    definitions: dict[str, list[int]] = field(default_factory=dict)
    # What the file has for each name that was made up here.
    written: dict[str, str] = field(default_factory=dict)

    def line_of(self, name: str) -> int:
        return (self.definitions.get(name) or self.lines.get(name) or [1])[0]


def to_plain(text: str) -> Plain:
    """Raises Mistake or Foreign."""
    return _Rewriter(source.normal(text)).run()


class _Rewriter:
    def __init__(self, text: str) -> None:
        self._text, self._plain = text, Plain()
        heads = list(re.finditer(_HEAD, text, re.MULTILINE))
        self._defined, self._heads = {head[1] for head in heads}, {head.start(1) for head in heads}
        self._made_up: dict[str, str] = {}
        self._appendix: list[str] = []
        self._offset, self._line = 0, 1

    def run(self) -> Plain:
        text, pieces = self._text, []
        while found := _LEXEME.search(text, done := self._offset):
            self._line += text.count("\n", done, found.start())
            self._offset = found.end()
            new, old = self._rewrite(found), text[found.start() : self._offset]
            self._plain.is_extended |= new != old
            # Lark joins a line that ends in a backslash with the next.
            pieces += [
                text[done : found.start()],
                new,
                "\\\n" * (old.count("\n") - new.count("\n")),
            ]
            self._line += old.count("\n")
        self._plain.text = "\n".join(["".join([*pieces, text[done:]]), "", *self._appendix])
        return self._plain

    def _rewrite(self, found: re.Match[str]) -> str:
        text, line = found[0], self._line
        match found.lastgroup:
            case "foreign":
                raise Foreign(line, text)
            case "attributes":
                return self._attributes(self._name(found["rule"], True), found["attributes"])
            case "name":
                return self._name(text, found.start() in self._heads)
            case "directive":
                return self._directive(text)
            case "token":
                return self._declared(self._plain.tokens, text, text)
            case "regex":
                return regexes.for_lark(text, line)
            case "string" if text.startswith('""'):
                return "()"
            case "string":
                return regexes.checked(_SURROGATES.sub(_joined, text), line)
            case "times":
                bounds = found["times"].split("..")
                source.check_count(int(bounds[0]), int(bounds[-1]), line)
            case "count":
                bounds = [bound.strip() for bound in text[1:-1].split(",")]
                low, high = int(bounds[0] or 0), int(bounds[-1]) if bounds[-1] else None
                source.check_count(low, high, line)
                return f"~{low}..{UNBOUNDED if high is None else high} "
        return text

    def _name(self, name: str, is_defined_here: bool) -> str:
        if name in self._defined and not _PLAIN_NAME.fullmatch(name):
            if name not in self._made_up:
                self._made_up[name] = self._new_name(name, name.lstrip("_")[:1].isupper())
            name = self._made_up[name]
        self._plain.lines.setdefault(name, []).append(self._line)
        if is_defined_here:
            self._plain.definitions.setdefault(name, []).append(self._line)
        return name

    def _new_name(self, written: str, is_terminal: bool) -> str:
        name = f"maskd_{len(self._plain.written)}_"
        while name in self._defined or name.upper() in self._defined:
            name += "_"
        name = name.upper() if is_terminal else name
        self._plain.written[name] = written
        return name

    def _declared(self, kind: dict[str, tuple[str, int]], text: str, written: str) -> str:
        name = self._name(self._new_name(written, False), False)
        kind[name] = text, self._line
        self._appendix.append(f"%declare {name}")
        return f" {name} "

    def _directive(self, directive: str) -> str:
        if directive in _FOREIGN:
            raise Foreign(self._line, directive)
        if directive not in ("%json", "%llguidance"):
            self._plain.lines.setdefault(directive, []).append(self._line)
            return directive
        rest = self._text[self._offset :]
        start = len(self._text) - len(rest.lstrip())
        try:
            value, self._offset = json.JSONDecoder().raw_decode(self._text, start)
        except json.JSONDecodeError as error:
            raise Mistake(
                error.lineno, f"what follows {directive} is not JSON: {error.msg}"
            ) from None
        if directive == "%json":
            return self._declared(self._plain.schemas, self._text[start : self._offset], directive)
        if not isinstance(value, dict) or value.keys() - _IDLE_OPTIONS:
            raise Foreign(self._line, directive)
        return ""

    def _attributes(self, rule: str, text: str) -> str:
        """A lazy rule is a terminal, so its body is given to one."""
        given = dict(_ATTRIBUTE.findall(text))
        if given.keys() - _IDLE_ATTRIBUTES - {"lazy", "suffix"}:
            raise Foreign(self._line, f"[{text}]")
        if given.keys() <= _IDLE_ATTRIBUTES:
            return f"{rule}:"
        written = self._plain.written.get(rule, rule)
        body, whole = (self._name(self._new_name(written, True), True) for _ in range(2))
        suffix = _LEXEME.sub(self._rewrite, given.get("suffix", ""))
        self._appendix += [f"{rule}: {whole}", f"{whole}: {body} {suffix}"]
        self._plain.lazy.add(whole)
        return f"{body}:"


def _joined(escape: re.Match[str]) -> str:
    """llguidance's strings are JSON, which writes some characters as two surrogates."""
    return json.loads(f'"{escape[0]}"') if len(escape[0]) > 2 else escape[0]
