"""What `generate` returns for one output."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal

from maskd_client import Client, MaskdError, Pressure, Reasoning

# Called with an output's index, its new tokens, and whether they were forced.
OnTokens = Callable[[int, list[int], bool], None]


@dataclass
class Result:
    """The text is valid if `finish_reason` is "stop", or if it was `steered`.

    "length" means that a limit or a stopping criterion cut it short, or that it was steered.
    """

    text: str = ""
    # Includes the reasoning and the stop token, which `text` leaves out.
    tokens: list[int] = field(default_factory=list)
    # Passes of the model until this output ended, the prompt's included.
    forward_passes: int = 0
    forced_tokens: int = 0
    finish_reason: Literal["stop", "length", "error"] = "length"
    error: MaskdError | None = None
    # On request: the model's own log-probability of each token, before any mask or processor.
    logprobs: list[float] | None = None
    # The text before the reasoning marker.
    reasoning: str = ""
    # True if the output is complete, but the token limit narrowed its choices.
    steered: bool = False
    # Only with `pressure=True`: one entry for each token.
    pressure: list[Pressure] | None = None
    # On request: for each token, the likeliest that its mask allowed, normalised over all of those.
    top_logprobs: list[dict[int, float]] | None = field(default=None, kw_only=True)

    @property
    def removed_mass(self) -> float | None:
        """The probability that the masks removed, summed over the tokens."""
        return None if self.pressure is None else sum(p.removed for p in self.pressure)

    @property
    def log_allowed(self) -> float | None:
        """The log of the probability that the masks allowed, summed over the tokens.

        It is 0 if the grammar never constrained the model.
        """
        return None if self.pressure is None else sum(p.log_allowed for p in self.pressure)


# Called with an output's index and its result, as soon as it has ended.
OnResult = Callable[[int, Result], None]


def complete(
    result: Result, client: Client, stop_tokens: Collection[int], reasoning: Reasoning | None
) -> Result:
    """Fills in the fields that are derived from the result's tokens."""
    vocabulary = client.vocabulary
    # An unconstrained output can sample a padding id, which has no text.
    tokens = [t for t in result.tokens if t not in stop_tokens and t < len(vocabulary.tokens)]
    texts = reasoning.split(vocabulary, tokens) if reasoning else (b"", vocabulary.decode(tokens))
    result.reasoning, result.text = (text.decode(errors="replace") for text in texts)
    result.steered &= result.finish_reason == "stop"
    if result.steered:
        result.finish_reason = "length"
    return result
