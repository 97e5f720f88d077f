"""The time from a grammar that a warm daemon has never seen to its first mask."""

import contextlib
import statistics
import time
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
            ours = _seconds(client, mc.JsonSchema(case.schema))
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
    """For all tools but the last, and then with the last in place of the first."""
    tools = tools or [_tool(number) for number in range(_TOOLS + 1)]
    lists = tools[:-1], tools[1:]
    ours = [_seconds(client, mc.Tools(some, format=family)) for some in lists]
    compiler = xgr.GrammarCompiler(xgr.TokenizerInfo.from_huggingface(tokenizer), max_threads=1)
    theirs = [_xgrammar_seconds(compiler, some, family, client.vocab_size) for some in lists]
    names = "cold_ms", "one_changed_ms", "xgrammar_cold_ms", "xgrammar_one_changed_ms"
    times = {name: 1000 * seconds for name, seconds in zip(names, ours + theirs, strict=True)}
    return {"tools": len(lists[0])} | times


def _xgrammar_seconds(compiler: Any, tools: list[Any], family: str, width: int) -> float:
    """In this process, with its cache of rules."""
    bitmask, began = xgr.allocate_token_bitmask(1, width), time.perf_counter()
    tag = xgr.get_model_structural_tag(family, tools, reasoning="disabled")
    xgr.GrammarMatcher(compiler.compile_structural_tag(tag)).fill_next_token_bitmask(bitmask)
    return time.perf_counter() - began


def _seconds(client: mc.Client, spec: mc.Spec) -> float:
    began = time.perf_counter()
    with client.open(client.compile(spec)) as seq:
        client.step([seq]).wait()
        if seq.error is not None:
            raise seq.error
    return time.perf_counter() - began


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
