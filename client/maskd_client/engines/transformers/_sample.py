"""Grammar-aligned sampling from a transformers model."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from maskd_client import Client, Grammar, Spec, UsageError
from maskd_client.engines._local.prompts import Prompt, hugging_face_encoder, token_ids
from maskd_client.engines._local.result import Result
from maskd_client.engines._local.sampling import draws
from maskd_client.engines.transformers._feeder import CACHE_NAMES, has_plain_cache
from maskd_client.engines.transformers._generate import default_limit


def sample(
    client: Client, model: Any, prompt: Prompt, spec: Spec | Grammar, **options: Any
) -> Iterator[Result]:
    """Yields any number of outputs for one prompt. `options` are those of AlignedSampler."""
    if model.config.is_encoder_decoder or not has_plain_cache(model):
        raise UsageError("sample takes a decoder-only model whose cache can be cut back")
    [ids] = token_ids([prompt], lambda: hugging_face_encoder(client._tokenizer))
    # Without the model's configuration the cache has no sliding window, so it can be cut anywhere.
    cache = transformers.DynamicCache()
    accepts = inspect.signature(model.forward).parameters
    inputs: dict[str, Any] = {next(name for name in CACHE_NAMES if name in accepts): cache}
    if "logits_to_keep" in accepts:
        inputs["logits_to_keep"] = 1

    @torch.no_grad()
    def forward(kept: int, tokens: list[int]) -> torch.Tensor:
        if surplus := cache.get_seq_length() - kept:
            cache.crop(-surplus)
        new = torch.tensor([tokens], device=model.device)
        output = model(input_ids=new, use_cache=True, **inputs)
        logits: torch.Tensor = output.logits[0, -1]
        return logits

    return draws(
        client, forward, ids, spec, {"max_tokens": default_limit(model, len(ids))} | options
    )
