"""Choosing each request's draft: its forced span, and the structure that usually follows."""

from __future__ import annotations

from typing import Any

from vllm.logger import init_logger

from maskd_client._transport.drafting import MIN_CHANCE
from maskd_client._transport.trail import common_prefix
from maskd_client.engines.vllm import _speculation, _worker
from maskd_client.engines.vllm._constraint import Constraint

log = init_logger("vllm.maskd")

# Up to this many requests, waiting for a pass's tokens costs less than drafting without them.
_MAX_WAITING_REQUESTS = 20
# In a larger batch a draft token costs about what a sampled one does, so only spans are drafted.
_MAX_GUESSING_REQUESTS = 128


class Drafts:
    def __init__(self, scheduler: Any, answering: dict[str, Constraint], wanted: bool) -> None:
        config = scheduler.vllm_config
        self._scheduler, self._answering = scheduler, answering
        # No drafter of the engine's own is configured.
        self.alone = _speculation.is_on(config)
        self.on = wanted and (self.alone or _can_share(config))
        self._limit, self._passes_under_way = scheduler.num_spec_tokens, 0
        self._chosen: set[str] = set()
        # The drafts of the last pass scheduled.
        self._in_flight: dict[str, list[int]] = {}
        if self.alone:
            # Otherwise every request would get empty draft positions.
            scheduler.dynamic_sd_lookup = [0] * len(scheduler.dynamic_sd_lookup)

    def are_worth_a_wait(self) -> bool:
        """Whether the next pass should be scheduled only once the one under way has ended.

        The end of a string cannot be foreseen, so otherwise each costs a pass with no draft.
        """
        running = len(self._scheduler.running)
        return (
            self._passes_under_way > 0
            and self.alone
            and 0 < running <= min(_MAX_WAITING_REQUESTS, len(self._answering) * 5 // 4)
        )

    def choose(self) -> None:
        """Before a pass is scheduled."""
        running, limit, self._chosen = self._scheduler.running, self._limit, set()
        constraints = [c for c in self._answering.values() if c.fetch is not None]
        if not constraints or (client := constraints[0].client) is None:
            return
        if len(running) > _MAX_GUESSING_REQUESTS:
            chains = [(c, c.ahead) for c in constraints if c.ahead]
        else:
            room = limit * (1 + self._passes_under_way) + self._passes_under_way
            guesses = client._propose([c.seq for c in constraints], room, MIN_CHANCE)
            pairs = zip(constraints, guesses, strict=True)
            chains = [(c, c.ahead + guess) for c, guess in pairs if c.ahead or guess]
        for constraint, chain in chains:
            request, start = constraint.request, 0
            if request.num_output_placeholders:
                # The pass under way will take its own draft as far as that is right, and one more.
                start = common_prefix(chain, self._in_flight.get(request.request_id, [])) + 1
            draft = chain[start : start + limit]
            if draft and len(draft) >= len(request.spec_token_ids) and not request.is_prefill_chunk:
                request.spec_token_ids = draft
                self._chosen.add(request.request_id)
        is_small = len(constraints) == len(running) <= _speculation.MAX_PADDED_REQUESTS
        if self.alone and self._chosen and is_small:
            # Not with -1, which some models cannot embed. A stop token needs no mask after it.
            for constraint in constraints:
                request, padding = constraint.request, [min(constraint.stop_tokens)] * limit
                request.spec_token_ids = (request.spec_token_ids + padding)[:limit]
                self._chosen.add(request.request_id)

    def after_scheduling(self, output: Any) -> None:
        self._passes_under_way += output.total_num_scheduled_tokens > 0
        scheduled, ours = output.scheduled_spec_decode_tokens, {}
        if output.total_num_scheduled_tokens:
            self._in_flight = scheduled
        for key in self._chosen:
            if key in scheduled:
                ours[key] = scheduled[key]
            elif request := self._scheduler.requests.get(key):
                # It was left out of this pass, and its draft may not fit the next.
                request.spec_token_ids = []
        if ours:
            output.maskd_drafts = _worker.Drafts(ours)
        if self.alone:
            # The scheduler knows its drafts, and need not ask the worker for them.
            output.has_structured_output_spec_decode = False

    def after_pass(self, scheduled: Any) -> None:
        self._passes_under_way -= scheduled.total_num_scheduled_tokens > 0


def _can_share(config: Any) -> bool:
    """Whether a draft of the engine's own drafter may be replaced."""
    if (speculation := config.speculative_config) is None:
        return False
    reasons = {
        # The drafter's tokens are then on the device before the scheduler knows the state.
        "async scheduling": config.scheduler_config.async_scheduling,
        # Verification would weigh the new draft by the old one's probabilities.
        "probabilistic drafts": speculation.draft_sample_method != "greedy",
        "adaptive verification": speculation.enable_adaptive_verification,
        "pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        "this platform's own workers": not _worker.is_known(config),
    }
    if reason := next((reason for reason, found in reasons.items() if found), None):
        log.info("maskd adds no drafts to those of %s, because of %s", speculation.method, reason)
    return reason is None
