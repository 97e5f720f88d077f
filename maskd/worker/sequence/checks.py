"""Validating a finished output against the schemas that its grammar enforces only in part."""

import json
from collections.abc import Generator, Sequence

import jsonschema

from maskd.backends.base import Check, LoadedGrammar
from maskd.grammar.arguments import reading
from maskd.grammar.schema.dialects import standard
from maskd.grammar.schema.validator import validator_for
from maskd.tokens.vocab import Vocab
from maskd.worker.messages import Failed, Fault

_MAX_MESSAGE = 300

# Each with the name of its capture. The whole output has the name "".
Documents = list[tuple[str, bytes]]


class Checker:
    def __init__(self, checks: Sequence[Check], grammar: LoadedGrammar, vocab: Vocab) -> None:
        schemas = [standard(json.loads(check.schema)) for check in checks]
        self._validators = {
            check.capture: (validator_for(schema), schema, check.tool, check.style)
            for check, schema in zip(checks, schemas, strict=True)
        }
        self._grammar, self._vocab = grammar, vocab

    def find(self, tokens: list[int], found: Documents) -> Generator[None, None, None]:
        """Adds the output's documents to `found`. It yields at each token that it parses."""
        if "" in self._validators:
            found.append(("", b"".join([self._vocab.tokens[token] for token in tokens])))
            return
        # Use a new matcher, since drafts and rollbacks leave stale captures in the old one.
        matcher = self._grammar.matcher()
        for token in tokens:
            if not matcher.accept(token):
                raise Failed(Fault.VALIDATION, "the output could not be parsed for validation")
            yield
        found += [capture for capture in matcher.captures() if capture[0] in self._validators]

    def violation(self, documents: Documents) -> str | None:
        """It may take exponential time, and may be interrupted."""
        for capture, document in documents:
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
