"""What the tests share with those in the engines' environments, where maskd is not installed."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]
_EXTRACTION = runpy.run_path(str(ROOT / "maskd/bench/extraction.py"))
MODEL, PROMPTS = _EXTRACTION["MODEL"], _EXTRACTION["PROMPTS"]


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
REFUSED = closed(
    tags={"type": "array", "items": {"type": ["string", "array"]}, "uniqueItems": True}
)
