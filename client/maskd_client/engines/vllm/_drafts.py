"""Choosing each request's draft: its forced span, and the structure that usually follows."""

from __future__ import annotations

from typing import Any

from vllm.logger import init_logger

from maskd_client.engines.vllm import _slow, _speculation, _worker
from maskd_client.engines.vllm._constraint import Constraint
from maskd_client.engines.vllm._speculation import MAX_PADDED_REQUESTS

log = init_logger("vllm.maskd")

# A guess is a learned draft. It is best made from the previous forward pass's tokens, which gives
# up async scheduling. That pays up to this many requests, if this share is in cached states.
_MAX_WAITING_REQUESTS = 16
_MIN_CACHED_SHARE = 0.6
# A request that guesses under async scheduling then sits out a pass, so short guesses do not pay.
_MIN_GUESS_AHEAD = 2


class Drafts:
    def __init__(self, scheduler: Any, enforcing: dict[str, Constraint], wanted: bool) -> None:
        config = scheduler.vllm_config
        self._scheduler, self._enforcing = scheduler, enforcing
        # No drafter of the engine's own is configured.
        self.is_only_drafter = _speculation.is_on(config)
        self.on = wanted and (self.is_only_drafter or _can_share(config))
        self._limit, self._passes_in_flight = scheduler.num_spec_tokens, 0
        self._chosen: set[str] = set()
        self._has_waited = False
        # The requests whose guess was made without waiting, until its forward pass has ended.
        self._unsure: set[str] = set()
        if self.is_only_drafter:
            # Otherwise vLLM would schedule empty draft positions for every request.
            scheduler.dynamic_sd_lookup = [0] * len(scheduler.dynamic_sd_lookup)

    def should_wait_for_pass(self) -> bool:
        """Whether to schedule the next forward pass only after the one in flight has ended."""
        return self._passes_in_flight > 0 and (self._has_waited or self._pays_to_wait())

    def choose(self) -> None:
        """Sets the requests' drafts. Call it before a forward pass is scheduled."""
        self._chosen = set()
        self._has_waited = not self._passes_in_flight and self._pays_to_wait()
        if self._has_waited:
            self._choose_after_waiting()
        else:
            self._choose_ahead()

    def _choose_ahead(self) -> None:
        unsure = self._unsure = {key for key in self._unsure if key in self._enforcing}
        for request_id, constraint in self._enforcing.items():
            request, span = constraint.request, constraint.ahead
            # The forward pass in flight will sample this many tokens before the draft's first.
            start = request.num_output_placeholders
            if request_id in unsure:
                if start:
                    # Its position in the output depends on how much of its guess was right.
                    _slow.sit_out(self._scheduler, request)
                    continue
                unsure.remove(request_id)
            # A guess begins where the span ends, and this much of it is already in flight.
            lost = start - len(span)
            if guess := constraint.guess(max(0, lost) + _MIN_GUESS_AHEAD, lost + self._limit):
                unsure.add(request_id)
                span = span + guess
            if span:
                self._offer(request, span[start:])

    def _choose_after_waiting(self) -> None:
        self._unsure.clear()
        constraints = [c for c in self._enforcing.values() if c.fetch is not None]
        if constraints and (client := constraints[0].client) is not None:
            guesses = client.propose(
                [None if c.is_seeded else c.seq for c in constraints], self._limit
            )
            for constraint, guess in zip(constraints, guesses, strict=True):
                self._offer(constraint.request, constraint.ahead + guess)
        is_small = len(constraints) == len(self._scheduler.running) <= MAX_PADDED_REQUESTS
        # Padding is a guess too.
        may_pad = is_small and not any(c.is_seeded for c in constraints)
        if self.is_only_drafter and self._chosen and may_pad:
            for constraint in constraints:
                # Pad with a stop token, which needs no mask after it. Some models cannot embed
                # vLLM's own padding, -1.
                padding = [min(constraint.stop_tokens)] * self._limit
                self._offer(constraint.request, constraint.request.spec_token_ids + padding)

    def after_scheduling(self, output: Any) -> None:
        self._passes_in_flight += output.total_num_scheduled_tokens > 0
        scheduled, ours = output.scheduled_spec_decode_tokens, {}
        for request_id in self._chosen:
            if request_id in scheduled:
                ours[request_id] = scheduled[request_id]
            elif request := self._scheduler.requests.get(request_id):
                # The request was not scheduled, and its draft may be stale by the next pass.
                request.spec_token_ids = []
        if ours:
            output.maskd_drafts = _worker.DraftTokens(ours)
        if self.is_only_drafter:
            # The scheduler chose the drafts, so it need not ask the GPU worker for them.
            output.has_structured_output_spec_decode = False

    def after_pass(self, scheduled: Any) -> None:
        self._passes_in_flight -= scheduled.total_num_scheduled_tokens > 0

    def _pays_to_wait(self) -> bool:
        """Waiting pays only if most requests can be guessed for, which needs a cached state."""
        if (
            not self.on
            or not 0 < (running := len(self._scheduler.running)) <= _MAX_WAITING_REQUESTS
        ):
            return False
        if not self.is_only_drafter:
            return True
        guessed = sum(c.is_cached() and not c.is_seeded for c in self._enforcing.values())
        return guessed >= _MIN_CACHED_SHARE * running

    def _offer(self, request: Any, draft: list[int]) -> None:
        """Sets the request's draft, unless another drafter has given it a longer one."""
        if draft and len(draft) >= len(request.spec_token_ids) and not request.is_prefill_chunk:
            request.spec_token_ids = draft[: self._limit]
            self._chosen.add(request.request_id)


def _can_share(config: Any) -> bool:
    """Whether a draft of the engine's own drafter may be replaced."""
    if (speculation := config.speculative_config) is None:
        return False
    reasons = {
        # The drafter's tokens are on the device before the scheduler knows the grammar's state.
        "async scheduling": config.scheduler_config.async_scheduling,
        # Rejection sampling would judge maskd's draft by the replaced draft's probabilities.
        "probabilistic drafts": speculation.draft_sample_method != "greedy",
        "adaptive verification": speculation.enable_adaptive_verification,
        "pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        "a custom worker class": not _worker.is_known(config),
    }
    if reason := next((reason for reason, found in reasons.items() if found), None):
        log.info("maskd adds no drafts to those of %s, because of %s", speculation.method, reason)
    return reason is None
