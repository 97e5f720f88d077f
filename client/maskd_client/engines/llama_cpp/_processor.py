"""A logits processor for llama-cpp-python's own loops."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskd_client import Client, Grammar, Reasoning, Spec, UsageError


class LogitsProcessor:
    """Masks one completion, which has to be made and read inside its `with` block.

    llama-cpp-python swallows a processor's errors, and drops it if `logit_bias` is given. So a
    failure ends the completion, and leaving the block raises it. `max_tokens` and `reasoning`
    are as in `Client.open`.
    """

    def __init__(
        self,
        client: Client,
        llm: Any,
        grammar: Grammar | Spec,
        *,
        max_tokens: int | None = None,
        reasoning: Reasoning | None = None,
    ) -> None:
        if llm.draft_model is not None:
            raise UsageError("with a draft_model, llama-cpp-python masks the wrong positions")
        self._grammar = grammar if isinstance(grammar, Grammar) else client.compile(grammar)
        if not self._grammar.exact:
            raise UsageError(
                "a processor never sees the end of an output to check it; use generate"
            )
        self._client = client
        self._seq = client.open(self._grammar, max_tokens=max_tokens, reasoning=reasoning)
        self._history: list[int] | None = None
        self._entered = False
        self._error: BaseException | None = None

    @property
    def steered(self) -> bool:
        """Whether `max_tokens` narrowed a mask. llama-cpp-python reports "stop" all the same."""
        return self._seq._log.steered_at is not None

    def __enter__(self) -> LogitsProcessor:
        self._entered = True
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._entered = False
        self._seq.close()
        if kind is None and self._error is not None:
            raise self._error
        if kind is None and self._history is None:
            raise UsageError(
                "the output is unconstrained, since the processor was never called: "
                "pass it as logits_processor, without logit_bias"
            )

    def __call__(
        self, input_ids: NDArray[np.intc], scores: NDArray[np.single]
    ) -> NDArray[np.single]:
        try:
            if self._error is None:
                self._mask(input_ids.tolist(), scores)
                return scores
        except BaseException as error:
            self._error = error
        scores[:] = -np.inf
        scores[self._client.stop_tokens[0]] = 0
        if not self._entered:
            # Outside the `with` block, raising is the only way to report the error.
            # llama-cpp-python prints it and uses its own scores.
            raise self._error
        return scores

    def _mask(self, history: list[int], scores: NDArray[np.single]) -> None:
        if not self._entered:
            raise UsageError("use maskd's LogitsProcessor inside a `with` block")
        if self._history is not None:
            if history[:-1] != self._history:
                raise UsageError("a LogitsProcessor serves one completion")
            self._seq.accept(history[-1:])
        self._history = history
        self._client.step([self._seq]).apply(scores)
        if self._seq.error is not None:
            raise self._seq.error
