"""Constrains tool calls by a grammar that is built from the request's own tools."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import vllm.envs
from vllm.parser.abstract_parser import DelegatingParser
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel
from vllm.tool_parsers.utils import get_function_tools

from maskd_client.engines._serving import calls
from maskd_client.engines._serving.service import Service
from maskd_client.engines._serving.shadow.judge import SWITCHED
from maskd_client.engines.vllm import _shadow, _streaming

# Harmony shows the model other kinds too, such as its browser, which have no schema.
_KINDS_WITH_SCHEMAS = ("function", "custom", "namespace")
# What a parser may change in place.
_ADJUSTED = {"tools", "structured_outputs", "response_format", "text", "chat_template_kwargs"}
_ADJUSTED |= {"stop", "stop_token_ids", "bad_words", "logit_bias", "vllm_xargs"}

_Context = Callable[[], AbstractContextManager[None]]


class Parsers:
    """Extends the parsers of one engine. Chat, Responses and Anthropic's messages share them."""

    def __init__(self, service: Service, unchecked: _Context) -> None:
        """Within `unchecked`, vLLM does not ask whether xgrammar can enforce a constraint."""
        self._service, self._unchecked = service, unchecked
        self._by_name: dict[str, calls.ToolCalls] = {}

    def extend(self, stock: Any, name: str) -> Any:
        if stock is None or stock.tool_parser_cls is None:
            return stock
        if name not in self._by_name:
            # The others follow a response template, and their own grammar frames the whole turn.
            format = name if issubclass(stock, DelegatingParser) else None
            self._by_name[name] = calls.ToolCalls(self._service, name, format)
        added = {"maskd": self._by_name[name], "maskd_unchecked": staticmethod(self._unchecked)}
        ours = type(stock.__name__, (_Constraining, stock), added)
        if self._service.options.shadow:
            return type(stock.__name__, (_Shadowing, stock), {"maskd_switched": ours})
        return ours


class _Shadowing:
    """Adjusts a copy of the request as the switch would, and the request itself as on stock."""

    maskd_switched: type

    def adjust_request(self, request: Any) -> Any:
        if request.tools and SWITCHED not in vars(request):
            # In `vars`, it is no field, and so is in no response.
            vars(request)[SWITCHED] = self._switched(request)
        return super().adjust_request(request)  # type: ignore[misc]

    def _switched(self, request: Any) -> dict[str, Any]:
        parser, twin = copy.copy(self), request.model_copy()
        parser.__class__ = self.maskd_switched
        for name in vars(twin).keys() & _ADJUSTED:
            vars(twin)[name] = copy.deepcopy(vars(twin)[name])
        try:
            twin = parser.adjust_request(twin)
            given = twin.extract_structured_outputs()
        except Exception:
            return {"refusal": True}
        return _shadow.switched(given, getattr(twin, "_grammar_from_parser", False))


