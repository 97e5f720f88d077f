"""Drafts for speculative decoding: the forced span, then the structure that usually follows."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from maskd_client._cache.states import END, State
from maskd_client._cache.visited import Visited
from maskd_client._drafts.context import Context
from maskd_client._wire.layout import INVALID_TOKEN

# A draft ends before the chance that all of it is right falls below this, in percent.
LEAST_CHANCE = 35
# The chance that the daemon's guess at the layout is taken to have.
GUESS_CHANCE = 60
# The chance that a token is taken to have of ending a string.
_LEAVING_CHANCE = 25
# In place of a latest key: the counts of a state whatever key came last.
ANY_KEY = -1

# The counts of one state take about 500 bytes for each key.
_MAX_COUNTS = 1 << 15
_MAX_TOKENS_PER_STATE = 8
# Counts are halved at this total, so that they follow a change in the traffic.
_MAX_TOTAL = 256
# A copy on a device is rewritten only once a chance has moved by this many points.
_NOTABLE_CHANGE = 5
_MAX_CHANGES = 4096
_MAX_DEFERRED_LOGS = 256
_MAX_DEFERRED_TOKENS = 2048
# Learning from so many takes about two milliseconds. The rest waits for the next call.
_TOKENS_AT_ONCE = 200


class _NextTokens:
    """Counts the tokens that followed one state. `token` is the most frequent, with its `chance`.

    Tokens that the daemon does not list as learnable count only towards the total, so
    no user's text is learned. In a state that `loops`, as inside a string, the total would tell
    how long that text is. There they do not count at all, and the chance is kept low.
    """

    __slots__ = ("chance", "counts", "loops", "token", "total")

    def __init__(self, loops: bool) -> None:
        self.loops = loops
        self.counts: dict[int, float] = {}
        self.total, self.token, self.chance = 0.0, INVALID_TOKEN, 0

    def count(self, token: int | None) -> bool:
        """Returns whether `token` or `chance` changed."""
        if token is None and self.loops:
            return False
        counts, self.total, best = self.counts, self.total + 1, self.token
        if token is not None and (token in counts or len(counts) < _MAX_TOKENS_PER_STATE):
            counts[token] = counts.get(token, 0) + 1
            if counts[token] > counts.get(best, 0):
                best = token
        if self.total >= _MAX_TOTAL:
            kept = {t: n / 2 for t, n in list(counts.items()) if n > 1 or t == best}
            counts, self.counts, self.total = kept, kept, self.total / 2
        # The 0.25 keeps a single observation from giving certainty.
        share = counts.get(best, 0) / (self.total + 0.25)
        chance = round(share * (_LEAVING_CHANCE if self.loops else 100))
        if is_new := best != self.token or abs(chance - self.chance) >= _NOTABLE_CHANGE:
            self.token, self.chance = best, chance
        return is_new


class _Deferred(NamedTuple):
    visited: Visited
    tokens: list[int]
    start: int
    # The graph's count of arrivals when the log was last tried.
    tried_at: int


class Drafter:
    """Unlocked, since a finalizer may call `learn`. Threads occasionally lose a count."""

    def __init__(self) -> None:
        # By graph name and state id, and then by latest key. The oldest states are dropped first.
        self._next_tokens: dict[tuple[int, int], dict[int, _NextTokens]] = {}
        self._size = 0
        # The states whose likely tokens have changed, for a `DraftTable` to take out.
        self.changes: deque[tuple[int, int]] = deque(maxlen=_MAX_CHANGES)
        # Logs that ended before their states had arrived.
        self._deferred: deque[_Deferred] = deque(maxlen=_MAX_DEFERRED_LOGS)
        self._arrivals = 0

    def learn(self, visited: Visited, tokens: list[int], start: int) -> None:
        """Counts the log's tokens from offset `start` on."""
        if (start := self._count(visited, tokens, start)) < min(len(tokens), _MAX_DEFERRED_TOKENS):
            self._deferred.append(
                _Deferred(visited.copy(), tokens[:_MAX_DEFERRED_TOKENS], start, -1)
            )

    def catch_up(self, arrivals: int) -> None:
        """Learns from the deferred logs, if `StateCache.arrivals` says that new states came."""
        if arrivals == self._arrivals:
            return
        budget = _TOKENS_AT_ONCE
        for _ in range(len(self._deferred)):
            try:
                visited, tokens, start, tried_at = deferred = self._deferred.popleft()
            except IndexError:
                break
            # This runs on the engine's thread, so a log is tried only when its own graph has grown.
            if (now := visited.graph.arrivals) != tried_at:
                visited.follow(tokens, len(tokens), may_ask=False)
                deferred = _Deferred(visited, tokens, self._count(visited, tokens, start), now)
            if deferred.start < len(tokens) and not visited.graph.dropped:
                self._deferred.append(deferred)
            if (budget := budget - (deferred.start - start)) < 0:
                return
        self._arrivals = arrivals

    def likely(self, graph_name: int, state_id: int) -> dict[int, tuple[int, int]]:
        """By latest key, the state's likeliest token and its chance in percent."""
        by_key = self._next_tokens.get((graph_name, state_id), {})
        return {key: (seen.token, seen.chance) for key, seen in list(by_key.items())}

    def draft(
        self,
        visited: Visited,
        state: State,
        tokens: list[int],
        limit: int,
        context: Context | None,
        least_chance: float,
    ) -> list[int]:
        """At most `limit` draft tokens for the log `tokens`, which ends in `state`."""
        draft: list[int] = []
        name, chance, offset = visited.graph.name, 100.0, len(tokens)
        has_budget, key = (
            visited.settings.max_tokens != math.inf,
            visited.latest_key(tokens, offset),
        )
        # The rest of the daemon's latest guess, as far as the draft has followed it.
        guess: Sequence[int] = ()
        while len(draft) < limit:
            guess, needed = state.guess or guess, 100 * least_chance / chance
            if state.span is not None:
                token, own = state.span[state.taken], 100
            elif state.structure and (by_key := self._next_tokens.get((name, state.id))):
                seen = by_key.get(key) or by_key[ANY_KEY]
                token, own = seen.token, seen.chance
            else:
                token, own = (guess[0], 100) if guess else (INVALID_TOKEN, 0)
            if state.keys is not None and state.mask is not None and not state.mask.allows(token):
                own = 0
            if context is not None and own < 100:
                repeated, its_own = context.next_token(draft, max(needed, own + 1))
                if its_own and (state.mask is None or state.mask.allows(repeated)):
                    token, own = repeated, its_own
            if own < needed:
                break
            chance, key = chance * own / 100, state.named.get(token, key)
            guess = guess[1:] if guess and guess[0] == token else ()
            following = None if has_budget else visited.graph.states.get(state.edges.get(token, 0))
            if following is None or not following.is_plain:
                previous = (draft or tokens or [0])[-1]
                following = visited.after(state, previous, token, offset + len(draft) + 1)
            draft.append(token)
            if following is None or following is END:
                return [*draft, *guess][:limit]
            state = following
        return draft

    def _count(self, visited: Visited, tokens: list[int], start: int) -> int:
        """Returns the offset from which the log is still uncounted, for want of its states."""
        known, name, key = (
            len(visited.states),
            visited.graph.name,
            visited.latest_key(tokens, start),
        )
        by_state = self._next_tokens
        for state, token in zip(visited.states[start:], tokens[start:], strict=False):
            if state.structure:
                if (by_key := by_state.get(where := (name, state.id))) is None:
                    by_key = by_state[where] = {ANY_KEY: _NextTokens(state.id in state.targets)}
                    self._size += 1
                learnable = token if token in state.structure else None
                is_new = by_key[ANY_KEY].count(learnable)
                if state.in_keyed_object:
                    if (seen := by_key.get(key)) is None:
                        seen = by_key[key] = _NextTokens(by_key[ANY_KEY].loops)
                        self._size += 1
                    is_new |= seen.count(learnable)
                if is_new:
                    self.changes.append(where)
            key = state.named.get(token, key)
        if self._size > _MAX_COUNTS:
            self._next_tokens = dict(list(by_state.items())[len(by_state) // 4 + 1 :])
            self._size = sum(map(len, list(self._next_tokens.values())))
        return max(start, known)
