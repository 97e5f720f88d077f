"""Requests whose grammar is slow sit out passes, so that the batch never waits for them."""

from __future__ import annotations

import time
from typing import Any

from vllm.v1.request import RequestStatus

from maskd_client import _metrics
from maskd_client.engines.vllm._constraint import Constraint, Fetch


class SlowRequests:
    def __init__(self, scheduler: Any, answering: dict[str, Constraint]) -> None:
        self._scheduler, self._answering = scheduler, answering
        self.constraints: dict[str, Constraint] = {}
        # Those that a step has just left out, each with that step.
        self.skipped: dict[Constraint, Fetch] = {}

    def take_out(self, sampled: list[str]) -> None:
        """Once a pass has its masks. A skipped request got none, so its token is dropped."""
        while self.skipped:
            constraint, step = self.skipped.popitem()
            if constraint.fetch is not step:
                continue
            request, constraint.fetch = constraint.request, None
            self._answering.pop(request.request_id, None)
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
        """Before a pass is scheduled."""
        for constraint in self.constraints.values():
            request = constraint.request
            # A draft would need another step.
            request.spec_token_ids = []
            if not self.may_run(request):
                after_next = self._scheduler.current_step + 2
                request.next_decode_eligible_step = max(
                    request.next_decode_eligible_step, after_next
                )

    def may_run(self, request: Any) -> bool:
        """Whether its next mask has arrived. It is asked for in a step of its own."""
        if (constraint := self.constraints.get(request.request_id)) is None:
            return True
        # Its workers must hear of a preemption before the request comes back.
        if (
            request.num_in_flight_tokens
            or request.request_id in self._scheduler.reset_preempted_req_ids
        ):
            return False
        constraint.refit(0)
        return (constraint.fetch or Fetch([constraint], None, skip_slow=False)).ready()
