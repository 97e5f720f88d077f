"""Decoding with masks alone, for the modes of `model.generate` that cannot jump."""

from typing import Any

import torch

from maskd_client import Client, Grammar
from maskd_client.engines._result import OnTokens, Result
from maskd_client.engines.transformers._masking import until_stop
from maskd_client.engines.transformers._processor import LogitsProcessor


def generate_with_masks(
    client: Client,
    model: Any,
    grammars: list[Grammar | None],
    logprobs: bool,
    on_tokens: OnTokens | None,
    options: dict[str, Any],
) -> list[Result]:
    stop_tokens = options["eos_token_id"]
    processor = LogitsProcessor(client, grammars, stop_tokens)
    options["logits_processor"].append(processor)
    passes: list[None] = []
    hook = model.register_forward_hook(lambda *_: passes.append(None))
    try:
        sequences = model.generate(**options)
        errors = processor.verify(sequences)
    finally:
        hook.remove()
        processor.reset()

    prompt_length = options["input_ids"].shape[1]
    results = []
    for index, error in enumerate(errors):
        tokens = until_stop(sequences[index, prompt_length:].tolist(), stop_tokens)
        result = Result(tokens=tokens, forward_passes=len(passes), error=error)
        if error is not None:
            result.finish_reason = "error"
        elif tokens and tokens[-1] in stop_tokens:
            result.finish_reason = "stop"
        if logprobs:
            prompt = index * len(grammars) // len(errors)
            start = prompt_length - int(options["attention_mask"][prompt].sum())
            result.logprobs = _score(model, sequences[index, start:prompt_length], tokens)
            result.forward_passes += 1
        if on_tokens:
            on_tokens(index, tokens, False)
        results.append(result)
    return results


@torch.no_grad()
def _score(model: Any, prompt: torch.Tensor, tokens: list[int]) -> list[float]:
    output = prompt.new_tensor(tokens)
    logits = model(input_ids=torch.cat([prompt, output])[None]).logits[0, len(prompt) - 1 : -1]
    scores: list[float] = logits.float().log_softmax(-1).gather(1, output[:, None])[:, 0].tolist()
    return scores
