"""The verdict of `jsonschema` as shipped, with formats asserted, and not of our validator."""

import re
from typing import Any

import jsonschema
import referencing
import referencing.exceptions

_LATEST = jsonschema.Draft202012Validator


class CannotJudge(Exception):
    """The library cannot read the schema, as with a pattern that Python's `re` lacks."""


def violation(schema: Any, document: Any) -> str | None:
    """Raises CannotJudge."""
    # A schema that names no draft may well use the forms of an older one.
    drafts = (_LATEST, jsonschema.Draft7Validator, jsonschema.Draft4Validator)
    fitting = (kind for kind in drafts if kind(kind.META_SCHEMA).is_valid(schema))
    named = jsonschema.validators.validator_for(schema, default=None)  # type: ignore[arg-type]
    kind = named or next(fitting, _LATEST)
    # With a registry of its own, it fetches nothing.
    validator = kind(schema, registry=referencing.Registry(), format_checker=_LATEST.FORMAT_CHECKER)
    try:
        error = next(validator.iter_errors(document), None)
    except (re.error, referencing.exceptions.Unresolvable, TypeError, AttributeError) as fault:
        raise CannotJudge(repr(fault)[:200]) from None
    return None if error is None else error.message[:200]
