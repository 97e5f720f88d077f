"""A sequence that reasons unconstrained until a marker, and follows its grammar after it."""

from __future__ import annotations

import copy
from collections.abc import Hashable

import numpy as np

from maskd.tokens.spacing import OUTSIDE, Spacing
from maskd.tokens.vocab import Bitmask
from maskd.worker.messages import only_token
from maskd.worker.sequence.answers import Answers, Budget
from maskd.worker.sequence.cursor import Cursor
from maskd.worker.sequence.marker import Marker


class ReasoningCursor:
    """Has the methods of Cursor. No matcher exists until the marker has ended."""

    def __init__(
        self,
        marker: Marker,
        answers: Answers,
        budget: Budget | None,
        reasoning_budget: float,
        room: float,
    ) -> None:
        """The marker is forced after `reasoning_budget` tokens or `room` tokens, whichever is less.

        `room` is the most reasoning after which an answer still fits the token budget.
        """
        self.tokens: list[int] = []
        self._marker, self._answers, self._budget = marker, answers, budget
        self._forced_at, self._lacks_room = min(reasoning_budget, room), room < reasoning_budget
        # The progress through the marker for each length of the log, until the marker ends.
        self._progress = [b""]
        self._answer: Cursor | None = None

    @property
    def stopped(self) -> bool:
        return self._answer is not None and self._answer.stopped

    @property
    def steered(self) -> bool:
        was_cut_short = self._lacks_room and len(self._progress) > self._forced_at
        return was_cut_short or (self._answer is not None and self._answer.steered)

    @property
    def bans(self) -> Hashable:
        return None if self._answer is None else self._answer.bans

    def answer(self) -> list[int]:
        return [] if self._answer is None else self._answer.answer()

    def fork(self) -> ReasoningCursor:
        twin = copy.copy(self)
        twin.tokens, twin._progress = self.tokens.copy(), self._progress.copy()
        twin._answer = self._answer and self._answer.fork()
        return twin

    def push(self, token: int) -> bool:
        if not (self._push_reasoning(token) if self._answer is None else self._answer.push(token)):
            return False
        self.tokens.append(token)
        return True

    push_early = push

    def push_sampled(self, token: int) -> bool:
        return self.span()[:1] in ((), (token,)) and self.push(token)

    def skip(self, count: int) -> None:
        for token in self.span()[:count]:
            self.push(token)

    def truncate(self, length: int) -> None:
        if length < len(self._progress):
            self._answer = None
            del self._progress[length + 1 :]
        elif self._answer is not None:
            dropped = len(self.tokens) - length
            self._answer.truncate(len(self._answer.tokens) - dropped)
        del self.tokens[length:]

    def span(self) -> tuple[int, ...]:
        if self._answer is not None:
            return self._answer.span()
        if len(self.tokens) < self._forced_at:
            return ()
        return self._marker.remaining(self._progress[-1])

    def guess(self) -> tuple[int, ...]:
        return () if self._answer is None else self._answer.guess()

    @property
    def spacing(self) -> Spacing:
        return OUTSIDE if self._answer is None else self._answer.spacing

    def span_depends_on_context(self) -> bool:
        return self._answer is not None and self._answer.span_depends_on_context()

    def mask_depends_on_key(self) -> bool:
        return self._answer is not None and self._answer.mask_depends_on_key()

    def mask_code(self) -> int | None:
        if self._answer is not None:
            return self._answer.mask_code()
        return only_token(span[0]) if (span := self.span()) else None

    def raw_mask(self) -> tuple[bytes, bool]:
        if self._answer is not None:
            return self._answer.raw_mask()
        used = len(self.tokens) + 1
        return self._answers.free_mask(self._marker, self._progress[-1], self._budget, used), False

    def finish(self, raw: bytes, can_end: bool) -> Bitmask:
        if self._answer is not None:
            return self._answer.finish(raw, can_end)
        return np.frombuffer(raw, np.int32)

    def _push_reasoning(self, token: int) -> bool:
        if not self._marker.is_free(token) or self.span()[:1] not in ((), (token,)):
            return False
        progress, rest = self._marker.advance(self._progress[-1], token)
        if rest is None:
            self._progress.append(progress)
            return True
        used = len(self.tokens) + 1
        self._answer = self._answers.begin(self._marker.stop_tokens, self._budget, used, rest)
        return self._answer is not None
