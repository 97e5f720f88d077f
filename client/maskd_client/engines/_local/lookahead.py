"""Verifying a draft by sampling.

The model reads the whole draft in one pass, and its logits are used for as long as the sampled
tokens agree with it. Each token is still sampled under its own mask, so the distribution cannot
change.
"""

from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

from maskd_client import Sequence
from maskd_client._drafts.context import Context

Logits = TypeVar("Logits")


def propose(seq: Sequence | None, context: Context, output: list[int], limit: int) -> list[int]:
    """The grammar's likely tokens, and those that repeat the prompt or the output so far."""
    if seq is None or limit <= 0:
        return []
    context.update(output)
    return seq._log.propose(limit, context)


class Lookahead(Generic[Logits]):
    def __init__(self) -> None:
        self._draft: deque[int] = deque()
        # The logits for the output's next token, and then those after each draft token.
        self._logits: deque[Logits] = deque()

    @property
    def logits(self) -> Logits | None:
        return self._logits[0] if self._logits else None

    def fill(self, draft: list[int], logits: Iterable[Logits]) -> None:
        """Stores a pass's logits. They may cover only the start of the draft."""
        self._logits = deque(logits)
        self._draft = deque(draft[: len(self._logits) - 1])

    def take(self, token: int) -> bool:
        """Whether the model has read the output's next token already."""
        if self._logits and self._draft and self._draft[0] == token:
            self._draft.popleft()
            self._logits.popleft()
            return True
        self._logits.clear()
        return False

    def drop(self) -> int:
        """Discards the unused draft, and returns how many tokens the model must forget."""
        count = len(self._draft)
        self.fill([], ())
        return count
