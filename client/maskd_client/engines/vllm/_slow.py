"""Requests with a slow grammar skip forward passes, so that the batch never waits for them."""

from __future__ import annotations

import time
from typing import Any

from vllm.v1.request import RequestStatus

from maskd_client import _metrics
from maskd_client.engines.vllm._constraint import Constraint, Fetch


def sit_out(scheduler: Any, request: Any) -> None:
    """Keeps a running request out of the forward pass that is scheduled next."""
    after_next = scheduler.current_step + 2
    request.next_decode_eligible_step = max(request.next_decode_eligible_step, after_next)


class SlowRequests:
    def __init__(self, scheduler: Any, enforcing: dict[str, Constraint]) -> None:
        self._scheduler, self._enforcing = scheduler, enforcing
        self.constraints: dict[str, Constraint] = {}
        # The constraints that a step has just skipped, each with that step.
        self.skipped: dict[Constraint, Fetch] = {}

    def preempt_skipped(self, sampled: list[str]) -> None:
        """Preempts the requests that a step skipped: they got no mask, so their tokens are void."""
        while self.skipped:
            constraint, step = self.skipped.popitem()
            if constraint.fetch is not step:
                continue
            request, constraint.fetch = constraint.request, None
            self._enforcing.pop(request.request_id, None)
            self.constraints[request.request_id] = constraint
            _metrics.count("slow_requests")
            if request.request_id not in sampled:
                continue
            if request.status == RequestStatus.RUNNING:
                self._scheduler.running.remove(request)
                self._scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
            else:
                request.drop_stale_output = True

    def hold_back(self) -> None:
        """Keeps each request whose mask has not arrived out of the next forward pass."""
        for constraint in self.constraints.values():
            request = constraint.request
            # A draft would need another step.
            request.spec_token_ids = []
            if not self.may_run(request):
                sit_out(self._scheduler, request)

    def may_run(self, request: Any) -> bool:
        """Whether the request's next mask has arrived. Starts a separate step for it if needed."""
        if (constraint := self.constraints.get(request.request_id)) is None:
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
