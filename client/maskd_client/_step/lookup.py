"""The part of a step that the state cache answers, with no message and no wait."""

from __future__ import annotations

from maskd_client import _metrics
from maskd_client._cache.state_cache import StateCache
from maskd_client._cache.states import State
from maskd_client._masks.mask import Mask
from maskd_client._step.token_log import Drafted, TokenLog, Tree
from maskd_client._wire.layout import INVALID_TOKEN


class Lookup:
    """Holds its results by batch index. The indexes in `missed` must go to the daemon."""

    __slots__ = ("_cache", "_jumps", "drafted", "masks", "missed", "spans")

    def __init__(
        self,
        cache: StateCache,
        logs: list[TokenLog | None],
        step: object,
        jump: bool,
        caps: list[int] | None,
        drafts: list[Tree] | None,
    ) -> None:
        self._cache = cache
        # None where the daemon will answer, or where there is no sequence or it has finished.
        self.masks: list[Mask | None] = []
        self.spans: dict[int, list[int]] = {}
        # The mask after each draft token, and how many of those are valid.
        self.drafted: dict[int, tuple[list[Mask | None], int]] = {}
        self.missed: list[int] = []
        self._jumps: list[tuple[TokenLog, list[int], list[State]]] = []
        masks, limit, others = self.masks, cache.max_tokens, 0
        for log in logs:
            if log is None:
                others += 1
                masks.append(None)
                continue
            log.last_step, state = step, log.state or log.find_state()
            if state is not None and (length := len(log.tokens)) <= limit:
                log.mask, log.mask_at, log.draft = state.mask, length, None
                if state.span is not None:
                    state = self._take_span(log, state, jump, caps)
                if drafts and state is not None and drafts[len(masks)].tokens:
                    state = self._check_draft(log, state, drafts[len(masks)])
                if state is not None:
                    masks.append(state.mask)
                    continue
            if log.stopped or log.error is not None:
                others += 1
            else:
                self.missed.append(len(masks))
            masks.append(None)
        _metrics.counts["state_cache_hits"] += len(logs) - others - len(self.missed)
        if self.missed:
            _metrics.count("state_cache_misses", len(self.missed))

    def leave_out_slow(self, logs: list[TokenLog | None]) -> list[int]:
        """Removes the logs that are known to be slow from `missed`, and returns their indexes."""
        slow = [index for index in self.missed if (log := logs[index]) and log.is_slow]
        if slow:
            self.missed = sorted(set(self.missed).difference(slow))
        return slow

    def log_spans(self) -> None:
        """Appends the forced spans. As on a miss, logs change only when the step is waited for."""
        if self._jumps:
            with self._cache.lock:
                for log, span, states in self._jumps:
                    if not log.closed:
                        log.tokens += span
                        log.state_list += states
                        log.state, log.mask = states[-1], states[-1].mask
                        log.mask_at = len(log.tokens)
                        _metrics.counts["span_tokens"] += len(span)
                    log.pending = None
                self._jumps = []

    def _take_span(
        self, log: TokenLog, state: State, jump: bool, caps: list[int] | None
    ) -> State | None:
        """Records the span. Returns the state that gives the mask, or None for a miss."""
        index, start = len(self.masks), state.taken
        assert state.span is not None
        span = state.span[start : start + caps[index]] if caps else state.span[start:]
        if jump and span:
            states, fast_states, offset = list[State](), log.fast_states, len(log.tokens)
            for token in span:
                following = fast_states.get(state.edges[token])
                if following is None or not following.is_plain:
                    assert log.visited is not None
                    # No state inside a span or at its end depends on the previous token.
                    at = offset + len(states) + 1
                    following = log.visited.after(state, INVALID_TOKEN, token, at)
                    if following is None or following.uncacheable:
                        return None
                states.append(state := following)
            self._jumps.append((log, span, states))
            log.state, log.mask, log.pending = None, None, self.log_spans
        self.spans[index] = span
        return state

    def _check_draft(self, log: TokenLog, first: State, draft: Tree) -> State | None:
        """Returns `first` if every valid draft token leads to a cached state, and else None."""
        visited, length = log.visited, len(log.tokens)
        if visited is None or len(draft.tokens) > self._cache.max_draft_tokens:
            return None
        # By draft node: the state after it, its token, and that state's offset. The log's end comes
        # last, so that ROOT indexes it.
        reached: list[tuple[State, int, int] | None] = [None] * len(draft.tokens)
        reached.append((first, log.tokens[-1] if length else 0, length))
        for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True)):
            if (before := reached[parent]) is None:
                continue
            state, last, offset = before
            if state.mask is None or not state.mask.allows(token):
                continue
            following = visited.after(state, last, token, offset + 1)
            if following is None or not visited.holds(following, offset + 1):
                visited.ask_ahead(log.tokens, _path(draft, node))
                return None
            reached[node] = following, token, offset + 1
        masks = [found and found[0].mask for found in reached[:-1]]
        reached[-1] = None
        self.drafted[len(self.masks)] = masks, reached.index(None)
        log.draft = Drafted(draft, masks, set())
        return first


def _path(draft: Tree, node: int) -> list[int]:
    tokens = []
    while node >= 0:
        tokens.append(draft.tokens[node])
        node = draft.parents[node]
    return tokens[::-1]
