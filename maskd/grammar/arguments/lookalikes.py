"""The strings that a parser would take for another type, and layouts that leave them out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from maskd._memo import SOME, remember
from maskd.grammar.arguments.layout import Clear, How
from maskd.grammar.arguments.styles import Style
from maskd.grammar.cfg import Rule
from maskd.grammar.markers import space
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns
from maskd.grammar.regular.algebra import Re
from maskd.grammar.schema.cases import EVERYTHING, Case, Goal, Number, String, Values, kind_of
from maskd.grammar.schema.lower import is_coarse
from maskd.grammar.spec import Spec

_ANY, _GAP = r"[\x00-\U0010ffff]*", r"[ \t\n\r]*"
_STRING = r'"([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_INTEGER = r"-?(0|[1-9]\d*)"
_NUMBER = rf"{_INTEGER}(\.\d+)?([eE][-+]?\d+)?"
_SCALAR = f"({_STRING}|{_NUMBER}|true|false|null|NaN|-?Infinity){_GAP}"
# JSON is not regular, so an inner container is told by its beginning and its end.
_INNER = rf"\[{_GAP}({_SCALAR}(,{_ANY})?|[\[{{]{_ANY})?\]|\{{{_GAP}({_STRING}{_GAP}:{_ANY})?\}}"
_VALUE = f"{_GAP}({_SCALAR}|({_INNER}){_GAP})"
_MEMBER = f"{_GAP}{_STRING}{_GAP}:{_VALUE}"
_AS_JSON = {
    "integer": _INTEGER,
    "number": _NUMBER,
    "boolean": "true|false",
    "null": "null",
    "string": _STRING,
    "array": rf"\[({_GAP}|{_VALUE}(,{_VALUE})*)\]",
    "object": rf"\{{({_GAP}|{_MEMBER}(,{_MEMBER})*)\}}",
}
# With fewer states, for xgrammar.
_BY_ENDS = {
    "string": f'"{_ANY}"',
    "array": rf'\[{_GAP}(([-0-9"\[{{]|true|false|null){_ANY})?\]',
    "object": rf'\{{{_GAP}("{_ANY})?\}}',
}
# Python's int() and float() read the digits of every script, and underscores.
_DIGITS = r"\p{Nd}[\p{Nd}_]*"
_AS_NAMED = {
    "integer": f"[-+]?{_DIGITS}",
    "number": rf"[-+]?({_DIGITS}(\.[\p{{Nd}}_]*)?|\.{_DIGITS})([eE][-+]?{_DIGITS})?",
    "boolean": "[tT][rR][uU][eE]|[fF][aA][lL][sS][eE]|[01]",
    "null": "[nN][uU][lL][lL]",
}
_SURROGATE = rf"{_ANY}\\u[dD][89a-fA-F]{_ANY}"
_CONTAINERS = frozenset(("array", "object"))


class Coerced(Clear):
    """For a parser that converts a string to another type which its schema names.

    vLLM's do so even where the string is written as one, at any depth of `properties` and `items`.
    """

    def __init__(self, spec: Spec, how: How) -> None:
        super().__init__(spec, how)
        self.writes_json = type(self) is Coerced
        # By the id of a schema, the types that are tried on its strings.
        self._tried: dict[int, frozenset[str]] = {}

    def share_with(self, outer: Clear) -> None:
        assert isinstance(outer, Coerced)
        super().share_with(outer)
        self._tried = outer._tried

    def grammar(self, goal: Goal) -> Rule:
        self.find_unions(goal)
        return super().grammar(goal)

    def find_unions(self, root: Goal) -> None:
        if self.style.is_coerced and self.how.is_tool:
            for schema in _reached(root[0][0].place.schema):
                if types := frozenset(_named_types(schema)) - {"string"}:
                    self._tried[id(schema)] = types

    def cases(self, goal: Goal) -> tuple[Case, ...]:
        cases = super().cases(goal)
        if not self._tried or all(case.kind != "string" for case in cases):
            return cases
        found = (self._tried.get(id(formula.place.schema), ()) for formula, _ in goal)
        return without(cases, among(cases, frozenset().union(*found), self.spec))


def among(
    cases: tuple[Case, ...], tried: frozenset[str], spec: Spec, kept: frozenset[str] = frozenset()
) -> Re:
    """The strings that a parser which tries these types would read as a value of no case.

    A container has a spelling of its own, so it is among them unless its kind is `kept`.
    """
    harmless = {case.kind for case in EVERYTHING if case in cases} - _CONTAINERS | kept
    if "number" in harmless or Number(integer=True) in cases:
        harmless |= {"integer"}
    return _of(tried, frozenset(harmless), is_coarse(spec))


def types_of(cases: tuple[Case, ...], style: Style) -> frozenset[str]:
    """Those that a parser may try on a value which carries none."""
    kinds = frozenset(case.kind for case in cases) - {"string"}
    if not style.is_coerced:
        # Less is known of such a parser.
        return kinds.union(_AS_NAMED) if kinds & _CONTAINERS else kinds
    numbers = [case for case in cases if case.kind == "number"]
    if numbers and all(isinstance(case, Number) and case.integer for case in numbers):
        return kinds - {"number"} | {"integer"}
    return kinds


def without(cases: tuple[Case, ...], texts: Re) -> tuple[Case, ...]:
    def apart(case: Case) -> Case:
        if isinstance(case, String):
            return replace(case, language=a.both(case.language, a.other_than(texts)))
        if isinstance(case, Values) and case.kind == "string":
            return replace(case, values=tuple(v for v in case.values if not texts.matches(v)))
        return case

    return cases if texts is a.NOTHING else tuple(map(apart, cases))


@remember(SOME)
def _of(tried: frozenset[str], harmless: frozenset[str], coarsely: bool) -> Re:
    found = [_AS_NAMED[name] for name in sorted(tried - harmless - _CONTAINERS)]
    if tried & _CONTAINERS:
        # For a container, a parser takes any JSON.
        as_json = _AS_JSON | _BY_ENDS if coarsely else _AS_JSON
        found += [text for name, text in as_json.items() if name not in harmless]
        found += [f'"{_SURROGATE}', *[rf"\[{_SURROGATE}"] * ("array" in harmless)]
    gap = a.repeat(space())
    return a.cat(gap, a.alt(*map(patterns.whole, found)), gap)


def _reached(schema: Any) -> Iterator[dict[str, Any]]:
    members = schema.get("properties") if isinstance(schema, dict) else None
    inner = list(members.values()) if isinstance(members, dict) else []
    for each in [*inner, schema.get("items") if isinstance(schema, dict) else None]:
        if isinstance(each, dict):
            yield each
            yield from _reached(each)


def _named_types(schema: Any) -> Iterator[str]:
    if not isinstance(schema, dict):
        return

    def listed(keyword: str) -> list[Any]:
        value = schema.get(keyword, [])
        return value if isinstance(value, list) else [value]

    yield from (name for name in listed("type") if isinstance(name, str) and name in _AS_JSON)
    yield from ("integer" if type(value) is int else kind_of(value) for value in listed("enum"))
    for branch in (*listed("anyOf"), *listed("oneOf"), *listed("allOf")):
        yield from _named_types(branch)
