"""From a vLLM request to a grammar, and from maskd's errors to vLLM's."""

from __future__ import annotations

from concurrent.futures import Future
from functools import partial
from http import HTTPStatus
from typing import Any

from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.v1.structured_output.utils import grammar_is_likely_lark

import maskd_client as mc
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service

# `stop_reason` is the only field that carries text from the scheduler to the API server in every
# supported version of vLLM.
_REASON = "maskd {}: "
STEERED = "maskd: complete, but steered to fit max_tokens"
_CALLERS_FAULT = (mc.GrammarError, mc.UsageError)


def compile_for(service: Service, config: Any, params: Any, request_id: str) -> Future[mc.Grammar]:
    given = params.structured_outputs
    compact = (
        given.disable_any_whitespace or config.structured_outputs_config.disable_any_whitespace
    )
    return service.compile(partial(_spec, given, compact), params.extra_args, request_id)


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
    return mc.StructuralTag(given.structural_tag, **options.for_schemas(compact, for_calls=True))


def stop_reason(error: BaseException, options: Options) -> str:
    status = (
        HTTPStatus.BAD_REQUEST
        if isinstance(error, _CALLERS_FAULT)
        else HTTPStatus.SERVICE_UNAVAILABLE
    )
    return _REASON.format(status.value) + options.explain(error, "vllm_xargs")


def raise_if_failed(reason: object) -> None:
    if isinstance(reason, str):
        for status in (HTTPStatus.BAD_REQUEST, HTTPStatus.SERVICE_UNAVAILABLE):
            message = reason.removeprefix(_REASON.format(status.value))
            if message != reason and status is HTTPStatus.BAD_REQUEST:
                raise VLLMValidationError(message)
            if message != reason:
                raise GracefulHTTPError(message, status)
