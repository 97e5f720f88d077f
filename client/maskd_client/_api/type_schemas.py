"""Schemas that allow what pydantic takes for a type, where its own schema says more or less."""

import datetime
import json
import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

# It stands beside `format`, and names the texts that the daemon allows in its place.
FORMAT = "x-maskd-format"
# On a number whose digits must not pass through a float.
DECIMAL = "python-decimal"

_Schema = dict[str, Any]

_SCALARS = ["string", "number", "integer", "boolean", "null"]
_FLAGS = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x", re.ASCII: "a"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_WHOLE, _EXPONENT = "(0|[1-9][0-9]{0,63})", "([eE][-+]?[0-9]{1,2})?"
_REAL = rf"{_WHOLE}(\.[0-9]{{1,64}})?{_EXPONENT}"
_MAX_LISTED_KEYS = 1024


class Generator(GenerateJsonSchema):
    # No mask depends on a default.
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def generate_inner(self, schema: Any) -> Any:
        result = super().generate_inner(schema)
        # Here, since `EmailStr` writes its own schema.
        if result.get("format") == "email":
            result.setdefault(FORMAT, "python-email")
        return result

    def datetime_schema(self, schema: Any) -> Any:
        return _zoned(super().datetime_schema(schema), schema)

    def time_schema(self, schema: Any) -> Any:
        return _zoned(super().time_schema(schema), schema)

    def timedelta_schema(self, schema: Any) -> Any:
        return {"type": "string", "format": "duration", FORMAT: "python-duration"}

    def date_schema(self, schema: Any) -> Any:
        days = {"ge": 0, "gt": 1, "le": 0, "lt": -1}
        limits = [
            {"pattern": _dates_from(schema[key] + datetime.timedelta(shift), key[0] == "g")}
            for key, shift in days.items()
            if isinstance(schema.get(key), datetime.date)
        ]
        return super().date_schema(schema) | ({"allOf": limits} if limits else {})

    def uuid_schema(self, schema: Any) -> Any:
        return super().uuid_schema(schema) | {FORMAT: "python-uuid"}

    def url_schema(self, schema: Any) -> Any:
        result, schemes = super().url_schema(schema), schema.get("allowed_schemes")
        if schemes == ["http", "https"]:
            return result | {FORMAT: "python-http-uri"}
        return result | {FORMAT: "python-uri"} | _with_scheme(schemes)

    def multi_host_url_schema(self, schema: Any) -> Any:
        return super().multi_host_url_schema(schema) | _with_scheme(schema.get("allowed_schemes"))

    def complex_schema(self, schema: Any) -> Any:
        text = {"type": "string", "pattern": f"^-?{_REAL}(j|[-+]{_REAL}j)?$"}
        return {"anyOf": [{"type": "number"}, text]}

    def str_schema(self, schema: Any) -> Any:
        result, pattern = super().str_schema(schema), schema.get("pattern")
        if pattern is not None:
            given = getattr(pattern, "flags", 0)
            flags = "".join(letter for flag, letter in _FLAGS.items() if given & flag)
            # In pydantic, `\w` takes the letters of every script.
            if re.search(r"\\[wW]", result["pattern"]) and "a" not in flags:
                flags += "u"
            result["pattern"] = f"(?{flags})" * bool(flags) + result["pattern"]
        strips = schema.get("strip_whitespace", self._config.str_strip_whitespace)
        # The length is that of the stripped text.
        if strips and pattern is None and (least := result.get("minLength", 0)) > 0:
            result["pattern"] = r"\S" + rf"[\s\S]{{{least - 2},}}\S" * (least > 1)
        return result

    def decimal_schema(self, schema: Any) -> Any:
        number = super().decimal_schema(schema)["anyOf"][0] | {FORMAT: DECIMAL}
        shapes = _decimal_shapes(schema.get("max_digits"), schema.get("decimal_places"))
        # No pattern keeps a string within bounds.
        is_bounded = bool(_BOUNDS & number.keys())
        if shapes:
            number["anyOf"] = [limits for limits, _ in shapes]
        text = "|".join(pattern for _, pattern in shapes) or _REAL
        if is_bounded:
            return number
        return {"anyOf": [number, {"type": "string", "pattern": f"^-?({text})$"}]}

    def set_schema(self, schema: Any) -> Any:
        result = super().set_schema(schema)
        # What goes into a set must be hashable.
        result["items"] = result["items"] or {"type": _SCALARS[:2] + _SCALARS[3:]}
        # A mask cannot keep arrays or objects apart, and pydantic drops repeats itself.
        if not all(map(_is_scalar, self._branches(result["items"]))):
            del result["uniqueItems"]
        return result

    frozenset_schema = set_schema

    def dict_schema(self, schema: Any) -> Any:
        result = super().dict_schema(schema)
        if "patternProperties" in result:
            result["additionalProperties"] = False
        elif "keys_schema" in schema:
            branches = self._branches(self.generate_inner(schema["keys_schema"]))
            if any(each.get("type", "string") != "string" for each in branches):
                result["propertyNames"] = {"anyOf": list(map(_as_key, branches))}
        return result

    def _branches(self, schema: _Schema) -> list[_Schema]:
        if "$ref" in schema:
            # Only an object can hold itself, and so be undefined as yet.
            name = self.json_to_defs_refs.get(schema["$ref"])
            return self._branches(self.definitions.get(name, {"type": "object"}))  # type: ignore[arg-type]
        if "type" in schema or "anyOf" not in schema:
            return [schema]
        return [each for branch in schema["anyOf"] for each in self._branches(branch)]


