"""Reading a JSON Schema, and rewriting it into the form that a backend is given."""

import json
from collections.abc import Callable
from typing import Any

from maskd.grammar.spec import Refused

Node = dict[str, Any]

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
# `not`, `if` and the like are left alone: narrowing a schema there would widen the whole.
_CHILDREN = (
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "items",
    "oneOf",
    "prefixItems",
    "unevaluatedItems",
    "unevaluatedProperties",
)
_ABOUT_OTHER_NAMES = {"additionalProperties", "patternProperties", "unevaluatedProperties"}


def read_json(text: str, what: str) -> Any:
    def refuse_constant(name: str) -> None:
        raise ValueError(f"{name} is not a JSON value")

    try:
        return json.loads(text, parse_constant=refuse_constant)
    except ValueError as error:
        raise Refused(f"the {what} is not valid JSON: {error}") from error


def lower(text: str, extra_properties: bool) -> Any:
    schema = read_json(text, "schema")
    if not isinstance(schema, dict | bool):
        raise Refused(f"a schema is an object or a boolean, not {type(schema).__name__}")
    schema = _rewrite(schema, _declare_required)
    schema = _rewrite(schema, _spell_out_constants)
    return schema if extra_properties else _rewrite(schema, _close)


def _rewrite(schema: Any, rule: Callable[[Node], Node]) -> Any:
    if isinstance(schema, list):
        return [_rewrite(item, rule) for item in schema]
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for key, value in schema.items():
        if key in _MAPS and isinstance(value, dict):
            node[key] = {name: _rewrite(child, rule) for name, child in value.items()}
        elif key in _CHILDREN:
            node[key] = _rewrite(value, rule)
    return rule(node)


def _close(node: Node) -> Node:
    if node.get("properties") and not _ABOUT_OTHER_NAMES & node.keys():
        return {**node, "additionalProperties": False}
    return node


def _declare_required(node: Node) -> Node:
    """xgrammar forgets a required name that `properties` does not list."""
    required, properties = node.get("required"), node.get("properties")
    if not isinstance(required, list) or not isinstance(properties, dict):
        return node
    if "patternProperties" in node:
        return node
    other = node.get("additionalProperties", {})
    missing = {name: other for name in required if isinstance(name, str) and name not in properties}
    return {**node, "properties": properties | missing}


def _spell_out_constants(node: Node) -> Node:
    """xgrammar writes a constant object or array compactly, whatever the whitespace."""
    values = [node["const"]] if "const" in node else node.get("enum")
    if not isinstance(values, list) or not any(isinstance(v, dict | list) for v in values):
        return node
    definitions: Node = {key: node[key] for key in ("$defs", "definitions") if key in node}
    return {**definitions, "anyOf": [_exactly(value) for value in values]}


def _exactly(value: Any) -> Node:
    if isinstance(value, dict):
        return {
            "type": "object",
            "properties": {name: _exactly(item) for name, item in value.items()},
            "required": list(value),
            "additionalProperties": False,
        }
    if isinstance(value, list):
        return {
            "type": "array",
            "prefixItems": [_exactly(item) for item in value],
            "items": False,
            "minItems": len(value),
        }
    return {"const": value}
