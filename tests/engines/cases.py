MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
PROMPTS = [
    f"Extract the person as JSON. {text}"
    for text in (
        "Maria Silva, 34, is a nurse who lives in Lisbon with her husband.",
        "Tom Becker is a single, 51-year-old architect from Hamburg.",
        "Aiko Tanaka, a married teacher aged 28, has her home in Osaka.",
    )
]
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
REFUSED = closed(tags={"type": "array", "items": {"type": "string"}, "uniqueItems": True})