def _zoned(result: _Schema, core: Any) -> _Schema:
    zone = core.get("tz_constraint")
    prefix = "" if zone is None else "naive-" if zone == "naive" else "aware-"
    return result | {FORMAT: f"python-{prefix}{result['format']}"}


def _with_scheme(schemes: list[str] | None) -> _Schema:
    return {"pattern": f"^({'|'.join(map(re.escape, schemes))})://"} if schemes else {}


def _dates_from(day: datetime.date, is_least: bool) -> str:
    """A pattern for this date and the later ones, or the earlier ones."""
    text = day.isoformat()[:10]
    options = [text]
    for place, digit in enumerate(text):
        if digit not in ("-", "9" if is_least else "0"):
            others = f"{int(digit) + 1}-9" if is_least else f"0-{int(digit) - 1}"
            options.append(f"{text[:place]}[{others}]")
    return f"^({'|'.join(options)})"


def _decimal_shapes(digits: int | None, places: int | None) -> list[tuple[_Schema, str]]:
    """Each way to share the digits around the point, as a number's limits and as a pattern."""
    if places is None and digits is None:
        return []
    shapes = []
    for after in range((digits or 0) + 1) if places is None else [places]:
        limits: _Schema = {"multipleOf": float(f"1e-{after}")}
        whole = _WHOLE
        if digits is not None:
            before = digits - after
            limits |= {"exclusiveMinimum": -(10**before), "exclusiveMaximum": 10**before}
            whole = f"(0|[1-9][0-9]{{0,{before - 1}}})" if before > 0 else "0"
        # Zeros at the end do not count.
        fraction = rf"[0-9]{{1,{after}}}0{{0,8}}" if after else "0{1,8}"
        shapes.append((limits, rf"{whole}(\.{fraction})?"))
    return shapes


def _is_scalar(schema: _Schema) -> bool:
    if "enum" in schema:
        return not any(isinstance(value, list | dict) for value in schema["enum"])
    kinds = schema.get("type")
    return all(kind in _SCALARS for kind in (kinds if isinstance(kinds, list) else [kinds]))


def _as_key(schema: _Schema) -> _Schema | bool:
    """JSON has only strings for keys, which pydantic converts."""
    kind, listed = schema.get("type", "string"), schema.get("enum")
    if kind == "string":
        return schema
    low = max(schema.get("minimum", -1e99), schema.get("exclusiveMinimum", -1e99) + 1)
    high = min(schema.get("maximum", 1e99), schema.get("exclusiveMaximum", 1e99) - 1)
    if kind == "boolean":
        listed = [True, False]
    elif kind == "integer" and listed is None and high - low < _MAX_LISTED_KEYS:
        listed = range(int(low), int(high) + 1)
    if listed is not None:
        return {"enum": list(map(json.dumps, listed))}
    if kind == "integer":
        return {"pattern": f"^({'0|' * (low <= 0)}{'-?' * (low < 0)}[1-9][0-9]{{0,63}})$"}
    return kind == "number" and {"pattern": f"^-?{_REAL}$"}
