"""out.jsonl and out.csv are as commit f7a585d wrote them, with SmolLM2-135M-Instruct:

maskd generate --schema payments.py:Payment --input in.csv --output out.jsonl "As JSON: {text}"
"""

import pydantic


class Payment(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    card: str = pydantic.Field(pattern="^[0-9]{4}$|^[0-9]{16}$")
    currency: str = "EUR"

    @pydantic.field_validator("card")
    @classmethod
    def hide(cls, card):
        return card[-4:]
