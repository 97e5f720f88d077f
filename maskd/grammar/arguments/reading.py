"""Reading arguments back into a value, so that what masks cannot enforce can be validated."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from maskd.grammar.arguments import gemma
from maskd.grammar.arguments.misreading import CDATA
from maskd.grammar.arguments.styles import KINDS, Style, escaped, named
from maskd.grammar.schema.cases import Array, Case, Goal, Object, join, kind_of
from maskd.grammar.schema.document import Document
from maskd.grammar.schema.read import Reader
from maskd.grammar.schema.solve import Solver

# A string, or the name of an argument.
_KEYWORD = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|(\w+)=""")
_SPACE = re.compile(r"[ \t\n\r]*")


def read(style_name: str, text: str, schema: Any) -> Any:
    """Takes a text that the masks allowed. Raises ValueError."""
    style = named(style_name)
    if style.syntax == "python":
        return _keywords(text)
    if style.syntax == "json":
        return json.loads(text)
    if style.syntax == "gemma":
        return gemma.read(text, style.quote, lambda piece: _string(piece, style))
    reader = _Xml(style, text)
    value = reader.members([((Reader(Document(schema)).root(), True),)])
    if text[reader.position :].strip():
        raise ValueError("text follows the last argument")
    return value


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        """The masks allow no names but true, false and null."""
        return ast.Constant(json.loads(node.id))


def _keywords(text: str) -> dict[str, Any]:
    # With a prefix, a name such as `from` is no keyword of Python's.
    text = _KEYWORD.sub(lambda found: f"_{found[0]}" if found[1] else found[0], text)
    try:
        call = ast.parse(f"f({text})", mode="eval").body
    except SyntaxError as error:
        raise ValueError(error.msg) from None
    assert isinstance(call, ast.Call)
    return {
        str(each.arg)[1:]: ast.literal_eval(_JsonNames().visit(each.value))
        for each in call.keywords
    }


class _Xml:
    """Where no type is written, `goals` tell it: they are what a value may have to satisfy."""

    def __init__(self, style: Style, text: str) -> None:
        self._style, self._text, self._solver = style, text, Solver()
        self.position = 0
        # By the id of a case, which the solver keeps alive.
        self._properties: dict[int, dict[str, Goal]] = {}

    def members(self, goals: list[Goal]) -> dict[str, Any]:
        style, result = self._style, {}
        while not self._is_closing() and self._skip(style.open):
            key = written = self._until(style.key_end)
            for char in reversed(style.entities):
                key = key.replace(escaped(char, char), char)
            if style.value_open:
                self._skip(style.value_open)
            result[key] = self._value(list(self._of_member(goals, key)), written)
        return result

    def _items(self, goals: list[Goal]) -> list[Any]:
        arrays, result = [c for c in self._cases(goals) if isinstance(c, Array)], list[Any]()
        while self._skip(self._style.item):
            result.append(self._value([case.item(len(result)) for case in arrays], "item"))
        return result

    def _value(self, goals: list[Goal], key: str) -> Any:
        style, kinds = self._style, {case.kind for case in self._cases(goals)}
        if style.heads:
            head = next(head for head in style.heads if self._skip(head))
            kinds = {kind for kind, other in zip(KINDS, style.heads, strict=True) if other == head}
        value: Any
        if style.item and (container := self._container(kinds)):
            value = (self._items if container == "array" else self.members)(goals)
            if not self._skip(style.close):
                raise ValueError(f"{key!r} is not closed")
        else:
            text = self._until(style.close).removeprefix(style.pad).removesuffix(style.pad)
            value = _typed(text, kinds)
            if isinstance(value, str):
                value = _string(value, style)
        if style.repeats_key and self._until(">") != key:
            raise ValueError(f"{key!r} is closed under another name")
        return value

    def _container(self, kinds: set[str]) -> str:
        style, containers = self._style, sorted(kinds & {"array", "object"})
        if style.heads or not containers:
            return "".join(containers)
        if self._is_closing():
            return "" if "string" in kinds else containers[0]
        if "array" in kinds and self._comes(style.item):
            return "array"
        return "object" if self._comes(style.open) else ""

    def _cases(self, goals: list[Goal]) -> list[Case]:
        return [case for goal in goals for case in self._solver.solve(goal)]

    def _of_member(self, goals: list[Goal], key: str) -> Iterator[Goal]:
        for case in self._cases(goals):
            if isinstance(case, Object):
                rules = [rule.goal for rule in case.rules if rule.applies(key, surely=False)]
                if id(case) not in self._properties:
                    self._properties[id(case)] = dict(case.properties)
                yield join(self._properties[id(case)].get(key, ()), *rules)

    def _is_closing(self) -> bool:
        return self._comes(self._style.close)

    def _comes(self, marker: str) -> bool:
        return self._text.startswith(marker, self._past_space())

    def _skip(self, marker: str) -> bool:
        if found := self._comes(marker):
            self.position = self._past_space() + len(marker)
        return found

    def _past_space(self) -> int:
        space = _SPACE.match(self._text, self.position)
        assert space is not None
        return space.end()

    def _until(self, marker: str) -> str:
        start, end = self.position, self._text.index(marker, self.position)
        self.position = end + len(marker)
        return self._text[start:end]


def _typed(text: str, kinds: set[str]) -> Any:
    with contextlib.suppress(ValueError):
        value = json.loads(text.lower() if text in ("True", "False") else text)
        if not isinstance(value, str) and kind_of(value) in kinds:
            return value
    return text


def _string(text: str, style: Style) -> str:
    """As the format's parser returns it."""
    text, escape = text.strip(style.misreading.trims), style.misreading.escape
    if escape == "cdata" and text.startswith(CDATA[0]):
        return text.removeprefix(CDATA[0]).removesuffix(CDATA[1])
    with contextlib.suppress(ValueError):
        if escape == "json" and isinstance(inside := json.loads(text), str):
            return inside
    return text
