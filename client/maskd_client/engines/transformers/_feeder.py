"""Running a batch through the model when its outputs have different numbers of new tokens."""

import inspect
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

# transformers renamed the argument.
CACHE_NAMES = ("cache", "past_key_values")


def has_plain_cache(model: Any) -> bool:
    """Whether the model keeps only keys and values, and so can read several tokens at once."""
    if getattr(model, "_is_stateful", False) or not model._supports_default_dynamic_cache():
        return False
    cache = transformers.DynamicCache(config=model.config.get_text_config(decoder=True))
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)


class Feeder:
    """Holds the KV cache, and feeds the model each output's queue of unread tokens.

    Where it is safe, one pass empties every queue: shorter ones are padded, and the pads are masked
    out of attention. Sliding windows and position biases count those pads, so with them a pass
    takes only as many tokens as the shortest queue has.
    """

    def __init__(self, model: Any, model_kwargs: dict[str, Any], pad: int) -> None:
        self._model, self._pad = model, pad
        self._cache_name = next(name for name in CACHE_NAMES if name in model_kwargs)
        self._cache = model_kwargs[self._cache_name]
        self._accepts = set(inspect.signature(model.forward).parameters)
        self.may_pad = (
            "position_ids" in self._accepts
            and not any(getattr(model.config, name, None) for name in ("alibi", "window_size"))
            and all(type(layer) is DynamicLayer for layer in self._cache.layers)
        )
        self._attention: torch.Tensor | None = None

    def start(self, slot: int, prompt: list[int]) -> list[int]:
        """Returns the part of a prompt that is left to read. Call it before the first pass."""
        return list(prompt)

    def forget(self, counts: list[int]) -> None:
        """Masks out the last tokens that each output has read. Needs `may_pad`."""
        if self._attention is None or not any(counts):
            return
        for row, count in zip(self._attention, counts, strict=True):
            if count:
                row[row.nonzero()[-count:, 0]] = 0
        kept = int(self._attention.any(0).nonzero()[-1]) + 1
        if unused := self._attention.shape[1] - kept:
            self._attention = self._attention[:, :kept]
            self._cache.crop(-unused)

    def feed(
        self, queues: list[list[int]], keep: list[int]
    ) -> tuple[list[torch.Tensor], list[int]]:
        """Runs one pass. Returns each output's logits, and how much of its queue was read.

        The logits cover at least the last `keep` tokens that were read. An empty queue stands for
        an output that has ended.
        """
        lengths = [len(queue) for queue in queues]
        # The first pass pads on the left of whole prompts, which every model expects.
        ragged = self.may_pad or self._attention is None
        width = max(lengths) if ragged else min(length for length in lengths if length)
        taken = [min(length, width) for length in lengths]
        device = self._model.device
        ids = [[self._pad] * (width - n) + q[:n] for q, n in zip(queues, taken, strict=True)]
        # An output that has ended attends to its last pad, so that none attends to nothing.
        real = [[0] * (width - (n or 1)) + [1] * (n or 1) for n in taken]
        new = torch.tensor(real, device=device)
        attention = new if self._attention is None else torch.cat([self._attention, new], 1)
        self._attention = attention

        inputs = {self._cache_name: self._cache, "attention_mask": attention, "use_cache": True}
        if "position_ids" in self._accepts:
            positions = (attention.cumsum(1)[:, -width:] - 1).clamp(min=0)
            inputs["position_ids"] = positions * torch.tensor(taken, device=device)[:, None].sign()
        if "logits_to_keep" in self._accepts:
            inputs["logits_to_keep"] = min(max(keep), width)
        output = self._model(input_ids=torch.tensor(ids, device=device), **inputs)
        return list(output.logits), taken
