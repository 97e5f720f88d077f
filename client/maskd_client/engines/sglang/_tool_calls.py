"""Hooks in SGLang's API server, which constrain tool calls by the request's own tools."""

from __future__ import annotations

import contextvars
import copy
import json
from typing import Any, NamedTuple

from sglang.srt.environ import ToolStrictLevel
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.response_template import ResponseTemplateToolDetector

from maskd_client.engines._serving import calls
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service
from maskd_client.engines.sglang import _versions

# Set while SGLang builds a constraint that has to hold the arguments of every tool.
_is_strict = contextvars.ContextVar("maskd_is_strict", default=False)


class _Tag(NamedTuple):
    """Stands for the pydantic model of a structural tag."""

    tag: dict[str, Any]

    def model_dump(self, by_alias: bool) -> dict[str, Any]:
        return self.tag


def connect(stock: Any, chat: Any, *args: Any, **kwargs: Any) -> None:
    """Each API has an object like `chat`, and they share one client."""
    stock(chat, *args, **kwargs)
    manager, parser = chat.tokenizer_manager, chat.tool_call_parser
    if manager.tokenizer is None or hasattr(manager, "maskd_calls"):
        return
    _versions.check(_versions.FOR_MASKS)
    options, width = Options.from_environment(), manager.model_config.vocab_size
    # It opens no sequence, so any stop token will do.
    service = Service(options, manager.tokenizer, width, [0], compiles_only=True)
    has_format = parser and not _follows_template(parser) and not _refuses_grammars(manager)
    format = f"sglang:{parser}" if has_format else None
    manager.maskd_calls = calls.ToolCalls(service, parser, format)


def constrain(
    stock: Any, chat: Any, request: Any, is_multimodal: bool, *, output_constrained: bool = False
) -> Any:
    """Chat Completions, Responses and Anthropic's messages all come here."""

    def process(is_strict: bool) -> Any:
        token = _is_strict.set(is_strict)
        try:
            return stock(chat, request, is_multimodal, output_constrained=output_constrained)
        finally:
            _is_strict.reset(token)

    ours: calls.ToolCalls | None = getattr(chat.tokenizer_manager, "maskd_calls", None)
    tools, is_auto = chat._effective_tools(request), request.tool_choice == "auto"
    has_format = output_constrained or _has_format(request)
    if ours is None or not tools or request.tool_choice == "none":
        return process(False)
    # Under `auto`, SGLang reads no calls without a parser, and applies a format alone.
    if is_auto and (has_format or not chat.tool_call_parser):
        return process(False)
    is_asked_for = not is_auto or any(tool.function.strict for tool in tools)
    if not ours.applies(is_asked_for, request.custom_params):
        return process(False)
    if not is_asked_for and _refuses_grammars(chat.tokenizer_manager):
        calls.count_unconstrained()
        return process(False)

    # Read first: SGLang removes the `$defs` from each schema as it joins them.
    listed = json.dumps(
        [{"name": t.function.name, "parameters": t.function.parameters} for t in tools]
    )
    format = _format(chat, request, tools, ours.format_for(request.chat_template_kwargs))
    # With a response template, SGLang refuses some strict requests that it otherwise serves.
    may_refuse = is_auto and _follows_template(chat.tool_call_parser)
    # The engine's tag is needed too where it has to begin with the reasoning.
    result = process(not may_refuse and (format is None or not is_auto))
    is_in_reasoning = request._inline_reasoning_open and not chat.reasoning_parser
    if has_format and result.tool_call_constraint is None:
        return result
    if format is not None and (is_auto or not is_in_reasoning):
        choice = request.tool_choice
        choice = choice if isinstance(choice, str) else choice.model_dump()
        tag = calls.as_tag(listed, choice, request.parallel_tool_calls is not False, format)
        result.tool_call_constraint = "structural_tag", _Tag(tag)
    elif result.tool_call_constraint is None:
        calls.count_unconstrained()
    return result


def tighten(stock: Any, parser: Any, tool_choice: Any, *args: Any, **kwargs: Any) -> Any:
    """Makes the most of SGLang's own constraint."""
    # SGLang gives tool_choice="auto" a grammar only if the backend is called xgrammar.
    if "allow_auto_structural_tag" in kwargs:
        kwargs["allow_auto_structural_tag"] = True
    if _is_strict.get():
        parser = copy.copy(parser)
        parser.tool_strict_level = ToolStrictLevel.PARAMETER
        # Some of its tags allow every tool, though one is named.
        if named := getattr(tool_choice, "function", None):
            parser.tools = [tool for tool in parser.tools if tool.function.name == named.name]
    return stock(parser, tool_choice, *args, **kwargs)


def _format(chat: Any, request: Any, tools: list[Any], native: str | None) -> str | None:
    """The format in which SGLang will read this request's calls, if maskd has it."""
    if request.tool_choice == "auto":
        return native
    if not chat.tool_call_parser:
        return calls.PLAIN_JSON
    tokenizer = chat.tokenizer_manager.tokenizer
    parser = FunctionCallParser(tools, chat.tool_call_parser, tokenizer, request.tool_choice)
    if parser._required_tool_parser is not None or _follows_template(chat.tool_call_parser):
        return None
    return native if parser.owns_tool_format() else calls.PLAIN_JSON


def _follows_template(parser: str) -> bool:
    """Such a parser's own grammar frames the whole turn, and its parsing relies on that."""
    detector = FunctionCallParser.ToolCallParserEnum.get(parser, object)
    return issubclass(detector, ResponseTemplateToolDetector)


def _refuses_grammars(manager: Any) -> bool:
    """SGLang serves no grammar with diffusion, or with UNO's speculative decoding."""
    speculation = manager.config_value("speculative_algorithm") or ""
    return bool(manager.config_value("dllm_algorithm")) or speculation.upper() == "UNO"


def _has_format(request: Any) -> bool:
    given = request.response_format
    return bool(request.regex or request.ebnf or (given is not None and given.type != "text"))
