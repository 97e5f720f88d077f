"""Decoding with masks alone, for the modes of `model.generate` that cannot jump."""

from typing import Any

from maskd_client import Client, Grammar
from maskd_client.engines._local.result import OnTokens, Result
from maskd_client.engines.transformers._masking import OutputSettings, until_stop
from maskd_client.engines.transformers._processor import LogitsProcessor


def generate_with_masks(
    client: Client,
    model: Any,
    grammars: list[Grammar | None],
    settings: OutputSettings,
    on_tokens: OnTokens | None,
    options: dict[str, Any],
) -> list[Result]:
    stop_tokens, limit, reasoning = settings
    processor = LogitsProcessor(
        client, grammars, stop_tokens, max_tokens=limit, reasoning=reasoning
    )
    options["logits_processor"].append(processor)
    passes: list[None] = []
    hook = model.register_forward_hook(lambda *_: passes.append(None))
    try:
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
