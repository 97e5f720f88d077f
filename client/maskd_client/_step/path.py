"""Checking a draft against cached states with no step, and accepting it without a second walk."""

from __future__ import annotations

from typing import NamedTuple

from maskd_client import _metrics
from maskd_client._cache.states import State
from maskd_client._masks.mask import Mask, stop_only
from maskd_client._step.token_log import TokenLog


class Path(NamedTuple):
    """A draft's valid tokens, the log's state before each of them, and that after the last."""

    tokens: list[int]
    states: list[State]
    # One for each of the draft's positions, the first one included.
    masks: list[Mask]
    # The whole draft, if the path depends on nothing but that and its first state.
    draft: list[int] | None


def find(log: TokenLog, draft: list[int], last: Path | None) -> Path | None:
    """None if the daemon has to answer. Inside a string, the log's `last` path often recurs."""
    visited, offset = log.visited, len(log.tokens)
    state = None if log.pending else log.state or log.find_state()
    if state is None or visited is None or offset + len(draft) > log.session.cache.max_tokens:
        return None
    if last is not None and last.states[0] is state and last.draft == draft:
        _metrics.counts["state_cache_hits"] += 1
        return last
    states, plain_states, previous = [state], log.fast_states, log.tokens[-1] if offset else 0
    masks, stop_tokens, may_recur = [], log.settings.key.stop_tokens, True
    for token in draft:
        if (mask := state.mask) is None or not mask.allows(token) or token in stop_tokens:
            break
        if (state_id := state.edges.get(token)) is None:
            state_id = state.targets[state.classes[token]]
        following = plain_states.get(state_id)
        if following is None or not following.is_plain:
            may_recur = may_recur and following is not None and not following.by_context
            following = visited.after(state, previous, token, offset + len(states))
            if following is None or not visited.holds(following, offset + len(states)):
                return None
        masks.append(mask)
        states.append(state := following)
        previous = token
    none = stop_only(stop_tokens, log.session.width)
    masks += [state.mask or none] + [none] * (len(draft) - len(masks))
    _metrics.counts["state_cache_hits"] += 1
    return Path(draft[: len(states) - 1], states, masks, draft.copy() if may_recur else None)


def accept(log: TokenLog, path: Path, tokens: list[int]) -> list[int]:
    """Appends those tokens that follow the path, and returns the rest.

    The log must not have changed since the path was found.
    """
    count, forced, states = 0, 0, path.states
    for drafted, token in zip(path.tokens, tokens, strict=False):
        if drafted != token:
            break
        forced += states[count].span is not None
        count += 1
    log.tokens += tokens[:count]
    log.state_list += states[1 : count + 1]
    log.state = state = states[count]
    log.mask, log.mask_at, log.draft = state.mask, len(log.tokens), None
    _metrics.counts["span_tokens"] += forced
    return tokens[count:]
