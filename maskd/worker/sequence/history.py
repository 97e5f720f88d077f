"""A follower's states along a token log, of which few are kept."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Generic, Self, TypeVar

S = TypeVar("S")

# States are kept for so many of the latest tokens, and for one in so many before those.
_KEPT = 64


class History(Generic[S]):
    def __init__(self, start: S, after: Callable[[S, int], S]) -> None:
        # By the count of tokens, in rising order.
        self._states, self._after = {0: start}, after

    def at(self, tokens: Sequence[int]) -> S:
        """The state after all of these tokens, which begin with those that it has seen."""
        known = next(reversed(self._states))
        state = self._states[known]
        for count in range(known + 1, len(tokens) + 1):
            state = self._states[count] = self._after(state, tokens[count - 1])
            if count % _KEPT:
                self._states.pop(count - _KEPT, None)
        return state

    def truncate(self, length: int) -> None:
        while next(reversed(self._states)) > length:
            self._states.popitem()

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._states = self._states.copy()
        return twin
