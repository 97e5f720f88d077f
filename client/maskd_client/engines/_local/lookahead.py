"""Verifying a draft by sampling: the model reads it, and its logits last while the output agrees.

Each token is still sampled in turn under its own mask, so the distribution cannot change.
"""

from collections import deque
from collections.abc import Iterable
from typing import Generic, TypeVar

Logits = TypeVar("Logits")


class Lookahead(Generic[Logits]):
    def __init__(self) -> None:
        self._draft: deque[int] = deque()
        # For the output's next token, and then for the one after each draft token.
        self._logits: deque[Logits] = deque()

    @property
    def logits(self) -> Logits | None:
        return self._logits[0] if self._logits else None

    def fill(self, draft: list[int], logits: Iterable[Logits]) -> None:
        """After a pass over the output, and as much of the draft as there are logits after."""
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
        """Before another pass: how many of the last tokens that it read the model must forget."""
        count = len(self._draft)
        self.fill([], ())
        return count
