"""Rewriting what frameworks send as the JSON Schema that they mean.

Every keyword stays where it was if it can, since references and refusals point at it.
"""

import re
from collections.abc import Callable
from typing import Any

from maskd._memo import MANY, remember
from maskd.grammar.regular import algebra, formats, patterns

# Where a Python type takes other texts than its `format` says, the client names them by this.
PYTHON_FORMAT = "x-maskd-format"

_MAPS = {"properties", "patternProperties", "dependentSchemas", "dependencies"}
_MAPS |= {"$defs", "definitions"}
_DATA = {"const", "enum", "default", "examples", "example", "required", "dependentRequired"}
# A null would have to pass these too.
_OF_ANY_TYPE = ("$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_NUMERIC = {m + s for m in ("min", "max") for s in ("imum", "Length", "Items", "Properties")}
_NUMBER = re.compile(r"-?\d{1,30}(\.\d{1,30})?")
# Python's names. Gemini's are the specification's in capitals.
_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_TYPES |= {"dict": "object", "list": "array", "tuple": "array", "none": "null"}
_INTEGERS = {
    **{f"int{bits}": (-(1 << bits - 1), (1 << bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, (1 << bits) - 1) for bits in (8, 16, 32, 64)},
}


def standard(schema: Any, is_tool: bool = False) -> Any:
    """Returns a rewritten copy.

    Tools come from OpenAPI and SDKs, so more forms are read in them.
    """

    def change(each: dict[str, Any]) -> dict[str, Any]:
        result = _from_openapi(_from_sdks(each)) if is_tool else each
        _gather_required(result)
        meant = result.get(PYTHON_FORMAT)
        if formats.is_known(meant) and str(meant).endswith(f"-{result.get('format')}"):
            result["format"] = meant
        _prefer_pattern(result)
        return result

    return rewritten(schema, change)


def rewritten(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """`change` gets a shallow copy of each schema object, outermost first."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = change(dict(schema))
    for keyword, value in result.items():
        if keyword in _MAPS and isinstance(value, dict):
            result[keyword] = {name: rewritten(item, change) for name, item in value.items()}
        elif keyword not in _DATA and isinstance(value, dict | list):
            result[keyword] = rewritten(value, change)
    return result


def _prefer_pattern(schema: dict[str, Any]) -> None:
    """Drops a format that shares no text with a pattern, which says more exactly what is meant."""
    parts = [schema]
    if isinstance(merged := schema.get("allOf"), list):
        schema["allOf"] = [dict(each) if isinstance(each, dict) else each for each in merged]
        parts += [each for each in schema["allOf"] if isinstance(each, dict)]
    elif "pattern" not in schema:
        return
    texts = tuple(part["pattern"] for part in parts if isinstance(part.get("pattern"), str))
    for part in parts if texts else ():
        if formats.is_known(part.get("format")) and _are_disjoint(part["format"], texts):
            del part["format"]


@remember(MANY)
def _are_disjoint(name: str, texts: tuple[str, ...]) -> bool:
    try:
        matching = [patterns.search(text) for text in texts]
        return algebra.is_empty(algebra.both(formats.narrow(name)[0], *matching))
    except (patterns.BadPattern, patterns.Unsupported, algebra.TooComplex):
        return False


def _gather_required(schema: dict[str, Any]) -> None:
    """As in draft 3, a property may say itself that it is required."""
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if isinstance(members := schema.get("properties"), dict):
        marked = [
            k for k, v in members.items() if isinstance(v, dict) and v.get("required") is True
        ]
        if marked and isinstance(listed := schema.get("required", []), list):
            schema["required"] = listed + [name for name in marked if name not in listed]


def _from_sdks(schema: dict[str, Any]) -> dict[str, Any]:
    """SDKs write null for an unset field, a count as text, and an empty map as a list."""
    result = {k: v for k, v in schema.items() if v is not None or k in ("const", "default")}
    for keyword, value in result.items():
        if keyword in _NUMERIC and isinstance(value, str) and _NUMBER.fullmatch(value):
            result[keyword] = float(value) if "." in value else int(value)
    if result.get("properties") == []:
        result["properties"] = {}
    if isinstance(names := result.get("type"), str | list):
        types = [_type(name) for name in ([names] if isinstance(names, str) else names)]
        result["type"] = types[0] if isinstance(names, str) else types
        if "any" in types:
            del result["type"]
    return result


def _type(name: Any) -> Any:
    return _TYPES.get(name.lower(), name.lower()) if isinstance(name, str) else name


def _from_openapi(schema: dict[str, Any]) -> dict[str, Any]:
    if (form := schema.get("format")) == "byte":
        schema["format"] = "base64"
    elif isinstance(form, str) and form in _INTEGERS:
        low, high = _INTEGERS[form]
        if "exclusiveMinimum" not in schema:
            schema.setdefault("minimum", low)
        if "exclusiveMaximum" not in schema:
            schema.setdefault("maximum", high)
    if schema.get("nullable") is True:
        del schema["nullable"]
        _add_null(schema)
    return schema


def _add_null(schema: dict[str, Any]) -> None:
    if "const" in schema and "enum" not in schema:
        schema["enum"] = [schema.pop("const")]
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    for keyword, null in (("type", "null"), ("enum", None)):
        if isinstance(listed := schema.get(keyword), list) and null not in listed:
            schema[keyword] = [*listed, null]
    if inner := {keyword: schema.pop(keyword) for keyword in _OF_ANY_TYPE if keyword in schema}:
        branches = inner.get("anyOf") if len(inner) == 1 else None
        schema["anyOf"] = [*(branches if isinstance(branches, list) else [inner]), {"type": "null"}]
