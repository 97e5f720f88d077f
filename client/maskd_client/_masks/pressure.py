"""How much of a model's probability a mask takes away."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskd_client._errors import UsageError


class Pressure(NamedTuple):
    """A mask's effect at one position, measured by the model's unmasked probabilities."""

    # The mass of the tokens that the mask removed, and the logarithm of the mass that it left.
    removed: float
    log_allowed: float
    # The model's first choice, if the mask removed that.
    wanted: int | None


def log_probabilities(logits: Any, temperature: float = 1.0) -> NDArray[np.float64]:
    """The log-softmax of one logits row, from torch or numpy."""
    on_host = logits.detach().cpu().double().numpy() if hasattr(logits, "detach") else logits
    scores = np.asarray(on_host, np.float64) / temperature
    if not np.isfinite(total := log_sum(scores)):
        raise UsageError("the logits hold NaN or infinity, or no finite number")
    return scores - total


def log_sum(scores: NDArray[np.float64]) -> float:
    most = scores.max(initial=-np.inf)
    return float(most + np.log(np.exp(scores - most).sum()) if np.isfinite(most) else most)


def measure(logits: Any, allowed: NDArray[np.bool_]) -> Pressure:
    scores = log_probabilities(logits)
    first, removed = int(scores.argmax()), float(np.exp(log_sum(scores[~allowed])))
    log_allowed = min(0.0, log_sum(scores[allowed])) if removed else 0.0
    return Pressure(min(1.0, removed), log_allowed, None if allowed[first] else first)