class _Constraining:
    maskd: calls.ToolCalls
    maskd_unchecked: _Context
    model_tokenizer: Any
    tool_parser: Any
    tool_strict_level: Any

    def adjust_request(self, request: Any) -> Any:
        adjust = super().adjust_request  # type: ignore[misc]
        choice, functions = _choice(request.tool_choice), _functions(request.tools or [])
        if choice is None or not functions:
            return adjust(request)
        given, is_auto = request.extract_structured_outputs(), choice == "auto"
        # The Responses API adjusts a request again after each built-in tool.
        if given is not None and calls.is_ours(given.structural_tag):
            return request
        is_asked_for = not is_auto or given is not None or any(f.strict for f in functions)
        is_turned_off = not is_asked_for and not vllm.envs.VLLM_ENFORCE_STRICT_TOOL_CALLING
        if is_turned_off or not self.maskd.applies(is_asked_for, request.vllm_xargs):
            return adjust(request)

        # Read first: vLLM removes the `$defs` from each schema as it joins them.
        tools = _as_text(functions, request.tools)
        alone = _arguments_alone(functions, choice["name"]) if isinstance(choice, dict) else None
        answer = _schema_of(given) if is_auto else None
        format = self.maskd.format_for(request.chat_template_kwargs)
        has_other_format = is_auto and given is not None and answer is None
        if has_other_format or not self._has_schemas(request.tools):
            format = None
        if format is None:
            # Otherwise vLLM leaves the arguments free unless a tool is strict.
            self.tool_strict_level = ToolStrictLevel.PARAMETER
        with self.maskd_unchecked():
            request = adjust(request)
        derived = request.extract_structured_outputs()

        if not is_auto and self.tool_parser.supports_required_and_named:
            if derived is None or derived.structural_tag is None:
                format = calls.PLAIN_JSON
            elif given is not None and derived.structural_tag == given.structural_tag:
                return request
        if format == calls.PLAIN_JSON and alone is not None:
            _constrain(request, alone)
        elif format is not None:
            is_parallel = request.parallel_tool_calls is not False
            tag = calls.as_tag(tools, choice, is_parallel, format, answer)
            _constrain(request, json.dumps(tag))
        elif derived is None:
            calls.count_unconstrained()
        return request

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> Any:
        parse, pieces = super().parse_delta, [(delta_text, delta_token_ids)]  # type: ignore[misc]
        if len(delta_token_ids) > 1 and request.tools:
            decode = partial(self.model_tokenizer.decode, skip_special_tokens=False)
            pieces = list(_streaming.one_by_one(delta_text, delta_token_ids, decode))
        message = None
        for piece in pieces:
            is_last = finished and piece is pieces[-1]
            more = parse(*piece, request, prompt_token_ids, finished=is_last)
            message = _streaming.merged(message, more)
        return message

    def _has_schemas(self, tools: list[Any]) -> bool:
        is_harmony = self.tool_parser.structural_tag_model == "harmony"
        return not is_harmony or all(tool.type in _KINDS_WITH_SCHEMAS for tool in tools)


def _choice(given: Any) -> Any:
    """None for the choices under which vLLM reads no calls."""
    if given in ("auto", "required"):
        return given
    if getattr(given, "type", None) in ("function", "custom"):
        return {"type": "function", "name": getattr(given, "function", given).name}
    return None


def _functions(tools: list[Any]) -> list[Any]:
    """What the model is shown: namespaces are flattened, and built-in tools are left out."""
    return [getattr(tool, "function", tool) for tool in get_function_tools(tools)]


def _as_text(functions: list[Any], tools: list[Any]) -> str:
    """vLLM shows a custom tool as a function, without its grammar."""
    custom = {tool.name: tool for tool in tools if tool.type == "custom"}
    return json.dumps(
        [
            custom[each.name].model_dump(mode="json", include={"type", "name", "format"})
            if each.name in custom
            else {"name": each.name, "parameters": each.parameters}
            for each in functions
        ]
    )


def _schema_of(given: Any) -> Any:
    if given is None:
        return None
    return {"type": "object"} if given.json_object else given.json


def _arguments_alone(functions: list[Any], name: str) -> str | None:
    """Where vLLM reads plain JSON, a named tool's call is only its arguments."""
    for function in functions:
        if function.name == name:
            schema = {"type": "object", **(function.parameters or {})}
            arguments = {"type": "json_schema", "json_schema": schema}
            return json.dumps({"type": "structural_tag", "format": arguments})
    return None


def _constrain(request: Any, tag: str) -> None:
    request.structured_outputs = StructuredOutputsParams(structural_tag=tag)
    if calls.includes_reasoning(tag) and hasattr(request, "_grammar_from_parser"):
        request._grammar_from_parser = True
    if hasattr(request, "response_format"):
        request.response_format = None
    else:
        request.text = None
        if getattr(request, "_parser_structured_outputs", None) is not None:
            request._parser_structured_outputs = None
