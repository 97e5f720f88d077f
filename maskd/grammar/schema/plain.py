"""The schemas that xgrammar's own converter enforces exactly.

Tool calls in an XML style have to go through it, since only it knows their syntax.
"""

from typing import Any

from maskd.grammar.schema.cases import Place, kind_of
from maskd.grammar.schema.document import Document
from maskd.grammar.spec import Refused

_STRUCTURE = {"type", "properties", "required", "additionalProperties", "items"}
_OTHER_ASSERTIONS = {
    *("allOf", "oneOf", "not", "if", "dependencies", "dependentRequired", "dependentSchemas"),
    *("$ref", "$dynamicRef", "$recursiveRef", "pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("prefixItems", "additionalItems", "contains", "uniqueItems", "minItems", "maxItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("unevaluatedItems", "unevaluatedProperties"),
}


def as_plain(schema: Any, tool: str) -> Any:
    """Returns the schema as it is, or raises Refused."""

    def refuse(node: Any, keyword: str) -> None:
        reason = (
            "outside the plain JSON style, only type, properties, required, additionalProperties, "
            "items, enum, const and anyOf are enforced, and not in this combination; "
            "remove it, or use a JSON format"
        )
        raise Refused(Document(schema).problem(Place(node, keyword), reason)._replace(tool=tool))

    stack = [schema]
    while stack:
        node = stack.pop()
        if not isinstance(node, dict):
            continue
        if keyword := _offending_keyword(node):
            refuse(node, keyword)
        stack += [*node.get("properties", {}).values(), *node.get("anyOf", ())]
        stack += [node.get("items"), node.get("additionalProperties")]
    return schema


def _offending_keyword(node: dict[str, Any]) -> str | None:
    shapes = {"properties": dict, "anyOf": list, "enum": list, "required": list, "items": dict}
    for keyword, value in node.items():
        if keyword in _OTHER_ASSERTIONS or not isinstance(value, shapes.get(keyword, object)):
            return keyword
    if any(name not in node.get("properties", {}) for name in map(str, node.get("required", ()))):
        return "required"
    if "anyOf" in node and node.keys() & {*_STRUCTURE, "enum", "const"}:
        return "anyOf"
    for keyword, values in (("enum", node.get("enum")), ("const", [node.get("const")])):
        if keyword in node:
            others = node.keys() & {*_STRUCTURE, "enum", "const"} - {"type", keyword}
            if others or not all(_has_type(value, node.get("type")) for value in values or ()):
                return keyword
    return None


def _has_type(value: Any, names: Any) -> bool:
    kinds = [kind_of(value), "integer"] if type(value) is int else [kind_of(value)]
    return names is None or any(k in (names if isinstance(names, list) else [names]) for k in kinds)
