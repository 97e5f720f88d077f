"""Generating with llama-cpp-python. One forward pass reads a whole forced span and a draft."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskd_client import Client, Grammar, Reasoning, Spec, Step, UsageError
from maskd_client.engines._local.loop import Loop
from maskd_client.engines._local.prompts import Prompt
from maskd_client.engines._local.result import Result
from maskd_client.engines.llama_cpp._prompts import prompt_ids


def generate(
    client: Client,
    llm: Any,
    prompt: Prompt,
    grammar: Grammar | Spec,
    *,
    max_tokens: int | None = None,
    jump: bool = True,
    reasoning: Reasoning | None = None,
    steer: bool = False,
    pressure: bool = False,
    on_tokens: Callable[[list[int], bool], None] | None = None,
    **sampling: Any,
) -> Result:
    """`prompt` is a string or a chat, which gets the chat template, or a list of token ids.

    `sampling` is as in `Llama.sample`, such as `temp=0`.

    `reasoning` leaves the output free until a marker. `steer` completes it within `max_tokens`.
    `pressure` fills `Result.pressure`, and so takes a pass for each forced token too.

    `on_tokens` gets new tokens as they come, and whether they were forced. Raises GrammarError;
    a later failure is in the result.
    """
    ids = prompt_ids(client, llm, prompt)
    room = room_after(llm, ids)
    limit = room if max_tokens is None else min(room, max_tokens)
    loop = Loop(client, _Model(llm, sampling), limit, jump, pressure, on_tokens)
    llm.reset()
    return loop.run(ids, grammar, reasoning, steer)


def room_after(llm: Any, prompt: list[int]) -> int:
    room: int = llm.n_ctx() - len(prompt)
    if not prompt or room <= 0:
        raise UsageError(f"the prompt needs from 1 to {llm.n_ctx() - 1} tokens, not {len(prompt)}")
    return room


def logits_at(llm: Any, index: int) -> NDArray[np.single]:
    return np.ctypeslib.as_array(llm._ctx.get_logits_ith(index), (llm.n_vocab(),)).copy()


class _Model:
    """A position's logits stay in llama.cpp, and are named by their index in the last batch."""

    def __init__(self, llm: Any, sampling: dict[str, Any]) -> None:
        self._llm, self._masker = llm, _Masker()
        self.can_forget = not (llm._is_recurrent or llm._is_hybrid)
        # `Llama.sample` would reuse an earlier call's sampler, or seed a new one for each token.
        processors = [*(sampling.pop("logits_processor", None) or ()), self._masker]
        self._sampler = llm._init_sampler(logits_processor=processors, **sampling)
        # No drafts beside a caller's processor: it would see draft tokens in `input_ids` as output.
        self.can_forget &= len(processors) == 1

    def read(self, forget: int, tokens: list[int], draft: list[int]) -> Iterable[int]:
        llm, read = self._llm, tokens + draft
        # The cache past this count is dropped before the next pass.
        llm.n_tokens -= forget
        if not draft or len(read) > llm.n_batch or llm._logits_all:
            llm.eval(tokens)
            return [-1]
        # `eval` keeps only the last position's logits.
        llm._ctx.kv_cache_seq_rm(-1, llm.n_tokens, -1)
        llm._batch.set_batch(read, llm.n_tokens, logits_all=False)
        for index in (wanted := range(len(tokens) - 1, len(read))):
            llm._batch.batch.logits[index] = True
        llm._ctx.decode(llm._batch)
        llm.input_ids[llm.n_tokens : llm.n_tokens + len(read)] = read
        llm.n_tokens += len(read)
        return wanted

    def note_forced(self, tokens: list[int]) -> None:
        for token in tokens:
            self._sampler.accept(token)

    def sample(self, logits: int, step: Step) -> int:
        self._masker.step = step
        token: int = self._sampler.sample(self._llm._ctx, logits)
        if self._masker.error is not None:
            raise self._masker.error
        return token

    def as_array(self, logits: int) -> NDArray[np.single]:
        return logits_at(self._llm, logits)


class _Masker:
    """Applies the masks, and stores any error, because llama-cpp-python would swallow it."""

    step: Step
    error: BaseException | None = None

    def __call__(self, _: object, scores: NDArray[np.single]) -> NDArray[np.single]:
        try:
            self.step.apply(scores)
        except BaseException as error:
            self.error = error
        return scores
