"""Choosing each request's draft: its forced span, and the structure that usually follows."""

from __future__ import annotations

from typing import Any

from vllm.logger import init_logger

from maskd_client.engines.vllm import _speculation, _worker
from maskd_client.engines.vllm._constraint import Constraint
from maskd_client.engines.vllm._speculation import MAX_PADDED_REQUESTS

log = init_logger("vllm.maskd")

# A guess needs the tokens of the pass before it. Up to this many requests, that is worth the wait.
_MAX_GUESSING_REQUESTS = 32
_MIN_CACHED_SHARE = 0.6


class Drafts:
    def __init__(self, scheduler: Any, answering: dict[str, Constraint], wanted: bool) -> None:
        config = scheduler.vllm_config
        self._scheduler, self._answering = scheduler, answering
        # No drafter of the engine's own is configured.
        self.alone = _speculation.is_on(config)
        self.on = wanted and (self.alone or _can_share(config))
        self._limit, self._passes_under_way = scheduler.num_spec_tokens, 0
        self._chosen: set[str] = set()
        self._has_guessed = False
        if self.alone:
            # Otherwise every request would get empty draft positions.
            scheduler.dynamic_sd_lookup = [0] * len(scheduler.dynamic_sd_lookup)

    def are_worth_a_wait(self) -> bool:
        """Whether the next pass should be scheduled only once the one under way has ended."""
        return self._passes_under_way > 0 and (self._has_guessed or self._may_guess())

    def choose(self) -> None:
        """Before a pass is scheduled."""
        self._chosen = set()
        self._has_guessed = not self._passes_under_way and self._may_guess()
        if not self._has_guessed:
            for constraint in self._answering.values():
                if constraint.ahead:
                    # The pass under way will yield the span's first tokens.
                    start = constraint.request.num_output_placeholders
                    self._offer(constraint.request, constraint.ahead[start:])
            return
        constraints = [c for c in self._answering.values() if c.fetch is not None]
        if constraints and (client := constraints[0].client) is not None:
            guesses = client.propose([c.seq for c in constraints], self._limit)
            for constraint, guess in zip(constraints, guesses, strict=True):
                self._offer(constraint.request, constraint.ahead + guess)
        is_small = len(constraints) == len(self._scheduler.running) <= MAX_PADDED_REQUESTS
        if self.alone and self._chosen and is_small:
            for constraint in constraints:
                # Not with -1, which some models cannot embed. A stop token needs no mask after it.
                padding = [min(constraint.stop_tokens)] * self._limit
                self._offer(constraint.request, constraint.request.spec_token_ids + padding)

    def after_scheduling(self, output: Any) -> None:
        self._passes_under_way += output.total_num_scheduled_tokens > 0
        scheduled, ours = output.scheduled_spec_decode_tokens, {}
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

    def _may_guess(self) -> bool:
        """Only if most requests can gain from the wait, which takes a cached state."""
        if (
            not self.on
            or not 0 < (running := len(self._scheduler.running)) <= _MAX_GUESSING_REQUESTS
        ):
            return False
        if not self.alone:
            return True
        return sum(c.is_cached() for c in self._answering.values()) >= _MIN_CACHED_SHARE * running

    def _offer(self, request: Any, draft: list[int]) -> None:
        """It takes the place of another drafter's draft, unless that is longer."""
        if draft and len(draft) >= len(request.spec_token_ids) and not request.is_prefill_chunk:
            request.spec_token_ids = draft[: self._limit]
            self._chosen.add(request.request_id)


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
