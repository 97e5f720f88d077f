"""Where each value is in a JSON text, and which parts of a schema describe it."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from maskd.grammar.schema.mend import at

Schema = dict[str, Any]

# A string, a number or a literal, or one mark of punctuation.
LEXEME = re.compile(rb'"(?:[^"\\]|\\.)*+"|[\w.+-]+|\S', re.DOTALL)

_BRANCHES = ("anyOf", "oneOf", "allOf")
_OF_ITS_OWN = {"type", "enum", "const", "properties", "items", "prefixItems"}


class Place(NamedTuple):
    path: tuple[str | int, ...]
    # Where the model chose to write it: at the comma before an item or an optional key.
    chosen: int
    start: int
    end: int
    # The branches that may describe it, in the schema's order. An empty one allows anything.
    schemas: list[Schema]


def places(data: bytes, schema: Any) -> list[Place]:
    """Outer values come first. `data` must be valid JSON."""
    lexemes, found = LEXEME.finditer(data), list[Place]()

    def read(first: re.Match[bytes], path: Any, chosen: int, value: Any, given: list[Any]) -> None:
        schemas = [each for one in given for each in _branches(schema, one, ())]
        index, last = len(found), first
        found.append(Place(path, chosen, first.start(), first.end(), schemas))
        count = 0
        while first[0] in b"[{" and last[0] not in (b"]", b"}"):
            if (head := next(lexemes))[0] in (b"]", b"}"):
                last = head
                break
            lead = last.start() if count else head.start()
            if first[0] == b"[":
                read(head, (*path, count), lead, value[count], _items(schemas, count))
            else:
                key, _, head = json.loads(head[0]), next(lexemes), next(lexemes)
                fitting = [each for each in schemas if _fits(each, value, key)] or [{}]
                if any(key in _listed(each, "required") for each in fitting):
                    lead = head.start()
                members = [member for each in fitting for member in _members(each, key)]
                read(head, (*path, key), lead, value[key], members)
            last, count = next(lexemes), count + 1
        found[index] = found[index]._replace(end=last.end())

    first = next(lexemes)
    read(first, (), first.start(), json.loads(data), [schema])
    return found


def branches(schema: Any, root: Any) -> list[Schema]:
    return list(_branches(root, schema, ()))


def takes(schema: Schema, *kinds: str) -> bool:
    """Whether it may allow a value of one of these types."""
    if (values := listed_values(schema)) is not None:
        names = {str: "string", int: "integer", float: "number", type(None): "null"}
        return any(names.get(type(value)) in kinds for value in values)
    given = schema.get("type", kinds)
    return bool({given} & {*kinds} if isinstance(given, str) else {*given} & {*kinds})


def listed_values(schema: Schema) -> list[Any] | None:
    """All that it allows, if it names them."""
    if "const" in schema or "enum" in schema:
        return [schema["const"]] if "const" in schema else _listed(schema, "enum")
    kinds = _listed(schema, "type") or [schema.get("type")]
    named: dict[Any, list[Any]] = {"boolean": [True, False], "null": [None]}
    return [v for kind in kinds for v in named[kind]] if {*kinds} <= named.keys() else None


def _branches(root: Any, schema: Any, seen: tuple[str, ...]) -> Iterator[Schema]:
    if not isinstance(schema, dict):
        yield from [{}] * (schema is not False)
        return
    inner = [each for keyword in _BRANCHES for each in _listed(schema, keyword)]
    if isinstance(link := schema.get("$ref"), str) and link not in seen:
        seen = (*seen, link)
        inner.append(at(root, unquote(link[1:])) if link[:2] in ("#", "#/") else True)
    if not inner or _OF_ITS_OWN & schema.keys():
        yield schema
    # Beside a type of its own, a branch that only adds a limit says nothing more.
    for each in inner:
        for branch in _branches(root, each, seen):
            if _OF_ITS_OWN & branch.keys() or not _OF_ITS_OWN & schema.keys():
                yield branch


def _listed(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def _items(schemas: list[Schema], index: int) -> list[Any]:
    found = []
    for each in schemas:
        first = _listed(each, "prefixItems") or _listed(each, "items")
        if takes(each, "array"):
            found.append(first[index] if index < len(first) else each.get("items", True))
    return found


def _members(schema: Schema, key: str) -> list[Any]:
    if key in schema.get("properties", ()):
        return [schema["properties"][key]]
    return [*schema.get("patternProperties", {}).values(), schema.get("additionalProperties", True)]


def _fits(schema: Schema, value: dict[str, Any], key: str) -> bool:
    """Tells the objects of a union apart by their keys, and by the constants beside this key."""
    declared = schema.get("properties") or {}
    return (
        takes(schema, "object")
        and all(name in value for name in _listed(schema, "required"))
        and (key in declared or not declared or bool(schema.get("additionalProperties")))
        and all(
            value[name] in (listed_values(each) or [value[name]])
            for name, each in declared.items()
            if name != key and name in value and isinstance(each, dict)
        )
    )
