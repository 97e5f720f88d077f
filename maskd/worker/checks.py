"""Validating a finished output against the schemas that its grammar enforces only in part."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import jsonschema
from jsonschema_specifications import REGISTRY

from maskd.backends.base import Check, LoadedGrammar, Vocab
from maskd.grammar.regular.numbers import exact

_MAX_MESSAGE = 300


class Checker:
    def __init__(self, checks: Sequence[Check], grammar: LoadedGrammar, vocab: Vocab) -> None:
        self._validators = {
            c.capture: (validator_for(json.loads(c.schema)), c.tool) for c in checks
        }
        self._grammar, self._vocab = grammar, vocab

    def violation(self, tokens: list[int]) -> str | None:
        text = b"".join([self._vocab.tokens[token] for token in tokens])
        captures: Sequence[tuple[str, bytes]] = ()
        if "" not in self._validators:
            # A new matcher, whose captures no draft or rollback has touched.
            matcher = self._grammar.matcher()
            if not all(map(matcher.accept, tokens)):
                return "the output could not be read again"
            captures = matcher.captures()
        for capture, document in [("", text), *captures]:
            if capture not in self._validators:
                continue
            validator, tool = self._validators[capture]
            where = f"the call of {tool!r}" if tool else "the output"
            try:
                error = jsonschema.exceptions.best_match(
                    validator.iter_errors(json.loads(document))
                )
            # What cannot be checked does not pass.
            except Exception as failure:
                return f"{where} could not be validated: {failure!r}"[:_MAX_MESSAGE]
            if error is not None:
                message = (
                    f"{where} violates {error.validator} at {error.json_path}: {error.message}"
                )
                return message[:_MAX_MESSAGE]
        return None


def validator_for(schema: Any) -> Any:
    """One that asserts formats and divides in decimal, as the masks do, and fetches nothing."""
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
