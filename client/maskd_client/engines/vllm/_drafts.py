"""The scheduler's part in drafting: the number of positions, and where each request stands."""

from __future__ import annotations

from typing import Any

import numpy as np

from maskd_client._drafts import layout
from maskd_client._drafts.drafter import GUESS_CHANCE
from maskd_client._drafts.table import DraftTable
from maskd_client._step.token_log import TokenLog
from maskd_client._wire.layout import INVALID_TOKEN
from maskd_client.engines.vllm import _modes
from maskd_client.engines.vllm._constraint import Constraint, Status
from maskd_client.engines.vllm._lengths import MAX_TOKENS, Lengths

# For a request outside the state cache, a token that the look-up offers costs the daemon another
# step. So with more such requests than this, their drafts hold only what the daemon has foretold.
_MAX_UNCACHED_LOOK_UPS = 12


class Drafts:
    def __init__(self, scheduler: Any) -> None:
        config = scheduler.vllm_config
        self._scheduler, self._is_own = scheduler, _modes.has_own_method(config)
        # The most positions, and those of the pass that is scheduled next.
        self._most = self.length = scheduler.num_spec_tokens
        self._lengths = _lengths_for(config) if self._is_own else None
        self._table: DraftTable | None = None
        if self._lengths is not None:
            scheduler.dynamic_sd_lookup = None

    def schedule(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        """vLLM pads a request that arrives with one token to go, so that the pass stays even."""
        self._scheduler.num_spec_tokens = self.length
        try:
            return stock(*args, **kwargs)
        finally:
            self._scheduler.num_spec_tokens = self._most

    def plan_next(self, output: Any) -> None:
        """Has the pass that is being scheduled draft the right number of tokens for the next."""
        if self._lengths is not None and (requests := len(output.num_scheduled_tokens)):
            context = sum(output.scheduled_cached_reqs.num_computed_tokens)
            self.length = self._lengths.choose(requests, context)
            output.num_spec_tokens_to_schedule = self.length

    def observe(self, scheduled: Any, output: Any) -> None:
        if self._lengths is not None and scheduled.num_scheduled_tokens:
            drafts = scheduled.scheduled_spec_decode_tokens
            rows = zip(output.req_ids, output.sampled_token_ids or (), strict=False)
            counts = [len(sampled) for key, sampled in rows if key in drafts] if drafts else []
            self._lengths.observe(len(next(iter(drafts.values()), ())), counts)

    def for_slow_request(self, placeholders: list[int]) -> list[int]:
        """It gets empty positions, since a draft would need another step."""
        return [INVALID_TOKEN] * self.length if self._is_own and placeholders else []

    def briefing(self, constraints: dict[str, Constraint]) -> layout.Briefing | None:
        """For the requests that a pass is about to sample for, once their masks are known."""
        logs = {key: c.seq._log for key, c in constraints.items() if c.seq is not None}
        if not logs or not self.length:
            return None
        session = next(iter(logs.values())).session
        table = self._table = self._table or DraftTable(session.drafter, session.width)
        session.drafter.catch_up(session.cache.arrivals)
        writes = table.update({log.visited.graph: None for log in logs.values() if log.visited})
        places = np.zeros((len(logs), layout.place_words(self._most)), np.int32)
        uncached = {k for k, log in logs.items() if log.state is None and constraints[k].fetch}
        deaf = uncached if self._is_own and len(uncached) > _MAX_UNCACHED_LOOK_UPS else set()
        # Filling a column at once is much quicker than filling its cells.
        states, latest_keys = [0] * len(logs), [0] * len(logs)
        room = places.shape[1] - layout.HINT - 1
        for row, (key, log) in enumerate(logs.items()):
            constraint = constraints[key]
            if (status := constraint.status) is Status.SLOW:
                places[row, layout.DEAF] = self._is_own
            elif constraint.is_seeded:
                # Verifying a guess draws other random numbers than sampling does.
                if self._is_own:
                    _hint(places[row], constraint, constraint.span()[:room], [])
            elif status is not Status.WAITING:
                offset = len(log.tokens) - len(constraint.ahead)
                states[row], latest_keys[row] = _position(table, log, offset)
                if not states[row]:
                    places[row, layout.DEAF] = key in deaf
                    _hint(places[row], constraint, *constraint.outlook(room))
        places[:, layout.STATE], places[:, layout.KEY] = states, latest_keys
        return layout.Briefing(writes, list(logs), places)


def _position(table: DraftTable, log: TokenLog, offset: int) -> tuple[int, int]:
    """The address of the log's state at this offset, or 0, and its latest key."""
    if (visited := log.visited) is None or offset >= len(visited.states):
        return 0, 0
    address = table.address(visited.graph, visited.states[offset].id)
    has_keys = address and visited.graph.key_bits
    return address, visited.latest_key(log.tokens, offset) if has_keys else 0


def _hint(place: Any, constraint: Constraint, span: list[int], guess: list[int]) -> None:
    if span or guess:
        constraint.hint = span + guess
        bids = [layout.bid(token, layout.FORCED) for token in span]
        bids += [layout.bid(token, GUESS_CHANCE) for token in guess]
        place[layout.HINT : layout.HINT + len(bids)] = bids


def _lengths_for(config: Any) -> Lengths | None:
    """None if the length is fixed. No pass that only decodes may outgrow the largest CUDA graph."""
    from vllm.config.compilation import decode_cudagraph_capture_max_tokens

    if not (most := _modes.most_requests(config)):
        return None
    tokens = decode_cudagraph_capture_max_tokens(config.compilation_config) or MAX_TOKENS
    tokens, model = min(tokens, config.scheduler_config.max_num_batched_tokens), config.model_config
    used = (model.get_num_experts_per_tok() or 1) / model.get_num_experts() if model.is_moe else 1
    return Lengths({n: min(requests, tokens // (1 + n)) for n, requests in most.items()}, used)
