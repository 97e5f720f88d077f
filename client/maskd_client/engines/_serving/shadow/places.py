"""Why a JSON text leaves its schema at a given byte, and at which place in the schema."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote

VALUE, LAYOUT, MALFORMED = "value", "layout", "malformed_call"
KEY_ORDER, UNDECLARED_KEY = "key_order", "undeclared_key"
MISSING_KEY, REPEATED_KEY = "missing_key", "repeated_key"

_LEXEME = re.compile(rb'"[^"\\]*(?:\\.?[^"\\]*)*"?|[][{}:,]|\s+|[^][{}:,"\s]+', re.DOTALL)

# The schemas that may apply to one value, by JSON pointer.
Schemas = dict[str, dict[str, Any]]


class Fault(NamedTuple):
    reason: str
    pointer: str


@dataclass
class _Open:
    """An object or an array that has begun."""

    schemas: Schemas
    pointer: str
    # The member that is being written. None while an object waits for a key.
    at: str | int | None
    keys: set[str] = field(default_factory=set)


def fault_at(root: Any, text: bytes, offset: int, has_order: bool) -> Fault | None:
    """`text` begins with the value. None if that has ended before `offset`."""
    stack, last = list[_Open](), b""
    lexemes = _LEXEME.finditer(text)
    for found in lexemes:
        lexeme = found[0]
        if found.end() > offset:
            ahead = (each[0] for each in lexemes if not each[0].isspace())
            return _explain(root, stack, last, lexeme, next(ahead, b""), has_order)
        if not lexeme.isspace():
            _advance(root, stack, last := lexeme)
            if not stack and lexeme in (b"}", b"]"):
                return None
    return Fault(MALFORMED, stack[-1].pointer if stack else "")


def declared(root: Any) -> dict[str, str]:
    """The pointer of each key that the top of a schema lists."""
    return _declared(_applying(root, {"": root}))


def _advance(root: Any, stack: list[_Open], lexeme: bytes) -> None:
    top = stack[-1] if stack else None
    if lexeme in (b"{", b"["):
        schemas, pointer = _member(root, top)
        listing = (p for p, schema in schemas.items() if {"properties", "items"} & schema.keys())
        stack.append(_Open(schemas, next(listing, pointer), None if lexeme == b"{" else 0))
    elif top is None or lexeme == b":":
        return
    elif lexeme in (b"}", b"]"):
        stack.pop()
    elif lexeme == b",":
        top.at = top.at + 1 if isinstance(top.at, int) else None
    elif top.at is None:
        top.at = str(_read(lexeme))
        top.keys.add(top.at)
    elif isinstance(top.at, str):
        _choose_branches(top, top.at, _read(lexeme))


def _explain(
    root: Any, stack: list[_Open], last: bytes, lexeme: bytes, ahead: bytes, has_order: bool
) -> Fault:
    top = stack[-1] if stack else None
    member = Fault(VALUE, _member(root, top)[1])
    # A number that is out of range shows only at whatever ends it.
    after_number = last[-1:].isdigit()
    if top is None:
        return Fault(LAYOUT, "") if lexeme.isspace() and not after_number else member
    if (ahead if lexeme.isspace() else lexeme) == b"}":
        required = (name for each in top.schemas.values() for name in _list(each, "required"))
        if any(isinstance(name, str) and name not in top.keys for name in required):
            return Fault(MISSING_KEY, top.pointer)
    if lexeme.isspace():
        return member if after_number and ahead in (b"}", b"]") else Fault(LAYOUT, top.pointer)
    if isinstance(top.at, int):
        return Fault(VALUE, top.pointer) if lexeme in (b",", b"]") and not after_number else member
    if lexeme == b"," or (top.at is None and lexeme.startswith(b'"')):
        key, listed = str(_read(ahead if lexeme == b"," else lexeme)), _declared(top.schemas)
        if key in top.keys:
            return Fault(REPEATED_KEY, listed.get(key, top.pointer))
        if key not in listed:
            return Fault(UNDECLARED_KEY, top.pointer)
        if lexeme == b"," and after_number:
            return member
        return Fault(KEY_ORDER if has_order else UNDECLARED_KEY, listed[key])
    if lexeme == b"}":
        return member if after_number else Fault(VALUE, top.pointer)
    return member if last == b":" else Fault(MALFORMED, top.pointer)


def _member(root: Any, parent: _Open | None) -> tuple[Schemas, str]:
    """The schemas of the value that is being written, and the nearest place that there is."""
    if parent is None:
        return _applying(root, {"": root}), ""
    found = dict(pair for each in parent.schemas.items() for pair in _inside(*each, parent.at))
    return _applying(root, found), next(iter(found), parent.pointer)


def _inside(pointer: str, schema: dict[str, Any], at: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(at, int):
        first = "items" if isinstance(schema.get("items"), list) else "prefixItems"
        if at < len(_list(schema, first)):
            yield f"{pointer}/{first}/{at}", schema[first][at]
        elif isinstance(schema.get("items"), dict):
            yield f"{pointer}/items", schema["items"]
    elif at in (listed := _declared({pointer: schema})):
        yield listed[at], schema["properties"][at]
    elif at is not None and isinstance(schema.get("additionalProperties"), dict):
        yield f"{pointer}/additionalProperties", schema["additionalProperties"]


def _applying(root: Any, given: dict[str, Any]) -> Schemas:
    """With the schemas that they refer to, and their branches."""
    found, todo = Schemas(), list(given.items())
    for pointer, schema in todo:
        if not isinstance(schema, dict) or pointer in found:
            continue
        found[pointer] = schema
        if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
            todo.append((unquote(target[1:]), _at(root, unquote(target[1:]))))
        for word in ("allOf", "anyOf", "oneOf"):
            todo += [(f"{pointer}/{word}/{n}", each) for n, each in enumerate(_list(schema, word))]
        todo += [(f"{pointer}/{word}", schema.get(word)) for word in ("then", "else")]
    return found


def _choose_branches(top: _Open, key: str, value: Any) -> None:
    """A member such as `"kind": "cat"` rules out the branches of a union that say otherwise."""

    def allows(schema: dict[str, Any]) -> bool:
        listed = _at(schema, f"/properties/{_escaped(key)}")
        if not isinstance(listed, dict):
            return True
        return value in (_list(listed, "enum") or [listed.get("const", value)])

    top.schemas = {pointer: schema for pointer, schema in top.schemas.items() if allows(schema)}
    if top.pointer not in top.schemas:
        top.pointer = next((p for p, s in top.schemas.items() if "properties" in s), top.pointer)


def _declared(schemas: Schemas) -> dict[str, str]:
    return {
        key: f"{pointer}/properties/{_escaped(key)}"
        for pointer, schema in reversed(schemas.items())
        if isinstance(schema.get("properties"), dict)
        for key in schema["properties"]
    }


def _at(value: Any, pointer: str) -> Any:
    for step in pointer.split("/")[1:]:
        members = {str(n): each for n, each in enumerate(value)} if type(value) is list else value
        key = step.replace("~1", "/").replace("~0", "~")
        value = members.get(key) if isinstance(members, dict) else None
    return value


def _escaped(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")


def _list(schema: dict[str, Any], keyword: str) -> list[Any]:
    return found if isinstance(found := schema.get(keyword), list) else []


def _read(lexeme: bytes) -> Any:
    try:
        return json.loads(lexeme)
    except ValueError:
        return lexeme.decode(errors="replace")
