"""What `generate` returns for one output."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from maskd_client import MaskdError

# Called with an output's index, its new tokens, and whether they were forced.
OnTokens = Callable[[int, list[int], bool], None]


@dataclass
class Result:
    """The text is valid if `finish_reason` is "stop".

    "length" means that a limit or a stopping criterion cut it short.
    """

    text: str = ""
    # With the stop token, which the text leaves out.
    tokens: list[int] = field(default_factory=list)
    # Passes of the model until this output ended, the prompt's included.
    forward_passes: int = 0
    forced_tokens: int = 0
    finish_reason: Literal["stop", "length", "error"] = "length"
    error: MaskdError | None = None
    # On request: the model's own log-probability of each token, before any mask or processor.
    logprobs: list[float] | None = None
