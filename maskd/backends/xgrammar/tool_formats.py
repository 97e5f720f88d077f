"""OpenAI's `tools` and `tool_choice` as a structural tag, in a model family's own syntax."""

import dataclasses
import json
from typing import Any

import xgrammar as xgr

from maskd.grammar.spec import Refused, Spec, read_json
from maskd.grammar.tags.lower import TOOL_NAME

# OpenAI takes a function with no `parameters` to have none.
_NO_PARAMETERS = {"type": "object", "properties": {}}


def to_structural_tag(spec: Spec) -> Spec:
    tools_text, choice_text, parallel, family = json.loads(spec.text)
    tools = read_json(tools_text, "tool list")
    if not isinstance(tools, list) or not tools:
        raise Refused("tools must be a list with at least one tool")
    functions = list(map(_function, tools))
    names = [function["name"] for function in functions]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise Refused(f"two tools are named {twice!r}")
    choice = read_json(choice_text or '"auto"', "tool choice")
    if isinstance(choice, dict) and choice.get("type") == "function" and "name" in choice:
        choice = {"type": "function", "function": {"name": choice["name"]}}
    try:
        tag = xgr.get_model_structural_tag(
            family,
            [{"type": "function", "function": function} for function in functions],
            choice,
            reasoning="disabled",
            parallel_tool_calls=parallel,
        )
    except (ValueError, TypeError) as error:
        raise Refused(f"bad tools: {error}") from None
    return dataclasses.replace(spec, kind="structural_tag", text=json.dumps(tag.model_dump()))


def _function(tool: Any) -> dict[str, Any]:
    """Takes the shapes of Chat Completions, of the Responses API and of MCP."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Refused("each tool must be a function with a name")
    name = function["name"]
    schemas = (function.get(key) for key in ("parameters", "inputSchema", "input_schema"))
    schema = next((schema for schema in schemas if schema is not None), _NO_PARAMETERS)
    if not isinstance(schema, dict):
        raise Refused(f"the parameters of the tool {name!r} must be a schema object")
    # `strict` is left out, since xgrammar would take false to mean unconstrained.
    return {"name": name, "parameters": {"type": "object", **schema, TOOL_NAME: name}}
