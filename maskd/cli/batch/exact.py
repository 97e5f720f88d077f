"""JSON whose numbers keep every digit, since none passes through a float."""

import json
from collections.abc import Callable
from typing import Any


class Number(str):
    """A number as it was written."""

    __slots__ = ()


def loads(text: str | bytes, as_object: Callable[[list[tuple[str, Any]]], Any] = dict) -> Any:
    """`NaN` is how Python programs write a missing value. Raises ValueError or RecursionError."""
    return json.loads(
        text,
        parse_int=Number,
        parse_float=Number,
        parse_constant=lambda name: None if name == "NaN" else name,
        object_pairs_hook=as_object,
    )


def dumps(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{dumps(key)}: {dumps(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(dumps, value))}]"
    return str(value) if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)


def as_text(value: Any) -> str:
    """For a cell or a prompt: a string as it is, null as nothing, and the rest as JSON."""
    return "" if value is None else str(value) if isinstance(value, str) else dumps(value)
