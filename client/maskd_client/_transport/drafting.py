"""Drafts for speculative decoding: the forced span, then the structure that usually follows."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from maskd_client._masks.states import END, State
from maskd_client._transport.trail import Trail
from maskd_client._wire.layout import INVALID_TOKEN

# A draft ends before the chance that all of it is right falls below this.
_MIN_CHANCE = 0.35

# The counts of one state take about 500 bytes.
_MAX_STATES = 1 << 15
_MAX_TOKENS_PER_STATE = 8
# Counts are halved at this total, so that they follow a change in the traffic.
_MAX_TOTAL = 256
_MAX_DEFERRED_LOGS = 256
_MAX_DEFERRED_TOKENS = 2048


class _NextTokens:
    """Counts the tokens that followed one state. `token` is the most frequent, with its `share`.

    Tokens that the daemon does not list as learnable count only towards the total, so
    no user's text is learned.
    """

    __slots__ = ("counts", "share", "token", "total")

    def __init__(self) -> None:
        self.counts: dict[int, float] = {}
        self.total, self.token, self.share = 0.0, INVALID_TOKEN, 0.0

    def count(self, token: int | None) -> None:
        counts, self.total = self.counts, self.total + 1
        if token is not None and (token in counts or len(counts) < _MAX_TOKENS_PER_STATE):
            counts[token] = counts.get(token, 0) + 1
            if counts[token] > counts.get(self.token, 0):
                self.token = token
        if self.total >= _MAX_TOTAL:
            kept = {t: n / 2 for t, n in list(counts.items()) if n > 1 or t == self.token}
            counts, self.counts, self.total = kept, kept, self.total / 2
        # The 0.25 keeps a single observation from giving a share of 1.
        self.share = counts.get(self.token, 0) / (self.total + 0.25)


class _Deferred(NamedTuple):
    trail: Trail
    tokens: list[int]
    start: int
    # The graph's count of arrivals when the log was last tried.
    tried_at: int


class Drafter:
    """Unlocked, since a finalizer may call `learn`. Threads occasionally lose a count."""

    def __init__(self) -> None:
        # Keyed by graph name, state id and latest key. The oldest are dropped first.
        self._next_tokens: dict[tuple[int, int, int], _NextTokens] = {}
        # Logs that ended before their states had arrived.
        self._deferred: deque[_Deferred] = deque(maxlen=_MAX_DEFERRED_LOGS)
        self._arrivals = 0

    def learn(self, trail: Trail, tokens: list[int], start: int) -> None:
        """Counts the log's tokens from offset `start` on."""
        if (start := self._count(trail, tokens, start)) < min(len(tokens), _MAX_DEFERRED_TOKENS):
            self._deferred.append(_Deferred(trail.copy(), tokens[:_MAX_DEFERRED_TOKENS], start, -1))

    def catch_up(self, arrivals: int) -> None:
        """Learns from the deferred logs, if `StateCache.arrivals` says that new states came."""
        if arrivals == self._arrivals:
            return
        self._arrivals = arrivals
        for _ in range(len(self._deferred)):
            try:
                trail, tokens, start, tried_at = deferred = self._deferred.popleft()
            except IndexError:
                return
            # This runs on the engine's thread, so a log is tried only when its own graph has grown.
            if (now := trail.graph.arrivals) != tried_at:
                trail.follow(tokens, len(tokens), may_ask=False)
                deferred = _Deferred(trail, tokens, self._count(trail, tokens, start), now)
            if deferred.start < len(tokens) and not trail.graph.dropped:
                self._deferred.append(deferred)

    def draft(self, trail: Trail, state: State, tokens: list[int], limit: int) -> list[int]:
        """At most `limit` draft tokens for the log `tokens`, which ends in `state`."""
        draft: list[int] = []
        settings, name, chance, offset = trail.settings, trail.graph.name, 1.0, len(tokens)
        has_budget = settings.max_tokens != math.inf
        # The rest of the daemon's latest guess, as far as the draft has followed it.
        guess: Sequence[int] = ()
        while len(draft) < limit:
            guess = state.guess or guess
            if state.span is not None:
                token = state.span[state.taken]
            elif state.structure and (
                seen := self._next_tokens.get((name, state.id, _latest_key(state)))
            ):
                if (chance := chance * seen.share) < _MIN_CHANCE:
                    break
                token = seen.token
            elif guess:
                token = guess[0]
            else:
                break
            if state.keys is not None and state.mask is not None and not state.mask.allows(token):
                break
            guess = guess[1:] if guess and guess[0] == token else ()
            following = None if has_budget else trail.graph.states.get(state.edges.get(token, 0))
            if following is None or not following.is_plain:
                context = [*(draft[-1:] or tokens[-1:]), token]
                following = trail.after(state, context, offset + len(draft) + 1)
            draft.append(token)
            if following is None or following is END:
                return [*draft, *guess][:limit]
            state = following
        return draft

    def _count(self, trail: Trail, tokens: list[int], start: int) -> int:
        """Returns the offset from which the log is still uncounted, for want of its states."""
        known, name = len(trail.states), trail.graph.name
        by_state = self._next_tokens
        for state, token in zip(trail.states[start:], tokens[start:], strict=False):
            if state.structure:
                if (seen := by_state.get(key := (name, state.id, _latest_key(state)))) is None:
                    seen = by_state[key] = _NextTokens()
                seen.count(token if token in state.structure else None)
        if len(by_state) > _MAX_STATES:
            self._next_tokens = dict(list(by_state.items())[_MAX_STATES // 4 :])
        return max(start, known)


def _latest_key(state: State) -> int:
    """A state does not say which optional key came last, and that is what foretells the next."""
    return state.keys.open.latest if state.keys is not None and state.keys.open is not None else 0
