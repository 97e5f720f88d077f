"""Reading `tools` and `tool_choice`, in the shapes of Chat Completions, Responses and MCP."""

import json
import math
import re
from typing import Any, Literal, NamedTuple

from maskd._memo import MANY, remember
from maskd.grammar.arguments.lenient import ANY_OBJECT
from maskd.grammar.spec import Problem, Refused, Spec, read_json

Mode = Literal["none", "auto", "required", "named"]
Syntax = Literal["lark", "regex"]

# OpenAI takes a function with no `parameters` to have none.
_NO_PARAMETERS = {"type": "object", "properties": {}}
# Engines show a custom tool to the model as this function.
_ONE_INPUT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
_MARK = re.compile(r"[ \t\n\r]*([][,])[ \t\n\r]*")
_DECODER = json.JSONDecoder()
_CHOICES = '"none", "auto", "required", one named tool, or allowed_tools'


class Tool(NamedTuple):
    name: str
    # As JSON text.
    schema: str
    # For a custom tool with a grammar: its syntax and its text.
    grammar: tuple[Syntax, str] | None = None
    # With best effort, why it was not read as it is written.
    problems: tuple[Problem, ...] = ()


class Request(NamedTuple):
    # Only those that may be called.
    tools: list[Tool]
    mode: Mode
    parallel: bool
    format: str
    # The schema of an answer, as JSON text. Empty where an answer is free text.
    answer: str
    # With best effort, why some items of the list are not among the tools.
    left_out: tuple[Problem, ...] = ()


def read(spec: Spec) -> Request:
    """Raises Refused."""
    tools_text, choice_text, parallel, family, answer = json.loads(spec.text)
    if not (items := _items(tools_text)):
        # This gives the reason if the text is no JSON.
        read_json(tools_text, "tool list")
        raise Refused("tools must be a list with at least one tool")
    tools, left_out = dict[str, Tool](), list[Problem]()
    for text in items:
        try:
            if (tool := _known_tool(text, spec.best_effort)).name in tools:
                raise Refused(f"two tools are named {tool.name!r}")
            tools[tool.name] = tool
        except Refused as refusal:
            if not spec.best_effort:
                raise
            left_out.append(refusal.problem)
    if not tools:
        raise Refused(left_out[0])
    mode, names = _choice(read_json(choice_text or "null", "tool choice"), list(tools))
    for name in names:
        if name not in tools:
            raise Refused(f"tool_choice names {name!r}, which is not among the tools")
    return Request([tools[name] for name in names], mode, parallel, family, answer, tuple(left_out))


def _items(text: str) -> list[str]:
    """The text of each item of a JSON list, or none if it is no such list."""
    items, mark = list[str](), _MARK.match(text)
    while mark and mark[1] == ("," if items else "["):
        try:
            end = _DECODER.raw_decode(text, mark.end())[1]
        except ValueError:
            return []
        items.append(text[mark.end() : end])
        mark = _MARK.match(text, end)
    return items if mark and mark[1] == "]" and mark.end() == len(text) else []


@remember(MANY)
def _known_tool(text: str, best_effort: bool) -> Tool:
    """Cached: reading strictly is slow, and most of a list's tools were in the list before."""
    try:
        return _tool(read_json(text, "tool list"))
    except Refused as refusal:
        if not best_effort:
            raise
        problem = refusal.problem
    # A number that JSON cannot hold becomes null, which a tool's keywords take as unset.
    item = json.loads(text, parse_constant=_finite, parse_float=_finite)
    name = _inside(item)["name"]
    try:
        tool = _tool(item)
    except Refused:
        tool = Tool(name, json.dumps(_ONE_INPUT if item.get("type") == "custom" else ANY_OBJECT))
    return tool._replace(problems=(problem._replace(tool=name),))


def _finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


def _inside(item: Any) -> dict[str, Any]:
    """Chat Completions nests what the others keep flat."""
    if isinstance(item, dict):
        inner = item.get("custom" if item.get("type") == "custom" else "function") or item
        if isinstance(inner, dict) and isinstance(inner.get("name"), str):
            return inner
    raise Refused("each tool must be a function or a custom tool, with a name")


def _tool(item: Any) -> Tool:
    inner = _inside(item)
    name = inner["name"]
    if item.get("type") == "custom":
        return Tool(name, json.dumps(_ONE_INPUT), _grammar(inner.get("format"), name))
    schemas = (inner.get(key) for key in ("parameters", "inputSchema", "input_schema"))
    schema = next((schema for schema in schemas if schema is not None), _NO_PARAMETERS)
    if not isinstance(schema, dict):
        raise Refused(Problem("its parameters must be a schema object", tool=name))
    # `strict` is not read: arguments are enforced whatever it says.
    return Tool(name, json.dumps({"type": "object", **schema}))


def _grammar(given: Any, name: str) -> tuple[Syntax, str] | None:
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "grammar", "grammar": dict(inner)}:
            given = {"type": "grammar", **inner}
    match given:
        case {"type": "grammar", "syntax": "lark" | "regex" as syntax, "definition": str(text)}:
            return syntax, text
    reason = 'its format must be text, or a grammar with a definition and syntax "lark" or "regex"'
    raise Refused(Problem(reason, tool=name))


def _choice(choice: Any, names: list[str]) -> tuple[Mode, list[str]]:
    match choice:
        case None | "auto":
            return "auto", names
        case "required":
            return "required", names
        case "none":
            return "none", []
        case {"type": "allowed_tools"}:
            return _allowed(choice.get("allowed_tools") or choice)
        case dict() if choice.get("type", "function") in ("function", "custom"):
            return "named", [_inside(choice)["name"]]
    raise Refused(f"tool_choice must be {_CHOICES}, not {json.dumps(choice):.100}")


def _allowed(choice: Any) -> tuple[Mode, list[str]]:
    match choice:
        case {"mode": "auto", "tools": []}:
            return "none", []
        case {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools}:
            return mode, list(dict.fromkeys(_inside(tool)["name"] for tool in tools))
    raise Refused('allowed_tools needs the mode "auto" or "required", and a list of tools')
