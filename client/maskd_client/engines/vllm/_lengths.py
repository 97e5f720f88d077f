"""How many draft positions every request of a forward pass gets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

MAX_DRAFT = 8
# Each length, with the most requests that may get it. vLLM captures CUDA graphs for each, and by
# default none for over 512 tokens.
LENGTHS = {8: 32, 5: 64, 3: 128, 1: 256}
MAX_TOKENS = 512

# The cost of a pass, in units of what one more token costs once the device is busy computing. These
# are ratios of an H100's compute to its bandwidth, and change little with a dense model's size.
_READING_WEIGHTS = 280
_FIXED = 50
_DRAFTING = 28
_CONTEXT_PER_UNIT = 450
# In a mixture of experts, the share of a one-token pass that goes to reading that token's experts.
_EXPERTS_SHARE = 0.25

# What was seen this many draft rows ago counts for about a third. Each pass counts as a few rows.
_MEMORY = 2048
_MIN_ROWS = 8
# While drafts do not pay, one pass in this many tries them.
_TRIAL_EVERY = 24


class Lengths:
    """Chooses the length with the most tokens for its cost, given the acceptance seen lately."""

    def __init__(self, most_requests: Mapping[int, int], experts_used: float = 1) -> None:
        """`most_requests` is as `LENGTHS`. A token uses the share `experts_used` of the experts."""
        self._most_requests, self._experts_used = dict(sorted(most_requests.items())), experts_used
        longest = max(most_requests, default=0)
        # By position: the drafts that were right up to there, and those that were right there too.
        self._reached, self._accepted = [0.0] * longest, [0.0] * longest
        self._idle = 0

    def choose(self, requests: int, context: int) -> int:
        """For a pass of this many requests, which have `context` tokens in all."""
        allowed = [length for length, most in self._most_requests.items() if requests <= most]
        tokens = self._expected_tokens()
        best = max([0, *allowed], key=lambda n: tokens[n] / self._cost(requests, context, n))
        self._idle = 0 if best else (self._idle + 1) % _TRIAL_EVERY
        return allowed[0] if allowed and not best and not self._idle else best

    def observe(self, length: int, sampled_counts: Iterable[int]) -> None:
        """A pass with drafts of this length gave its requests these numbers of tokens."""
        ended_at = Counter(sampled_counts)
        reached = ended_at.total() - ended_at[0]
        kept = max(0.0, 1 - max(reached, _MIN_ROWS) / _MEMORY)
        for position in range(len(self._reached)):
            self._reached[position] *= kept
            self._accepted[position] *= kept
            if position < length:
                self._reached[position] += reached
                reached -= ended_at[position + 1]
                self._accepted[position] += reached

    def _expected_tokens(self) -> list[float]:
        """By length. A position that has not been tried is taken to be like the one before."""
        tokens, all_right, rate = [1.0], 1.0, 0.5
        for reached, accepted in zip(self._reached, self._accepted, strict=True):
            rate = (accepted + rate) / (reached + 1)
            all_right *= rate
            tokens.append(tokens[-1] + all_right)
        return tokens

    def _cost(self, requests: int, context: int, length: int) -> float:
        tokens, used = requests * (1 + length), self._experts_used
        experts_read = (1 - (1 - used) ** tokens) / used
        weights = _READING_WEIGHTS * (1 + _EXPERTS_SHARE * (experts_read - 1))
        return (
            max(weights, tokens) + _FIXED + _DRAFTING * bool(length) + context / _CONTEXT_PER_UNIT
        )
