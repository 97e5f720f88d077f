"""Time for a real model's whole `generate` call, prompt included, on a five-field extraction."""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import xgrammar as xgr
from xgrammar.contrib.hf import LogitsProcessor

import maskd_client as mc
from maskd.bench.extraction import SCHEMA
from maskd_client.engines.transformers import generate

_MAX_NEW_TOKENS = 160


def measure(
    client: mc.Client, model: Any, tokenizer: Any, prompts: list[list[int]], rounds: int
) -> dict[str, Any]:
    """Greedy, with the grammar compiled beforehand. xgrammar gets a fixed layout, its fastest."""
    grammar = client.compile(mc.JsonSchema(SCHEMA))
    info = xgr.TokenizerInfo.from_huggingface(tokenizer, vocab_size=client.vocab_size)
    peer = xgr.GrammarCompiler(info).compile_json_schema(json.dumps(SCHEMA), any_whitespace=False)
    options = {"do_sample": False, "max_new_tokens": _MAX_NEW_TOKENS}

    def with_maskd(prompt: list[int]) -> str:
        return generate(client, model, [prompt], grammar, **options)[0].text  # type: ignore[arg-type]

    def with_xgrammar(prompt: list[int]) -> str:
        ids = torch.tensor([prompt], device=model.device)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            logits_processor=[LogitsProcessor(peer)],
            **options,
        )
        return str(tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True))

    sides: dict[str, Callable[[list[int]], str]] = {"maskd": with_maskd, "xgrammar": with_xgrammar}
    report: dict[str, Any] = {}
    # The first run warms up, and counts passes with a hook that the timed runs do without.
    for name, side in sides.items():
        passes: list[None] = []
        with model.register_forward_hook(lambda *_, seen=passes: seen.append(None)):
            outputs = [side(prompt) for prompt in prompts]
        report[name] = {"forward_passes": len(passes) / len(prompts), "outputs": outputs}
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            began = time.perf_counter()
            for prompt in prompts:
                side(prompt)
            times[name].append((time.perf_counter() - began) / len(prompts))
    for name in sides:
        report[name]["seconds"] = statistics.median(times[name])
    report["speedup"] = report["xgrammar"]["seconds"] / report["maskd"]["seconds"]
    return report
