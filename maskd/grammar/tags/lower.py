"""Lowering the schemas and regexes inside a structural tag, as if they stood alone."""

import dataclasses
import json
import re
from typing import Any

from maskd.grammar import parts
from maskd.grammar.arguments import styles
from maskd.grammar.arguments.layout import How
from maskd.grammar.parts import Part
from maskd.grammar.schema.builder import MAX_WHITESPACE
from maskd.grammar.schema.lower import is_coarse
from maskd.grammar.spec import Refused, Spec
from maskd.grammar.tags import engines

# The format that stands where a part was taken out.
PART = "maskd_part"

_NAME_IN_TAG = re.compile(
    r"""(?:name|tool)"?\s*[:=]\s*("(?:[^"\\]|\\.)+")   # in JSON, or an attribute
    | =?functions\.([^\s<:]+)
    | (?:function=|call:|sep\uff5c>|call\u2581begin\uff5c>(?!function<)|<tool_call>)([^\s<>{]+)
    | [=:]([\w.\-]+)""",
    re.VERBOSE,
)


def lower_tag(tag: Any, spec: Spec) -> tuple[Any, list[Part]]:
    found: list[Part] = []

    def take(part: Part) -> dict[str, Any]:
        found.append(part)
        return {"type": PART, "name": part.name}

    def walk(node: Any, tool: str) -> Any:
        if isinstance(node, list):
            return [walk(item, tool) for item in node]
        if not isinstance(node, dict):
            return node
        kind, name = node.get("type"), f"part{len(found)}"
        if kind == "regex" and isinstance(node.get("pattern"), str):
            return take(parts.from_regex(node["pattern"], is_coarse(spec), name))
        if kind == "grammar" and "%json" in str(node.get("grammar")):
            raise Refused("inside a structural tag, give a schema as json_schema and not as %json")
        if "json_schema" in node and kind in (None, "json_schema", "qwen_xml_parameter"):
            return take(_schema_part(node, spec, name, tool))
        node = engines.mend(node)
        return {key: walk(value, tool_of(node) or tool) for key, value in node.items()}

    return walk(_from_legacy(tag), ""), found


def tool_of(node: dict[str, Any]) -> str:
    """The tool's name, for refusals. Cohere's comes after an id, inside the tag."""
    if not isinstance(begin := node.get("begin"), str):
        return ""
    match node.get("content"):
        case {"elements": [{"type": "regex"}, {"value": str(text)}, *_]} if 'name="' in text:
            begin = text
    if not (named := _NAME_IN_TAG.search(begin)):
        return begin.strip()
    return named[1][1:-1] if named[1] else named[2] or named[3] or named[4]


def _from_legacy(tag: Any) -> Any:
    """vLLM and SGLang still take, and make, the older form with `structures` and `triggers`."""
    if not isinstance(tag, dict) or "structures" not in tag:
        return tag
    try:
        tags = [
            {
                "type": "tag",
                "begin": item["begin"],
                "content": {"type": "json_schema", "json_schema": item.get("schema")},
                "end": item["end"],
            }
            for item in tag["structures"]
        ]
        options = {"triggers": tag["triggers"], "at_least_one": tag.get("at_least_one", False)}
    except (TypeError, KeyError):
        raise Refused(
            "a structural tag needs triggers, and structures with begin and end"
        ) from None
    return {"type": "structural_tag", "format": {"type": "triggered_tags", "tags": tags, **options}}


def _schema_part(node: dict[str, Any], spec: Spec, name: str, tool: str) -> Part:
    given, excludes = engines.style_of(node), node.get("excludes") or []
    if not isinstance(given, str) or given not in styles.STYLES:
        raise Refused(f"bad structural tag: the style {given!r} is none of {list(styles.STYLES)}")
    if not isinstance(excludes, list) or not all(x and isinstance(x, str) for x in excludes):
        raise Refused("bad structural tag: excludes must be a list of strings, none of them empty")
    if (limit := node.get("max_whitespace_cnt")) is not None:
        if not isinstance(limit, int) or limit < 1:
            raise Refused("max_whitespace_cnt must be a positive whole number")
        spec = dataclasses.replace(spec, whitespace="flexible")
    if node.get("any_order"):
        spec = dataclasses.replace(spec, key_order="any")
    style = styles.STYLES[given].avoiding(excludes)
    # A tag does not say which template its model has, so the whitespace between members is free.
    how = How(style, limit or MAX_WHITESPACE, is_loose=True, is_tool=bool(tool))
    # SGLang writes null for a tool with no schema.
    schema = {} if node["json_schema"] is None else node["json_schema"]
    return parts.from_arguments(json.dumps(schema), spec, how, name, tool)


def matched_text(node: Any) -> str:
    """The strings of a tag, but for what it excludes."""
    if isinstance(node, dict):
        node = [v for key, v in node.items() if "exclude" not in key]
    return "\n".join(map(matched_text, node)) if isinstance(node, list) else str(node)
