"""One sequence inside a worker: its matcher, its stop tokens and its forced spans."""

from __future__ import annotations

import copy
from functools import lru_cache

import numpy as np

from maskd.backends.base import Bitmask, Matcher, bitmask_of
from maskd.worker.messages import NOTHING, only
from maskd.worker.spans import CONTEXT_TOKENS, Splitter

_NO_SPAN: tuple[tuple[int, ...], int] = ((), 0)


class Cursor:
    """The span at a position depends on the log alone, never on how it was reached.

    A span is found once, where it starts, and followed from there. Finding it again at each
    token would split differently, and find nothing inside a multi-byte character.
    """

    def __init__(
        self, matcher: Matcher, splitter: Splitter | None, stop_tokens: frozenset[int], width: int
    ) -> None:
        self.tokens: list[int] = []
        self._matcher, self._splitter = matcher, splitter
        self._stop_tokens, self._width = stop_tokens, width
        self._stopped = False
        # For each length of the log: a span, and how much of it has been taken.
        self._spans = [self._find_span()]

    def fork(self) -> Cursor:
        twin = copy.copy(self)
        twin._matcher = self._matcher.fork()
        twin.tokens, twin._spans = self.tokens.copy(), self._spans.copy()
        return twin

    def push(self, token: int) -> bool:
        """Appends a token if the grammar allows it, even one that leaves the span."""
        if self._stopped or not 0 <= token < self._width:
            return False
        if token in self._stop_tokens:
            if not self._matcher.can_end():
                return False
            self._stopped = True
        elif not self._matcher.accept(token):
            return False
        self.tokens.append(token)
        span, taken = self._spans[-1]
        if taken < len(span) and span[taken] == token:
            self._spans.append((span, taken + 1))
        else:
            self._spans.append(_NO_SPAN if self._stopped else self._find_span())
        return True

    def push_sampled(self, token: int) -> bool:
        """Appends a token if the mask allows it."""
        span, taken = self._spans[-1]
        return (taken == len(span) or span[taken] == token) and self.push(token)

    def truncate(self, length: int) -> None:
        if length < len(self.tokens):
            if steps := len(self.tokens) - length - self._stopped:
                self._matcher.rollback(steps)
            self._stopped = False
            del self.tokens[length:], self._spans[length + 1 :]

    def span(self) -> tuple[int, ...]:
        span, taken = self._spans[-1]
        return span[taken:]

    def fill(self, mask: Bitmask) -> int | None:
        """Writes the next position's mask, or returns the code of one that needs no bytes."""
        if self._stopped:
            return NOTHING
        span, taken = self._spans[-1]
        if taken < len(span):
            return only(span[taken])
        self._matcher.fill(mask)
        stop, others = _stop_masks(self._stop_tokens, self._width)
        if self._matcher.can_end():
            mask |= stop
        else:
            mask &= others
        return None

    @property
    def stopped(self) -> bool:
        return self._stopped

    def _find_span(self) -> tuple[tuple[int, ...], int]:
        if self._splitter is None or not (forced := self._matcher.forced_bytes()):
            return _NO_SPAN
        tokens, length = self._splitter.split(self.tokens[-CONTEXT_TOKENS:], forced)
        # A stop token, or a special one that the grammar does not name, cuts the span short.
        allowed = 0
        for token in tokens:
            if token in self._stop_tokens or not self._matcher.accept(token):
                break
            allowed += 1
        if allowed == len(tokens) > length and self._must_end():
            length = allowed
        if allowed:
            self._matcher.rollback(allowed)
        return tokens[: min(length, allowed)], 0

    def _must_end(self) -> bool:
        if not self._matcher.can_end():
            return False
        others = _stop_masks(self._stop_tokens, self._width)[1]
        mask = np.empty_like(others)
        self._matcher.fill(mask)
        return not (mask & others).any()


@lru_cache(maxsize=256)
def _stop_masks(stop_tokens: frozenset[int], width: int) -> tuple[Bitmask, Bitmask]:
    is_stop = np.zeros(width, np.bool_)
    is_stop[list(stop_tokens)] = True
    return bitmask_of(is_stop), bitmask_of(~is_stop)
