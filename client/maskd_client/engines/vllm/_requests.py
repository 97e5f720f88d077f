"""From a vLLM request to a grammar, and from maskd's errors to vLLM's."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from http import HTTPStatus
from typing import Any

from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.v1.structured_output.utils import grammar_is_likely_lark

import maskd_client as mc
from maskd_client.engines._serving import calls, faults, senders
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service

# `stop_reason` is the only field that carries text from the scheduler to the API server in every
# supported version of vLLM.
_REASON = "maskd {}: "
STEERED = "maskd: complete, but steered to fit max_tokens"
KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")


def compile_for(
    service: Service, config: Any, params: Any, request_id: str, salt: str | None = None
) -> Future[mc.Grammar]:
    # A disaggregated prefill asks for one token, and another server writes the output.
    may_steer = params.max_tokens != 1
    spec = spec_for(config, params.structured_outputs)
    name = sender_of(service.options, params, salt).schema
    return service.compile(spec, params.extra_args, request_id, salt, may_steer, name)


def sender_of(options: Options, params: Any, salt: str | None, given: Any = None) -> senders.Sender:
    """`given` takes the place of the request's own constraint."""
    sources = (getattr(given or params.structured_outputs, kind) for kind in KINDS)
    return senders.of(options, params.extra_args, salt, next(filter(None, sources), ""))


def spec_for(config: Any, given: Any) -> Callable[[Options], mc.Spec]:
    compact = (
        given.disable_any_whitespace or config.structured_outputs_config.disable_any_whitespace
    )
    return partial(_spec, given, compact)


def _spec(given: Any, compact: bool, options: Options) -> mc.Spec:
    if given.json is not None or given.json_object is not None:
        schema = {"type": "object"} if given.json is None else given.json
        return mc.JsonSchema(schema, **options.for_schemas(compact))
    if given.regex is not None:
        return mc.Regex(given.regex)
    if given.choice is not None:
        return mc.Choice(given.choice)
    if given.grammar is not None:
        return (mc.Lark if grammar_is_likely_lark(given.grammar) else mc.Ebnf)(given.grammar)
    return calls.spec_of_tag(given.structural_tag, options, compact)


def stop_reason(error: BaseException, options: Options) -> str:
    return _REASON.format(faults.status_of(error).value) + options.explain(error, "vllm_xargs")


def raise_if_failed(reason: object, report: Callable[[HTTPStatus], None]) -> None:
    if isinstance(reason, str):
        for status in (HTTPStatus.BAD_REQUEST, HTTPStatus.SERVICE_UNAVAILABLE):
            message = reason.removeprefix(_REASON.format(status.value))
            if message != reason:
                report(status)
                if status is HTTPStatus.BAD_REQUEST:
                    raise VLLMValidationError(message)
                raise GracefulHTTPError(message, status)
