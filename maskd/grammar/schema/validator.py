"""An independent validator that reads a schema as the masks do, in time linear in the document."""

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import jsonschema
import regex
from jsonschema import _legacy_keywords, _utils
from jsonschema_specifications import REGISTRY

from maskd.grammar.regular.numbers import exact
from maskd.grammar.regular.spellings import to_python
from maskd.grammar.schema.dialects import rewritten, standard

Errors = Iterator[Exception]

_BEYOND_ASCII = re.compile("[\xa0-\U0010ffff]")
_FORMATS = jsonschema.FormatChecker(())
_FORMATS.checkers = jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers.copy()


def _is_iri(as_uri: str, value: object) -> bool:
    """An IRI is a URI once it is percent-encoded. The library's own check takes seconds to load."""
    return not isinstance(value, str) or _FORMATS.conforms(_BEYOND_ASCII.sub("%80", value), as_uri)


_FORMATS.checks("iri")(partial(_is_iri, "uri"))
_FORMATS.checks("iri-reference")(partial(_is_iri, "uri-reference"))


def validator_for(schema: Any) -> Any:
    """One that asserts formats and divides in decimal, as the masks do, and fetches nothing."""
    schema = rewritten(standard(schema), _with_pythons_patterns)
    latest = jsonschema.Draft202012Validator
    # A schema that names no draft may well use the forms of an older one.
    candidates = (latest, jsonschema.Draft7Validator, jsonschema.Draft4Validator)
    fitting = (kind for kind in candidates if kind(kind.META_SCHEMA).is_valid(schema))
    named = jsonschema.validators.validator_for(schema, default=None)  # type: ignore[arg-type]
    base = named or next(fitting, latest)
    # jsonschema's own checks compare each item or key with every other.
    keywords = {"multipleOf": _multiple_of, "uniqueItems": _unique, "enum": partial(_enum, {})}
    if "unevaluatedItems" in base.VALIDATORS:
        module = _utils if base is latest else _legacy_keywords
        keywords["unevaluatedItems"] = partial(
            _unevaluated, "array", module.find_evaluated_item_indexes_by_schema
        )
        keywords["unevaluatedProperties"] = partial(
            _unevaluated, "object", module.find_evaluated_property_keys_by_schema
        )
    kind = jsonschema.validators.extend(base, keywords)  # type: ignore[no-untyped-call]
    # Wherever a reference leads to a `$schema`, the library goes back to its own keywords.
    root = {k: v for k, v in schema.items() if k != "$schema"} if named else schema
    return kind(root, registry=REGISTRY, format_checker=_FORMATS)


def _with_pythons_patterns(schema: dict[str, Any]) -> dict[str, Any]:
    # A pattern that cannot be read stays, and fails the documents that reach it.
    with suppress(ValueError, regex.error):
        if isinstance(pattern := schema.get("pattern"), str):
            schema["pattern"] = to_python(pattern)
        if isinstance(rules := schema.get("patternProperties"), dict):
            schema["patternProperties"] = {to_python(key): rule for key, rule in rules.items()}
    return schema


def _multiple_of(validator: Any, step: float, value: Any, _: Any) -> Errors:
    # In floating point, 0.07 is no multiple of 0.01.
    if validator.is_type(value, "number") and exact(value) % exact(step):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def _unique(validator: Any, is_wanted: bool, value: Any, _: Any) -> Errors:
    if is_wanted and validator.is_type(value, "array"):
        first: dict[Hashable, int] = {}
        for index, item in enumerate(value):
            if (earlier := first.setdefault(_key(item), index)) != index:
                yield jsonschema.ValidationError(f"item {index} repeats item {earlier}: {item!r}")
                return


def _enum(known: dict[int, set[Hashable]], _: Any, listed: Any, value: Any, __: Any) -> Errors:
    if id(listed) not in known:
        known[id(listed)] = set(map(_key, listed))
    if _key(value) not in known[id(listed)]:
        yield jsonschema.ValidationError(f"{value!r} is not one of the listed values")


def _unevaluated(
    kind: str, find: Callable[..., list[Any]], validator: Any, rest: Any, value: Any, schema: Any
) -> Errors:
    if validator.is_type(value, kind):
        evaluated = set(find(validator, value, schema))
        for place in value if kind == "object" else range(len(value)):
            if place not in evaluated and next(validator.descend(value[place], rest), None):
                yield jsonschema.ValidationError(f"the member {place!r} is not allowed")
                return


def _key(value: Any) -> Hashable:
    """Equal for equal JSON values: 1 is 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((name, _key(item)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(map(_key, value))
    if isinstance(value, str):
        return value
    # As bytes, whose hashes are salted: integers can be chosen so that theirs collide.
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value).encode()
