"""What the tests share with those in the engines' environments, where maskd is not installed."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]
_EXTRACTION = runpy.run_path(str(ROOT / "maskd/bench/extraction.py"))
MODEL, PROMPTS = _EXTRACTION["MODEL"], _EXTRACTION["PROMPTS"]
README_PRINTS = "{'name': 'Aiko Tanaka', 'age': 28}\n"


def examples(page, language="python"):
    text = (ROOT / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


TEXT = {"type": "string", "maxLength": 24}
PERSON = closed(
    full_name=TEXT,
    age_in_years={"type": "integer", "minimum": 0, "maximum": 150},
    home_city=TEXT,
    job_title=TEXT,
    is_married={"type": "boolean"},
)
# vLLM's own check refuses each of these.
BEYOND_STOCK = [
    {
        "allOf": [
            {"properties": {"a": {"type": "boolean"}}, "required": ["a"]},
            {
                "type": "object",
                "properties": {"größe": {"enum": ["S", "XL"]}},
                "required": ["größe"],
            },
        ]
    },
    closed(price={"type": "number", "multipleOf": 0.25, "minimum": 1, "maximum": 20}),
    closed(code={"type": "string", "pattern": "^[A-Z]+-[0-9]+$", "minLength": 5, "maxLength": 7}),
]
# Masks cannot enforce it, so it is refused unless it may be validated at its end.
PAIR = {"type": "array", "minItems": 2, "maxItems": 2}
REFUSED = closed(tags=PAIR | {"items": closed(a={"type": "string"}), "uniqueItems": True})
EXACTLY = {"maskd_best_effort": False}


def agent_tools(count):
    """Like those of MCP servers: not strict, with bounds, formats and optional arguments."""
    kinds = [
        {"type": "string", "minLength": 1},
        {"type": "integer", "minimum": 1, "maximum": 100},
        {"type": "string", "format": "uri"},
        {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
        {"enum": ["open", "closed", None], "nullable": True},
        {"type": "number", "exclusiveMinimum": 0},
        {"type": "object", "properties": {"since": {"type": "string", "format": "date"}}},
    ]
    tools = []
    for n in range(count):
        properties = {f"arg_{n}_{k}": kinds[(n + k) % len(kinds)] for k in range(n % 6)}
        schema = {"type": "object", "properties": properties, "required": list(properties)[::2]}
        tools.append({"type": "function", "function": {"name": f"tool-{n}", "parameters": schema}})
    return tools
