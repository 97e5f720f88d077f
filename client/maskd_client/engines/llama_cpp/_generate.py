"""Generating with llama-cpp-python, a whole span to a forward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskd_client import Client, Grammar, Reasoning, Spec, Step, TokenRejected, UsageError
from maskd_client.engines._local.result import Result, complete


def generate(
    client: Client,
    llm: Any,
    prompt: Iterable[int],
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
    """`sampling` is as in `Llama.sample`, such as `temp=0`.

    `reasoning` leaves the output free until a marker. `steer` completes it within `max_tokens`.
    `pressure` fills `Result.pressure`, and so takes a pass for each forced token too.

    `on_tokens` gets new tokens as they come, and whether they were forced. Raises GrammarError;
    a later failure is in the result.
    """
    feed = list(prompt)
    room = room_after(llm, feed)
    limit = room if max_tokens is None else min(room, max_tokens)
    masker, result = _Masker(), Result(pressure=[] if pressure else None)
    jump &= not pressure
    # `Llama.sample` would reuse an earlier call's sampler, or seed a new one for each token.
    processors = [*(sampling.pop("logits_processor", None) or ()), masker]
    sampler = llm._init_sampler(logits_processor=processors, **sampling)

    def emit(tokens: list[int], forced: bool) -> None:
        result.tokens += tokens
        result.forced_tokens += forced * len(tokens)
        if on_tokens is not None and tokens:
            on_tokens(tokens, forced)

    if not isinstance(grammar, Grammar):
        grammar = client.compile(grammar, steerable=steer)
    llm.reset()
    with client.open(grammar, max_tokens=limit if steer else None, reasoning=reasoning) as seq:
        while not seq.finished and len(result.tokens) < limit:
            masker.step = client.step([seq], jump=jump, max_span=limit - len(result.tokens))
            span = masker.step.forced()[0] if jump else []
            emit(span, forced=True)
            if len(result.tokens) == limit:
                break
            for token in span:
                # So that penalties count it.
                sampler.accept(token)
            llm.eval(feed + span)
            result.forward_passes += 1
            if result.pressure is not None:
                result.pressure += masker.step.pressure(last_logits(llm))
            feed = [sampler.sample(llm._ctx, -1)]
            if masker.error is not None:
                raise masker.error
            with contextlib.suppress(TokenRejected):
                seq.accept(feed)
            if seq.error is None:
                emit(feed, forced=False)
        result.error, result.steered = seq.error, seq.steered
        result.finish_reason = "error" if seq.error else "stop" if seq.finished else "length"
    if result.error is not None:
        result.pressure = None
    return complete(result, client, client.stop_tokens, reasoning)


def room_after(llm: Any, prompt: list[int]) -> int:
    room: int = llm.n_ctx() - len(prompt)
    if not prompt or room <= 0:
        raise UsageError(f"the prompt needs from 1 to {llm.n_ctx() - 1} tokens, not {len(prompt)}")
    return room


def last_logits(llm: Any) -> NDArray[np.single]:
    return np.ctypeslib.as_array(llm._ctx.get_logits_ith(-1), (llm.n_vocab(),)).copy()


class _Masker:
    """Keeps its error, which llama-cpp-python would swallow."""

    step: Step
    error: BaseException | None = None

    def __call__(self, _: object, scores: NDArray[np.single]) -> NDArray[np.single]:
        try:
            self.step.apply(scores)
        except BaseException as error:
            self.error = error
        return scores
