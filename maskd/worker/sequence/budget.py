"""A sequence with a token budget: it is steered to end within `max_tokens`."""

from __future__ import annotations

from typing import Self

import numpy as np

from maskd.automaton.tokens.guide import Guide
from maskd.backends.base import Matcher
from maskd.tokens.spelling import Speller
from maskd.tokens.splitter import Splitter
from maskd.tokens.vocab import Bitmask
from maskd.worker.sequence.cursor import Cursor, Span
from maskd.worker.sequence.history import History
from maskd.worker.sequence.holding import Holder


class BudgetCursor(Cursor):
    """Allows a token only if the shortest ending after it, and a stop token, still fit.

    The first token of that ending always fits in turn, so no mask is ever empty.
    """

    def __init__(
        self,
        matcher: Matcher,
        splitter: Splitter | None,
        holder: Holder | None,
        stop_tokens: frozenset[int],
        width: int,
        start: list[int],
        *,
        max_tokens: int,
        guide: Guide,
        speller: Speller,
    ) -> None:
        self._max_tokens, self._guide, self._speller = max_tokens, guide, speller
        self._states = History(guide.start, guide.after_token)
        super().__init__(matcher, splitter, holder, stop_tokens, width, start)

    def fork(self) -> Self:
        twin = super().fork()
        twin._states = self._states.copy()
        return twin

    def push(self, token: int) -> bool:
        fits = token in self._stop_tokens or (
            not self.stopped and self._fitting_prefix((token,)) == 1
        )
        return fits and super().push(token)

    def push_early(self, token: int) -> bool:
        """Each token has to fit the budget, and so does each span."""
        return self.push(token)

    def truncate(self, length: int) -> None:
        super().truncate(length)
        self._states.truncate(length)

    def mask_code(self) -> int | None:
        self.steered = False
        return super().mask_code()

    def _allowed(self) -> bytes:
        raw, room, self.steered = super()._allowed(), self._room(), False
        if room >= self._guide.longest_ending:
            return raw
        state = self._states.at(self.tokens)
        if room >= self._guide.reach(state, self._speller):
            return raw
        live, longest = self._guide.survey(state)
        mask: Bitmask = np.frombuffer(raw, np.int32, len(live)) & live
        if room < longest:
            fitting = self._guide.fitting(state, room, self._speller)
            self.steered = bool(self.finish((mask & ~fitting).tobytes(), False).any())
            mask &= fitting
        return mask.tobytes()

    def _room(self) -> int:
        """How many tokens may follow the next one, not counting the stop token."""
        return self._max_tokens - len(self.tokens) - 2

    def _fitting_prefix(self, tokens: tuple[int, ...]) -> int:
        room = self._room()
        if room - len(tokens) >= self._guide.longest_ending:
            return len(tokens)
        state, guide = self._states.at(self.tokens), self._guide
        for count, token in enumerate(tokens):
            is_roomy = room - count >= guide.reach(state, self._speller)
            state = guide.after_token(state, token)
            if not state or not (is_roomy or guide.fits(state, room - count, self._speller)):
                return count
        return len(tokens)

    def _find_span(self) -> Span:
        """Shortens the span if the tokenizer's split of it would not fit the token budget."""
        span = super()._find_span()
        if span.tokens and (count := self._fitting_prefix(span.tokens)) < len(span.tokens):
            self._matcher.rollback(len(span.tokens) - count)
            span, self._ahead = Span(span.tokens[:count]), count
        return span
