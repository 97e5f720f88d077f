"""The time from a grammar that a warm daemon has never seen to its first mask."""

import contextlib
import json
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import xgrammar as xgr

import maskd_client as mc
from maskd.bench import corpus
from maskd.bench.peers import Peer

_TOOLS = 100


def of_schemas(client: mc.Client, peer: Peer, cases: list[corpus.Case]) -> dict[str, Any] | None:
    """Call it before anything else compiles these schemas."""
    bitmask = np.zeros((1, (client.vocab_size + 31) // 32), np.int32)
    warm = client.open(client.compile(mc.Json()))
    times = []
    for case in cases:
        with contextlib.suppress(ValueError):
            ours = _seconds(client, mc.JsonSchema(case.schema))[0]
            began = time.perf_counter()
            peer.filler([peer.compile(case.schema)()], bitmask)()
            middle = time.perf_counter()
            client.step([warm]).wait()
            times.append((ours, middle - began, time.perf_counter() - middle))
    if not times:
        return None
    maskd, llguidance, trip = (1000 * statistics.median(side) for side in zip(*times, strict=True))
    return {"maskd_ms": maskd, "llguidance_ms": llguidance, "round_trip_ms": trip}


def of_tools(
    client: mc.Client, tokenizer: Any, tools: list[Any] | None = None, family: str = "qwen_3"
) -> dict[str, Any]:
    """To the first mask and through one call: for all tools but the last, and then with the last
    in place of the first.
    """
    tools = tools or [_tool(number) for number in range(_TOOLS + 1)]
    lists, call = (tools[:-1], tools[1:]), _call(tools[len(tools) // 2], family)
    tokens = tokenizer.encode(call, add_special_tokens=False)
    ours = [_seconds(client, mc.Tools(some, format=family), tokens) for some in lists]
    info = xgr.TokenizerInfo.from_huggingface(tokenizer)
    lazy = xgr.GrammarCompiler(info, max_threads=1, enable_dynamic_compilation=True)
    theirs = [_xgrammar_seconds(lazy, some, family, client.vocab_size, tokens) for some in lists]
    result: dict[str, Any] = {"tools": len(lists[0])}
    for side, times in {"": ours, "xgrammar_": theirs}.items():
        for name, (first, whole) in zip(("cold", "one_changed"), times, strict=True):
            result |= {f"{side}{name}_ms": 1000 * first, f"{side}{name}_call_ms": 1000 * whole}
    return result


def _call(tool: Any, family: str) -> str:
    """A call with the required arguments, if the format is Qwen's JSON. Otherwise no text."""
    function = tool["function"]
    call = {"name": function["name"], "arguments": _example(function["parameters"])}
    return f"<tool_call>\n{json.dumps(call)}\n</tool_call>" if family == "qwen_3" else ""


def _example(schema: Any) -> Any:
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("type") == "object":
        return {key: _example(schema["properties"][key]) for key in schema.get("required", ())}
    values = {"string": "the quarterly report", "array": [], "boolean": True}
    return values.get(str(schema.get("type")), 1)


def _xgrammar_seconds(
    compiler: Any, tools: list[Any], family: str, width: int, tokens: Sequence[int]
) -> tuple[float, float]:
    """In this process, with its cache of rules."""
    bitmask, began = xgr.allocate_token_bitmask(1, width), time.perf_counter()
    tag = xgr.get_model_structural_tag(family, tools, reasoning="disabled")
    matcher = xgr.GrammarMatcher(compiler.compile_structural_tag(tag))
    matcher.fill_next_token_bitmask(bitmask)
    first = time.perf_counter() - began
    for token in tokens:
        if not matcher.accept_token(token):
            raise ValueError("xgrammar rejects the benchmark's call")
        matcher.fill_next_token_bitmask(bitmask)
    return first, time.perf_counter() - began


def _seconds(client: mc.Client, spec: mc.Spec, tokens: Sequence[int] = ()) -> tuple[float, float]:
    """To the first mask, and to the last. Forced spans are jumped over."""
    began = time.perf_counter()
    with client.open(client.compile(spec)) as seq:
        client.step([seq]).wait()
        first = time.perf_counter() - began
        while len(seq.tokens) < len(tokens):
            seq.accept([tokens[len(seq.tokens)]])
            client.step([seq], jump=True).wait()
        if seq.error is not None:
            raise seq.error
    return first, time.perf_counter() - began


def _tool(number: int) -> dict[str, Any]:
    """Each has five parameters, and shares no name with another."""
    kinds: list[dict[str, Any]] = [
        {"type": "string"},
        {"type": "integer", "minimum": 0, "maximum": 10 + number},
        {"enum": [f"mode_{number}_{letter}" for letter in "abc"]},
        {"type": "array", "items": {"type": "string"}},
        {"type": "boolean"},
    ]
    properties = {f"field_{number}_{index}": kind for index, kind in enumerate(kinds)}
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:2]}
    return {"type": "function", "function": {"name": f"tool_{number}", "parameters": parameters}}
