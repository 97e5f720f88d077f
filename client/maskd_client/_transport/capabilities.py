"""Sending a request to a daemon that may be older than its options."""

import json
from collections.abc import Container

from maskd_client._errors import GrammarError
from maskd_client._wire.layout import KEY_ORDER, SUBSTRING, TOOL_FORMATS
from maskd_client._wire.proto import maskd_pb2 as pb


def for_daemon(source: pb.Grammar, capabilities: Container[str]) -> pb.Grammar:
    """Without the defaults that this daemon lacks. Raises GrammarError for an explicit option."""
    if TOOL_FORMATS not in capabilities and (option := _newer_part(source.tools)):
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


def for_unfair_daemon(step: pb.Step) -> None:
    """For one without FAIR_STEPS: it takes tenants as one, and waits for every sequence."""
    step.ClearField("skip_slow")
    for opened in step.opens:
        opened.ClearField("tenant")


def _newer_part(tools: pb.Tools) -> str:
    if tools.answer_schema:
        return "tools together with a response_format"
    try:
        # It would take one for a function without parameters.
        has_custom = any(
            tool["type"] == "custom" for tool in json.loads(tools.tools) if "type" in tool
        )
    # The daemon says what is wrong with it.
    except (TypeError, ValueError, RecursionError):
        return ""
    return "custom tools" if has_custom else ""
