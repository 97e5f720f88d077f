"""Decoding with masks alone, for the modes of `model.generate` that cannot jump."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from maskd_client import Client, Grammar
from maskd_client.engines._local.result import OnTokens, Result
from maskd_client.engines.transformers._masking import OutputSettings, until_stop
from maskd_client.engines.transformers._processor import LogitsProcessor


@contextlib.contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """The stock loop takes no generator, so the global one is put back afterwards."""
    is_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if is_cpu else [device], device_type=device.type):
        state = torch.Generator(device).manual_seed(seed).get_state()
        if is_cpu:
            torch.set_rng_state(state)
        else:
            getattr(torch, device.type).set_rng_state(state, device)
        yield


def generate_with_masks(
    client: Client,
    model: Any,
    grammars: list[Grammar | None],
    settings: OutputSettings,
    on_tokens: OnTokens | None,
    options: dict[str, Any],
    after_mask: list[Any],
    seeds: list[int] | None,
) -> list[Result]:
    stop_tokens, limit, reasoning = settings
    processor = LogitsProcessor(
        client, grammars, stop_tokens, max_tokens=limit, reasoning=reasoning
    )
    options["logits_processor"].extend([processor, *after_mask])
    passes: list[None] = []
    hook = model.register_forward_hook(lambda *_: passes.append(None))
    try:
        with _seeded(model.device, seeds[0]) if seeds else contextlib.nullcontext():
            sequences = model.generate(**options)
        errors, steered = processor.verify(sequences), processor.steered(sequences)
    finally:
        hook.remove()
        processor.reset()

    prompt_length = options["input_ids"].shape[1]
    results = []
    for index, error in enumerate(errors):
        tokens = until_stop(sequences[index, prompt_length:].tolist(), stop_tokens)
        result = Result(
            tokens=tokens, forward_passes=len(passes), error=error, steered=steered[index]
        )
        if error is not None:
            result.finish_reason = "error"
        elif tokens and tokens[-1] in stop_tokens:
            result.finish_reason = "stop"
        if on_tokens:
            on_tokens(index, tokens, False)
        results.append(result)
    return results
