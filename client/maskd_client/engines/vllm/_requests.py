"""From a vLLM request to a grammar, and from maskd's errors to vLLM's."""

from __future__ import annotations

from concurrent.futures import Future
from http import HTTPStatus
from typing import Any

from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.v1.structured_output.utils import grammar_is_likely_lark

import maskd_client as mc
from maskd_client.engines._serving.service import Service

# Only `stop_reason` carries text from the scheduler to the front end in both versions.
_REASON = "maskd {}: "
STEERED = "maskd: complete, but steered to fit max_tokens"
_CALLERS_FAULT = (mc.GrammarError, mc.UsageError)


def compile_for(service: Service, config: Any, params: Any, request_id: str) -> Future[mc.Grammar]:
    given = params.structured_outputs
    compact = (
        given.disable_any_whitespace or config.structured_outputs_config.disable_any_whitespace
    )
    options = service.options.for_schemas(compact)
    spec: mc.Spec
    if given.json is not None or given.json_object is not None:
        spec = mc.JsonSchema({"type": "object"} if given.json is None else given.json, **options)
    elif given.regex is not None:
        spec = mc.Regex(given.regex)
    elif given.choice is not None:
        spec = mc.Choice(given.choice)
    elif given.grammar is not None:
        spec = (mc.Lark if grammar_is_likely_lark(given.grammar) else mc.Ebnf)(given.grammar)
    else:
        spec = mc.StructuralTag(given.structural_tag, **options)
    tenant = (params.extra_args or {}).get("maskd_tenant", "")
    return service.compile(spec, tenant=tenant, request_id=request_id)


def stop_reason(error: BaseException) -> str:
    status = (
        HTTPStatus.BAD_REQUEST
        if isinstance(error, _CALLERS_FAULT)
        else HTTPStatus.SERVICE_UNAVAILABLE
    )
    return _REASON.format(status.value) + str(error)


def raise_if_failed(reason: object) -> None:
    if isinstance(reason, str):
        for status in (HTTPStatus.BAD_REQUEST, HTTPStatus.SERVICE_UNAVAILABLE):
            message = reason.removeprefix(_REASON.format(status.value))
            if message != reason and status is HTTPStatus.BAD_REQUEST:
                raise VLLMValidationError(message)
            if message != reason:
                raise GracefulHTTPError(message, status)
