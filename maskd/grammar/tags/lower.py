"""Lowering the schemas and regexes inside a structural tag, as if they stood alone."""

import dataclasses
import re
from typing import Any

from maskd.grammar import parts
from maskd.grammar.parts import Part
from maskd.grammar.schema.builder import MAX_WHITESPACE
from maskd.grammar.schema.plain import as_plain
from maskd.grammar.spec import Refused, Spec

# A keyword that carries a tool's name along with its schema.
TOOL_NAME = "x-maskd-tool"
# The format that stands where a part was taken out.
PART = "maskd_part"

_NAME_IN_TAG = re.compile(r'name"?\s*[:=]\s*"([^"]+)"|[=:]([\w.\-]+)')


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
            return take(parts.from_regex(node["pattern"], name))
        if kind == "grammar" and "%json" in str(node.get("grammar")):
            raise Refused("inside a structural tag, give a schema as json_schema and not as %json")
        if "json_schema" in node:
            # SGLang writes null for a tool with no schema.
            schema = {} if node["json_schema"] is None else node["json_schema"]
            node = node | {"json_schema": schema}
            if isinstance(schema, dict):
                tool = str(schema.get(TOOL_NAME, tool))
            if (
                kind == "json_schema"
                and node.get("style", "json") == "json"
                and not node.get("excludes")
            ):
                return take(_json_part(node, spec, name, tool))
            limit = node.get("max_whitespace_cnt") or MAX_WHITESPACE
            plain = {"json_schema": as_plain(schema, tool), "any_order": False}
            return node | plain | {"max_whitespace_cnt": limit}
        if isinstance(node.get("begin"), str):
            named = _NAME_IN_TAG.search(node["begin"])
            tool = (named[1] or named[2]) if named else node["begin"].strip()
        return {key: walk(value, tool) for key, value in node.items()}

    return walk(_from_legacy(tag), ""), found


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


def _json_part(node: dict[str, Any], spec: Spec, name: str, tool: str) -> Part:
    limit = node.get("max_whitespace_cnt")
    if limit is None:
        return parts.from_schema(node["json_schema"], spec, name, tool)
    if not isinstance(limit, int) or limit < 1:
        raise Refused("max_whitespace_cnt must be a positive whole number")
    flexible = dataclasses.replace(spec, whitespace="flexible")
    return parts.from_schema(node["json_schema"], flexible, name, tool, limit)


def matched_text(node: Any) -> str:
    """The strings of a tag, but for its schemas and what it excludes."""
    if isinstance(node, dict):
        node = [v for key, v in node.items() if key != "json_schema" and "exclude" not in key]
    return "\n".join(map(matched_text, node)) if isinstance(node, list) else str(node)
