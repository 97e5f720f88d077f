"""What `maskd.generate` gives back."""

from dataclasses import dataclass
from typing import Any

from maskd_client import ValidationFailed
from maskd_client.engines._local import result as engine


@dataclass
class Result(engine.Result):
    """An engine's result, with the output as a value. That is None if `error` is set."""

    value: Any = None
    # How often the model was asked. The other fields are of the last time.
    attempts: int = 1
    # With `confidence=True`: the probability of each field's value, by a path such as "tags.0".
    confidence: dict[str, float] | None = None
    # The same for each option of each field that lists its values.
    choices: dict[str, dict[Any, float]] | None = None

    @property
    def _is_complete(self) -> bool:
        return self.error is None and (self.finish_reason == "stop" or self.steered)


class Incomplete(ValidationFailed):
    """The output reached its token limit."""

    @property
    def fact(self) -> str:
        return f"the output is incomplete after {self.args[0]} tokens"

    def __str__(self) -> str:
        return f"{self.fact}; raise max_tokens, or pass steer=True"


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during `generate`. `results` has one for each prompt, in order.

    Those that had not ended have an `error`.
    """

    results: list[Result]
