"""Drafts: the forced span, and then the structure that has usually followed in each state."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from maskd_client._masks.states import END, State
from maskd_client._transport.trail import Trail

# A draft ends before the chance that all of it is right falls below this.
_MIN_CHANCE = 0.35

# Each takes about 500 bytes.
_MAX_HABITS = 1 << 15
_MAX_TOKENS_PER_HABIT = 8
# Counts are halved at this total, so that they follow a change in the traffic.
_MAX_TOTAL = 256
_MAX_UNREAD_LOGS = 256
_MAX_UNREAD_TOKENS = 2048


class _Habit:
    """What came next in one state. Only structure is counted by token."""

    __slots__ = ("counts", "share", "token", "total")

    def __init__(self) -> None:
        self.counts: dict[int, float] = {}
        self.total, self.token, self.share = 0.0, -1, 0.0

    def count(self, token: int | None) -> None:
        counts, self.total = self.counts, self.total + 1
        if token is not None and (token in counts or len(counts) < _MAX_TOKENS_PER_HABIT):
            counts[token] = counts.get(token, 0) + 1
            if counts[token] > counts.get(self.token, 0):
                self.token = token
        if self.total >= _MAX_TOTAL:
            kept = {t: n / 2 for t, n in list(counts.items()) if n > 1 or t == self.token}
            counts, self.counts, self.total = kept, kept, self.total / 2
        # One sighting is not yet a certainty.
        self.share = counts.get(self.token, 0) / (self.total + 0.25)


class _Unread(NamedTuple):
    trail: Trail
    tokens: list[int]
    start: int


class Drafter:
    """It takes no lock, since a finalizer may call `learn`. Threads may rarely lose a count."""

    def __init__(self) -> None:
        # By tenant, graph and state. The oldest are dropped first.
        self._habits: dict[tuple[str, int, int], _Habit] = {}
        # Logs that ended before their states had arrived.
        self._unread: deque[_Unread] = deque(maxlen=_MAX_UNREAD_LOGS)
        self._arrivals = 0

    def learn(self, trail: Trail, tokens: list[int], start: int) -> None:
        """From the log's tokens after its first `start`."""
        known, tenant, name = len(trail.states), trail.terms.tenant, trail.graph.name
        habits = self._habits
        for state, token in zip(trail.states[start:], tokens[start:], strict=False):
            if state.structure:
                if (habit := habits.get(key := (tenant, name, state.number))) is None:
                    habit = habits[key] = _Habit()
                habit.count(token if token in state.structure else None)
        if len(habits) > _MAX_HABITS:
            self._habits = dict(list(habits.items())[_MAX_HABITS // 4 :])
        if (start := max(start, known)) < min(len(tokens), _MAX_UNREAD_TOKENS):
            self._unread.append(_Unread(trail.copy(), tokens[:_MAX_UNREAD_TOKENS], start))

    def catch_up(self, arrivals: int) -> None:
        """`arrivals` counts the times that the cache has got states."""
        if arrivals != self._arrivals:
            self._arrivals = arrivals
            for _ in range(len(self._unread)):
                try:
                    trail, tokens, start = self._unread.popleft()
                except IndexError:
                    return
                trail.follow(tokens, len(tokens), may_ask=False)
                self.learn(trail, tokens, start)

    def draft(self, trail: Trail, state: State, tokens: list[int], limit: int) -> list[int]:
        """For a log in this state."""
        draft: list[int] = []
        terms, name, chance, offset = trail.terms, trail.graph.name, 1.0, len(tokens)
        has_budget = terms.max_tokens != math.inf
        while len(draft) < limit:
            if state.span is not None:
                token = state.span[state.taken]
            elif state.structure and (
                habit := self._habits.get((terms.tenant, name, state.number))
            ):
                if (chance := chance * habit.share) < _MIN_CHANCE:
                    break
                token = habit.token
            else:
                break
            following = None if has_budget else trail.graph.states.get(state.edges.get(token, 0))
            if following is None or not following.is_plain:
                context = [*(draft[-1:] or tokens[-1:]), token]
                following = trail.after(state, context, offset + len(draft) + 1)
            draft.append(token)
            if following is None or following is END:
                break
            state = following
        return draft
