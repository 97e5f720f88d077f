"""The schemas in a grammar, each as a grammar of its own, and the schemas inside those."""

import copy
import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

import maskd_client as mc
from maskd._api.outputs import SCHEMA_OPTIONS
from maskd.grammar.schema.mend import MAPS, at
from maskd.grammar.tags.lower import tool_of
from maskd_client._api.specs import to_message

PARAMETERS = ("parameters", "inputSchema", "input_schema")
# The keywords with one schema or a list of them.
_APPLIED = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "propertyNames"}
_APPLIED |= {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
_APPLIED |= {"additionalProperties", "unevaluatedProperties"}
_IN_PLACE = re.compile(r"(/(allOf|anyOf|oneOf)/\d+|(?<!/properties)/(not|if|then|else))+$")


class Piece(NamedTuple):
    """`spec` holds `schema` itself, so a change to the schema changes the spec."""

    spec: mc.JsonSchema | mc.Tools | mc.StructuralTag
    schema: Any
    tool: str = ""
    # A tool's name, description and parameters.
    definition: Any = None


def pieces(spec: mc.Spec) -> list[Piece]:
    """Returns copies.

    A spec that is too malformed to take apart has none; compiling it says why.
    """
    try:
        if isinstance(spec, mc.JsonSchema):
            schema = json.loads(to_message(spec, "auto", False).json_schema)
            return [Piece(dataclasses.replace(spec, schema=schema), schema)]
        if isinstance(spec, mc.Tools):
            return list(_of_tools(spec))
        if isinstance(spec, mc.StructuralTag):
            return list(_of_tag(spec, copy.deepcopy(spec.spec), {}))
    except (ValueError, RecursionError):
        pass
    return []


def _of_tools(spec: mc.Tools) -> Iterator[Piece]:
    given = to_message(spec, "auto", False).tools
    tools = json.loads(given.tools)
    for item in tools if isinstance(tools, list) else []:
        alone = dataclasses.replace(spec, tools=[item], tool_choice="auto", response_format=None)
        inner = isinstance(item, dict) and (item.get("function") or item.get("custom") or item)
        inner = inner if isinstance(inner, dict) else {}
        schema = next((inner[key] for key in PARAMETERS if inner.get(key) is not None), None)
        yield Piece(alone, schema, str(inner.get("name", "")), inner)
    if given.answer_schema:
        options = {name: getattr(spec, name) for name in SCHEMA_OPTIONS}
        yield from pieces(mc.JsonSchema(given.answer_schema, **options))


def _of_tag(spec: mc.StructuralTag, node: Any, around: dict[str, Any]) -> Iterator[Piece]:
    if isinstance(node, list):
        for item in node:
            yield from _of_tag(spec, item, around)
    if not isinstance(node, dict):
        return
    around = node if "begin" in node else around
    if "schema" in node:
        node = {"type": "json_schema", "json_schema": node["schema"]}
    if "json_schema" not in node:
        yield from _of_tag(spec, list(node.values()), around)
        return
    form = {"type": "tag", "begin": around.get("begin"), "content": node, "end": around.get("end")}
    tag = {"type": "structural_tag", "format": form if around else node}
    yield Piece(dataclasses.replace(spec, spec=tag), node["json_schema"], tool_of(form))


def subschemas(root: Any) -> dict[str, dict[str, Any]]:
    """By JSON pointer. Names and values, as under `properties` and `enum`, are not schemas."""
    found, stack = dict[str, dict[str, Any]](), [("", root)]
    while stack:
        pointer, schema = stack.pop()
        if not isinstance(schema, dict) or pointer in found:
            continue
        found[pointer], children = schema, []
        for keyword, value in schema.items():
            here = child(pointer, keyword)
            if keyword in MAPS | {"dependencies"} and isinstance(value, dict):
                children += [(child(here, name), item) for name, item in value.items()]
            elif keyword in _APPLIED and isinstance(value, list):
                children += [(f"{here}/{index}", item) for index, item in enumerate(value)]
            elif keyword in _APPLIED:
                children.append((here, value))
            elif keyword == "$ref" and isinstance(value, str) and value.startswith("#/"):
                children.append((target := unquote(value[1:]), at(root, target)))
        stack += reversed(children)
    return found


def value_of(pointer: str) -> str:
    """The outermost schema that applies to the same value, as around a branch of `anyOf`."""
    return _IN_PLACE.sub("", pointer)


def child(pointer: str, key: str) -> str:
    return f"{pointer}/{key.replace('~', '~0').replace('/', '~1')}"
