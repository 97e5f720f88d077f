"""Reading a finished output again in one pass, for its log-probabilities and its pressure."""

from typing import Any

import torch

from maskd_client import Client, Pressure, Sequence


@torch.no_grad()
def logits_for(model: Any, prompt: list[int], tokens: list[int]) -> torch.Tensor:
    """Returns one logits row for each of the tokens."""
    ids = torch.tensor([prompt + tokens], device=model.device)
    logits: torch.Tensor = model(input_ids=ids).logits[0, len(prompt) - 1 : -1]
    return logits.float()


def logprobs_of(logits: torch.Tensor, tokens: list[int]) -> list[float]:
    return [row[token].item() for row, token in zip(logits.log_softmax(-1), tokens, strict=True)]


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
