"""Validating a finished output against the schemas that its grammar enforces only in part."""

import json
from collections.abc import Sequence

import jsonschema

from maskd.backends.base import Check, LoadedGrammar
from maskd.grammar.arguments import reading
from maskd.grammar.schema.dialects import standard
from maskd.grammar.schema.validator import validator_for
from maskd.tokens.vocab import Vocab

_MAX_MESSAGE = 300


class Checker:
    def __init__(self, checks: Sequence[Check], grammar: LoadedGrammar, vocab: Vocab) -> None:
        schemas = [standard(json.loads(check.schema)) for check in checks]
        self._validators = {
            check.capture: (validator_for(schema), schema, check.tool, check.style)
            for check, schema in zip(checks, schemas, strict=True)
        }
        self._grammar, self._vocab = grammar, vocab

    def violation(self, tokens: list[int]) -> str | None:
        text = b"".join([self._vocab.tokens[token] for token in tokens])
        captures: Sequence[tuple[str, bytes]] = ()
        if "" not in self._validators:
            # Use a new matcher, since drafts and rollbacks leave stale captures in the old one.
            matcher = self._grammar.matcher()
            if not all(map(matcher.accept, tokens)):
                return "the output could not be parsed again for validation"
            captures = matcher.captures()
        for capture, document in [("", text), *captures]:
            if capture not in self._validators:
                continue
            validator, schema, tool, style = self._validators[capture]
            where = f"the call of {tool!r}" if tool else "the output"
            try:
                value = reading.read(style, document.decode(), schema)
                error = jsonschema.exceptions.best_match(validator.iter_errors(value))
            # Fail closed: an output that cannot be validated counts as invalid.
            except Exception as failure:
                return f"{where} could not be validated: {failure!r}"[:_MAX_MESSAGE]
            if error is not None:
                message = (
                    f"{where} violates {error.validator} at {error.json_path}: {error.message}"
                )
                return message[:_MAX_MESSAGE]
        return None
