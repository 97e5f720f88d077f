"""Schemas that allow what pydantic takes for a type, where its own schema says more or less."""

import functools
import importlib
import inspect
import re
from collections.abc import Callable
from typing import Any

# It stands beside `format`, and names the texts that the daemon allows in its place.
FORMAT = "x-maskd-format"

_WORD = re.compile(r"\\[wW]")
_BY_TYPE = {"time": "python-time", "timedelta": "python-duration"}
_BY_ZONE = {None: "python-date-time", "naive": "python-naive-date-time"}


def schema_from(method: Callable[..., Any], **options: Any) -> Any:
    """Calls a `model_json_schema` or a `json_schema`. Only pydantic's own get our generator."""
    parameter = inspect.signature(method).parameters.get("schema_generator")
    if parameter and getattr(parameter.default, "__module__", "") == "pydantic.json_schema":
        options["schema_generator"] = _generator()
    return method(**options)


def mark(core: Any, schema: dict[str, Any]) -> dict[str, Any]:
    """Adds to the schema that pydantic wrote for a core schema."""
    kind, name = core.get("type"), None
    if kind == "datetime":
        name = _BY_ZONE.get(core.get("tz_constraint"))
    elif kind in _BY_TYPE and core.get("tz_constraint") is None:
        name = _BY_TYPE[kind]
    elif schema.get("format") == "email":
        name = "python-email"
    elif schema.get("format") == "uri":
        schemes = core.get("schema", core).get("allowed_schemes")
        name = "python-http-uri" if schemes == ["http", "https"] else "python-uri"
    pattern = core.get("pattern")
    if isinstance(pattern, str) and schema.get("pattern") == pattern and _WORD.search(pattern):
        schema["pattern"] = f"(?u){pattern}"
    if name:
        schema.setdefault(FORMAT, name)
    return schema


@functools.cache
def _generator() -> type:
    base: Any = importlib.import_module("pydantic.json_schema").GenerateJsonSchema

    class Generator(base):  # type: ignore[misc]
        def generate_inner(self, schema: Any) -> Any:
            return mark(schema, super().generate_inner(schema))

    return Generator
