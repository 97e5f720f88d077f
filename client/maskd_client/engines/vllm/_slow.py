"""Requests with a slow grammar skip forward passes, so that the batch never waits for them."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from vllm.v1.request import RequestStatus

from maskd_client import _metrics
from maskd_client.engines.vllm._constraint import Constraint, Fetch, Status


class SlowRequests:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._constraints: dict[str, Constraint] = {}
        # The constraints that a step has just skipped, each with that step.
        self.skipped: dict[Constraint, Fetch] = {}

    def preempt_skipped(self, sampled: list[str]) -> None:
        """Preempts the requests that a step skipped: they got no mask, so their tokens are void."""
        while self.skipped:
            constraint, step = self.skipped.popitem()
            if constraint.fetch is not step:
                continue
            request, constraint.fetch, constraint.status = constraint.request, None, Status.SLOW
            self._constraints[request.request_id] = constraint
            _metrics.count("slow_requests")
            if request.request_id not in sampled:
                continue
            if request.status == RequestStatus.RUNNING:
                self._scheduler.running.remove(request)
                self._scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
            else:
                request.drop_stale_output = True

    def hold_back(self, without_draft: Callable[[list[int]], list[int]]) -> None:
        """Keeps each request whose mask has not arrived out of the next forward pass."""
        after_next = self._scheduler.current_step + 2
        for constraint in self._constraints.values():
            request = constraint.request
            request.spec_token_ids = without_draft(request.spec_token_ids)
            if not self.may_run(request):
                eligible = max(request.next_decode_eligible_step, after_next)
                request.next_decode_eligible_step = eligible

    def may_run(self, request: Any) -> bool:
        """Whether the request's next mask has arrived. Starts a separate step for it if needed."""
        if (constraint := self._constraints.get(request.request_id)) is None:
            return True
        # The GPU workers must learn of a preemption before the request is scheduled again.
        if (
            request.num_in_flight_tokens
            or request.request_id in self._scheduler.reset_preempted_req_ids
        ):
            return False
        if constraint.seq is None:
            return True
        constraint.update_budget(0)
        return (constraint.fetch or Fetch([constraint], None, skip_slow=False)).ready()

    def forget(self, request: Any) -> None:
        self._constraints.pop(request.request_id, None)
