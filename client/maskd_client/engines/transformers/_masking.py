"""What the logits processor and the jump-forward loop share."""

from collections.abc import Iterable
from concurrent.futures import Future
from typing import NamedTuple

import torch

from maskd_client import Client, Grammar, Reasoning, Sequence, Spec, Step

Grammars = Spec | Grammar | Iterable[Spec | Grammar | None]


class OutputSettings(NamedTuple):
    """What each sequence of a call is opened with."""

    stop_tokens: list[int]
    max_tokens: int | None
    reasoning: Reasoning | None

    def open(self, client: Client, grammar: Grammar) -> Sequence:
        return client.open(grammar, self.stop_tokens, self.max_tokens, reasoning=self.reasoning)


def compile_all(client: Client, grammars: Grammars, steerable: bool) -> list[Grammar | None]:
    given = list(grammars) if isinstance(grammars, list | tuple) else [grammars]
    started = [
        g if g is None or isinstance(g, Grammar) else client.compile_async(g, steerable=steerable)  # type: ignore[arg-type]
        for g in given
    ]
    return [g.result() if isinstance(g, Future) else g for g in started]


def until_stop(tokens: list[int], stop_tokens: Iterable[int]) -> list[int]:
    """Drops the padding that follows the first stop token."""
    ends = [tokens.index(token) + 1 for token in stop_tokens if token in tokens]
    return tokens[: min(ends, default=None)]


def masked(step: Step, scores: torch.Tensor) -> torch.Tensor:
    """A masked copy of the scores.

    Where earlier processors banned all that the grammar allows, the grammar wins: a row
    of -inf would make greedy search pick token 0.
    """
    result = scores.clone()
    step.apply(result)
    stuck = result.amax(-1, keepdim=True) == -torch.inf
    if stuck.any():
        fallback = torch.zeros_like(scores)
        step.apply(fallback)
        result = torch.where(stuck, fallback, result)
    return result
