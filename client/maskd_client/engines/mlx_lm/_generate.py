"""Generating with mlx-lm. Its libraries are imported on first use."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskd_client import Client, Grammar, Reasoning, Spec, Step, UsageError
from maskd_client.engines._local.loop import Loop
from maskd_client.engines._local.prompts import Prompt, hugging_face_encoder, token_ids
from maskd_client.engines._local.result import Result

# A pass returns logits for every token that it reads, so a long prompt is read in chunks.
_TOKENS_PER_PASS = 512

Logits = NDArray[np.float32]


def generate(
    client: Client,
    model: Any,
    prompt: Prompt,
    grammar: Grammar | Spec,
    *,
    max_tokens: int = 1024,
    sampler: Callable[[Any], Any] | None = None,
    jump: bool = True,
    reasoning: Reasoning | None = None,
    steer: bool = False,
    pressure: bool = False,
    on_tokens: Callable[[list[int], bool], None] | None = None,
) -> Result:
    """`prompt` is a string or a chat, which gets the chat template, or a list of token ids.

    `sampler` is from `mlx_lm.sample_utils.make_sampler`. Without one it takes the likeliest.

    `reasoning` leaves the output free until a marker. `steer` completes it within `max_tokens`.
    `pressure` fills `Result.pressure`, and so takes a pass for each forced token too.

    `on_tokens` gets new tokens as they come, and whether they were forced. Raises GrammarError;
    a later failure is in the result.
    """
    [ids] = token_ids([prompt], lambda: hugging_face_encoder(client._tokenizer))
    if not ids or max_tokens < 0:
        raise UsageError("a prompt needs at least one token, and max_tokens cannot be negative")
    loop = Loop(client, _Model(model, sampler), max_tokens, jump, pressure, on_tokens)
    return loop.run(ids, grammar, reasoning, steer)


class _Model:
    def __init__(self, model: Any, sampler: Callable[[Any], Any] | None) -> None:
        from mlx_lm.models import cache

        self._model, self._sampler = model, sampler
        self._cache = cache.make_prompt_cache(model)
        # A sliding window's cache can be trimmed only until it is full.
        self.can_forget = all(type(layer) is cache.KVCache for layer in self._cache)

    def read(self, forget: int, tokens: list[int], draft: list[int]) -> Iterable[Logits]:
        import mlx.core as mx

        for layer in self._cache if forget else ():
            layer.trim(forget)
        while len(tokens) > _TOKENS_PER_PASS:
            self._model(mx.array([tokens[:_TOKENS_PER_PASS]]), cache=self._cache)
            mx.eval([layer.state for layer in self._cache])
            tokens = tokens[_TOKENS_PER_PASS:]
        logits = self._model(mx.array([tokens + draft]), cache=self._cache)
        return np.array(logits[0, len(tokens) - 1 :].astype(mx.float32))

    def note_forced(self, tokens: list[int]) -> None:
        """mlx-lm's samplers keep no history."""

    def sample(self, logits: Logits, step: Step) -> int:
        import mlx.core as mx

        step.apply(logits)
        if self._sampler is None:
            return int(logits.argmax())
        scores = mx.array(logits)[None]
        return int(self._sampler(scores - mx.logsumexp(scores, keepdims=True)).item())

    def as_array(self, logits: Logits) -> Logits:
        return logits
