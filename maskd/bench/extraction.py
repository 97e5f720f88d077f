"""The five-field extraction that the demo shows and the benchmark times."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

SCHEMA = {
    "type": "object",
    "properties": {
        "full_name": {"type": "string"},
        "age_in_years": {"type": "integer"},
        "home_city": {"type": "string"},
        "job_title": {"type": "string"},
        "is_married": {"type": "boolean"},
    },
    "required": ["full_name", "age_in_years", "home_city", "job_title", "is_married"],
}

PROMPTS = [
    f"Extract the person as JSON. {text}"
    for text in (
        "Maria Silva, 34, is a nurse who lives in Lisbon with her husband.",
        "Tom Becker is a single, 51-year-old architect from Hamburg.",
        "Aiko Tanaka, a married teacher aged 28, has her home in Osaka.",
    )
]
