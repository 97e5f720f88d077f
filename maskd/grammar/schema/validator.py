"""An independent validator that reads a schema as the masks do."""

from collections.abc import Iterator
from typing import Any

import jsonschema
from jsonschema_specifications import REGISTRY

from maskd.grammar.regular.numbers import exact
from maskd.grammar.schema.dialects import standard


def validator_for(schema: Any) -> Any:
    """One that asserts formats and divides in decimal, as the masks do, and fetches nothing."""
    schema = standard(schema)
    latest = jsonschema.Draft202012Validator
    # A schema that names no draft may well use the forms of an older one.
    candidates = (latest, jsonschema.Draft7Validator, jsonschema.Draft4Validator)
    fitting = (kind for kind in candidates if kind(kind.META_SCHEMA).is_valid(schema))
    named = jsonschema.validators.validator_for(schema, default=None)  # type: ignore[arg-type]
    kind = jsonschema.validators.extend(
        named or next(fitting, latest), {"multipleOf": _multiple_of}
    )  # type: ignore[no-untyped-call]
    return kind(schema, registry=REGISTRY, format_checker=latest.FORMAT_CHECKER)


def _multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[Exception]:
    # In floating point, 0.07 is no multiple of 0.01.
    if validator.is_type(value, "number") and exact(value) % exact(step):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")
