"""Requests whose masks are late leave the batch, so that the others do not wait for them.

SGLang cannot skip a running request for one pass. A late one is therefore retracted, as when the
KV cache is full, and waits in the queue until its mask has arrived.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sglang.srt.managers.scheduler_components.request_list import KeyedReqList, ListKind, move
from sglang.srt.runtime_context import get_disagg

import maskd_client as mc
from maskd_client import _metrics
from maskd_client.engines.sglang._endings import Endings

# About what the batch pays when a request returns: a prefill pass, and each token that it reads.
_RETURN_SECONDS, _SECONDS_PER_TOKEN = 0.02, 50e-6
_POLL_SECONDS = 0.0005


@dataclass
class OwnStep:
    """The step of one slow sequence. It is kept until the sequence gets another."""

    seq: mc.Sequence
    offset: int
    step: mc.Step
    began: float
    # The masks took at least this long. They are only looked for between passes.
    seconds: float = 0

    @classmethod
    def start(cls, client: mc.Client, seq: mc.Sequence, draft: mc.Draft) -> OwnStep:
        step = client.step([seq], drafts=[draft] if draft.tokens else None)
        return cls(seq, len(seq._log.tokens), step, time.monotonic())

    def is_for(self, seq: mc.Sequence | None) -> bool:
        return seq is self.seq and len(self.seq._log.tokens) == self.offset

    def ready(self) -> bool:
        if not (is_ready := self.step.ready()):
            self.seconds = time.monotonic() - self.began
        return is_ready


class SlowRequests:
    """Its public methods wrap the scheduler's, but for `sits_out`, which a plan calls."""

    def __init__(self) -> None:
        # The scheduler, while it runs a pass that a request can leave.
        self._scheduler: Any = None
        # The requests that got no mask, and the result that holds their void tokens.
        self._late: dict[Any, OwnStep] = {}
        self._void_result: Any = None
        self._waiting: weakref.WeakKeyDictionary[Any, OwnStep] = weakref.WeakKeyDictionary()
        self._counted: weakref.WeakSet[Any] = weakref.WeakSet()
        self.endings = Endings()

    @property
    def can_leave(self) -> bool:
        return self._scheduler is not None

    def sits_out(self, request: Any, own: OwnStep, previous: OwnStep | None) -> bool:
        """Waits for the masks, but no longer than the request's return would delay the batch."""
        # A retraction would abort these, restart their output, or cost a session its KV cache.
        if request.beam_group or request.input_embeds is not None or request.session:
            return False
        reread = len(request.output_ids)
        if self._scheduler.tree_cache.disable:
            reread += len(request.origin_input_ids)
        patience = _RETURN_SECONDS + reread * _SECONDS_PER_TOKEN
        if previous is None or previous.seconds <= patience:
            while not own.ready() and own.seconds < patience:
                time.sleep(_POLL_SECONDS)
        if own.ready():
            return False
        self._late[request] = own
        return True

    def run_batch(
        self, stock: Callable[..., Any], scheduler: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # Ranks could disagree on who is late, and a disaggregated decoder runs no prefill.
        manager = scheduler.grammar_manager
        is_alone = manager.pp_size == 1 and not manager._active_sync_groups()
        if get_disagg().disaggregation_mode == "null":
            self._scheduler = scheduler if is_alone and batch.forward_mode.is_decode() else None
            self.endings.scheduler = scheduler
        try:
            result = stock(scheduler, batch, *args, **kwargs)
        finally:
            self._scheduler = None
        if self._late:
            self._void_result = result
        return result

    def process_batch_result(
        self, stock: Callable[..., Any], scheduler: Any, batch: Any, result: Any
    ) -> Any:
        is_void = result is self._void_result
        # SGLang drops the token of a request that has been retracted.
        retracted = self._retract(scheduler) if is_void else []
        processed = stock(scheduler, batch, result)
        if is_void:
            scheduler.running_batch.filter_batch(reqs_to_exclude=retracted)
            self._void_result = None
        self.endings.hand_over()
        return processed

    def get_next_batch_to_run(
        self, stock: Callable[..., Any], scheduler: Any, running_batch: Any, last_batch: Any
    ) -> Any:
        self.endings.hand_over()
        # With overlap scheduling, this comes before the void result is processed.
        if self._late:
            running_batch.filter_batch(reqs_to_exclude=self._retract(scheduler))
        # Only the requests whose masks are still late are hidden from admission.
        if not (hidden := self._still_waiting(scheduler)):
            return stock(scheduler, running_batch=running_batch, last_batch=last_batch)
        move(hidden, KeyedReqList(ListKind.WAITING))
        try:
            return stock(scheduler, running_batch=running_batch, last_batch=last_batch)
        finally:
            move(hidden, scheduler.waiting_queue, at=0)

    def _retract(self, scheduler: Any) -> list[Any]:
        late, self._late = self._late, {}
        running = [request for request in late if request in scheduler.running_reqs]
        for request in running:
            scheduler.request_retirer.retract(request, evict_for_req_count=0, offload_kv=False)
            scheduler._add_request_to_queue(request, is_retracted=True)
            scheduler.running_batch.batch_is_full = False
            self._waiting[request] = late[request]
            if request not in self._counted:
                self._counted.add(request)
                _metrics.count("slow_requests")
        return running

    def _still_waiting(self, scheduler: Any) -> list[Any]:
        for request, own in list(self._waiting.items()):
            # Back in a batch too early, a request would be given its void token after all.
            is_back = own.ready() and self._void_result is None
            if is_back or request not in scheduler.waiting_queue:
                del self._waiting[request]
            if request.owner_list is None:
                # It was aborted in the queue, where SGLang does not tell its grammar.
                own.seq.close()
        return list(self._waiting)
