"""What the logits processor and the jumping loop share."""

from collections.abc import Iterable
from concurrent.futures import Future

import torch

from maskd_client import Client, Grammar, Spec, Step

Grammars = Spec | Grammar | Iterable[Spec | Grammar | None]


def compile_all(client: Client, grammars: Grammars) -> list[Grammar | None]:
    given = list(grammars) if isinstance(grammars, list | tuple) else [grammars]
    started = [
        g if g is None or isinstance(g, Grammar) else client.compile_async(g)  # type: ignore[arg-type]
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
