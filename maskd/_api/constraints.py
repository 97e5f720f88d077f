"""Asking a server for an output, and checking what it sends. It may not enforce the request."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import jsonschema
import referencing.exceptions

import maskd_client as mc
from maskd._api.models import patience
from maskd._api.outputs import SCHEMA_OPTIONS, Output
from maskd._api.settings import Settings
from maskd._bytewise import bytewise_vocabulary
from maskd.grammar.schema.validator import validator_for
from maskd.grammar.spec import Refused, read_json


def request_fields(output: Output, engine: str, settings: Settings) -> dict[str, Any]:
    """Raises UsageError for what the server has no field for."""
    spec = output.spec
    # Only what the caller has set, since an operator may forbid each of them.
    options = {
        field.name: getattr(spec, field.name)
        for field in dataclasses.fields(spec)  # type: ignore[arg-type]
        if field.name in SCHEMA_OPTIONS and getattr(spec, field.name) != field.default
    }
    options |= {"steer": True} if settings.steer else {}
    options |= {"backend": settings.backend} if settings.backend != "auto" else {}
    named = {f"maskd_{name}": str(value).lower() for name, value in options.items()}
    holder = "custom_params" if engine == "sglang" else "vllm_xargs"
    return _grammar(output, engine) | ({holder: named} if named else {})


def for_regex(pattern: str, engine: str) -> dict[str, Any]:
    return {"regex": pattern} if engine == "sglang" else {"structured_outputs": {"regex": pattern}}


def _grammar(output: Output, engine: str) -> dict[str, Any]:
    match output.spec:
        case mc.JsonSchema() | mc.Json():
            # Both servers take only an object for a schema, and vLLM no empty one.
            schema = output.schema if isinstance(output.schema, dict) else None
            schema = schema or {"anyOf": [{} if output.schema is not False else False]}
            form = {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}
            return {"response_format": form}
        case mc.Regex(text):
            return for_regex(text, engine)
        case mc.Choice(strings):
            return for_regex("|".join(map(re.escape, strings)), engine)
        case mc.Ebnf(text) if engine == "sglang":
            return {"ebnf": text}
        case mc.Ebnf(text) | mc.Lark(text) if engine != "sglang":
            return {"structured_outputs": {"grammar": text}}
        case mc.StructuralTag():
            tag = json.loads(output.spec._message().structural_tag)
            return {"response_format": tag, "skip_special_tokens": False}
    raise mc.UsageError(f"this server's requests have no field for {type(output.spec).__name__}")


@contextlib.contextmanager
def checker(output: Output, target: Callable[[], str]) -> Iterator[Callable[[str], None]]:
    """Yields what raises ValidationFailed for a text that the grammar does not allow."""
    if isinstance(output.spec, mc.JsonSchema | mc.Json):
        yield _json_checker(output)
        return
    with mc.connect(target(), bytewise_vocabulary(), **patience(is_private=True)) as client:
        grammar = client.compile(output.spec)
        ids = {piece: token for token, piece in enumerate(client.vocabulary.tokens)}

        def check(text: str) -> None:
            tokens = [ids[bytes([byte])] for byte in text.encode(errors="replace")]
            with client.open(grammar, spans=False) as seq:
                with contextlib.suppress(mc.TokenRejected):
                    seq.accept([*tokens, client.stop_tokens[0]])
                if isinstance(seq.error, mc.TokenRejected):
                    raise mc.ValidationFailed("the server's output does not fit the grammar")
                if seq.error is not None:
                    raise seq.error

        yield check


def _json_checker(output: Output) -> Callable[[str], None]:
    # pydantic checks a type.
    validator = validator_for(True if output.adapter else output.schema)
    try:
        validator.check_schema(validator.schema)
    except jsonschema.SchemaError as error:
        raise mc.GrammarError(f"the schema is malformed: {error.message:.200}") from None

    def check(text: str) -> None:
        try:
            error = next(validator.iter_errors(read_json(text, "server's output")), None)
        except (Refused, RecursionError, referencing.exceptions.Unresolvable) as refusal:
            raise mc.ValidationFailed(str(refusal)) from None
        if error is not None:
            raise mc.ValidationFailed(
                f"the server's output breaks the schema at {error.json_path}: {error.message:.200}"
            )

    return check
