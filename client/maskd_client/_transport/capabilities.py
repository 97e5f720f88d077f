"""Adapting a request to an older daemon, which lacks some of its options."""

import json
from collections.abc import Container

from maskd_client._errors import GrammarError
from maskd_client._wire.layout import KEY_ORDER, SUBSTRING, TOOL_FORMATS
from maskd_client._wire.proto import maskd_pb2 as pb


def for_daemon(source: pb.Grammar, capabilities: Container[str]) -> pb.Grammar:
    """Drops defaults that this daemon lacks. Raises GrammarError if it lacks a chosen option."""
    if TOOL_FORMATS not in capabilities and (option := _needs_tool_formats(source.tools)):
        raise GrammarError(f"this daemon does not know {option}; upgrade the daemon")
    if SUBSTRING not in capabilities and source.HasField("substring"):
        raise GrammarError("this daemon does not know Substring; upgrade the daemon")
    order = source.schema_options.key_order
    if not order or KEY_ORDER in capabilities:
        return source
    if order == pb.KEY_ORDER_ANY:
        raise GrammarError('this daemon does not know key_order="any"; upgrade the daemon')
    older = pb.Grammar()
    older.CopyFrom(source)
    older.schema_options.ClearField("key_order")
    return older


def clear_fair_step_fields(step: pb.Step) -> None:
    """A daemon without FAIR_STEPS treats all tenants as one, and waits for every sequence."""
    step.ClearField("skip_slow")
    for opened in step.opens:
        opened.ClearField("tenant")


def _needs_tool_formats(tools: pb.Tools) -> str:
    if tools.answer_schema:
        return "tools together with a response_format"
    try:
        # An older daemon would mistake a custom tool for a function without parameters.
        has_custom = any(
            tool["type"] == "custom" for tool in json.loads(tools.tools) if "type" in tool
        )
    # Malformed tools are left for the daemon to report.
    except (TypeError, ValueError, RecursionError):
        return ""
    return "custom tools" if has_custom else ""
