"""An output's log-probabilities and pressure. Most come from reading it again in one pass."""

from collections import defaultdict
from typing import Any

import torch
import transformers

from maskd_client import Client, Pressure, Sequence


@torch.no_grad()
def logits_for(model: Any, prompt: list[int], tokens: list[int]) -> torch.Tensor:
    """Returns one logits row for each of the tokens."""
    ids = torch.tensor([prompt + tokens], device=model.device)
    logits: torch.Tensor = model(input_ids=ids).logits[0, len(prompt) - 1 : -1]
    return logits.float()


def logprobs_of(logits: torch.Tensor, tokens: list[int]) -> list[float]:
    return [row[token].item() for row, token in zip(logits.log_softmax(-1), tokens, strict=True)]


def likeliest(scores: torch.Tensor, count: int) -> dict[int, float]:
    logprobs, tokens = scores.float().log_softmax(-1).topk(min(count, len(scores)))
    pairs = zip(tokens.tolist(), logprobs.tolist(), strict=True)
    return {token: logprob for token, logprob in pairs if logprob > -torch.inf}


class TopLogprobs(transformers.LogitsProcessor):
    """Comes right after the mask, and notes the likeliest tokens for each history."""

    def __init__(self, count: int) -> None:
        self._count = count
        # A list, since two outputs may share a history.
        self._seen = defaultdict[int, list[dict[int, float]]](list)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        for ids, row in zip(input_ids.tolist(), scores, strict=True):
            self._seen[hash(tuple(ids))].append(likeliest(row, self._count))
        return scores

    def take(self, padded_prompt: list[int], tokens: list[int]) -> list[dict[int, float]]:
        """A token that no processor saw was forced."""
        found = []
        for count, token in enumerate(tokens):
            seen = self._seen.pop(key := hash((*padded_prompt, *tokens[:count])), [{token: 0.0}])
            found.append(seen.pop())
            if seen:
                self._seen[key] = seen
        return found


def pressure_on(
    client: Client, seq: Sequence | None, logits: torch.Tensor, tokens: list[int]
) -> list[Pressure]:
    """`seq` must be a new sequence with the settings of the one that made the tokens.

    It takes no jumps, so that forced tokens get masks too.
    """
    if seq is None:
        return [Pressure(0.0, 0.0, None)] * len(tokens)
    pressure = []
    with seq:
        for row, token in zip(logits, tokens, strict=True):
            pressure += client.step([seq]).pressure(row)
            if seq.error is not None:
                raise seq.error
            seq.accept([token])
    return pressure
