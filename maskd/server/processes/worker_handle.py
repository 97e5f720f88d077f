"""The server's handle on one worker process."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple, Protocol

from maskd.backends.base import Compiled
from maskd.server import metrics
from maskd.server.processes.child import Child, ChildLost
from maskd.server.processes.forker import Forker
from maskd.server.processes.stalls import StallWatch
from maskd.worker.messages import (
    LOST,
    Ahead,
    AsWorker,
    Drop,
    Failure,
    Fault,
    Forget,
    Job,
    Load,
    Masks,
    Progress,
    Spans,
)

logger = logging.getLogger(__name__)

# The CPU time that one library call may take in a shared worker. Past it, the worker is killed and
# the grammar is set aside.
_SHARED_STALL_SECONDS = 0.25


class GrammarUse(NamedTuple):
    """A grammar as used by one tenant. Slow steps, stalls and crashes are charged to this pair."""

    grammar_id: str
    tenant: str


class Receiver(Protocol):
    """Gets a worker's replies to one job."""

    # The CPU seconds after which one library call in the job counts as a stall.
    stall_timeout: float

    def use_of(self, key: int) -> GrammarUse | None:
        """The sequence's grammar and tenant, or None if the sequence is not in this job."""

    def on_spans(self, spans: Ahead, failures: dict[int, Failure]) -> None: ...

    def on_masks(self, reply: Masks, numbered: list[bytes]) -> None: ...

    def on_lost(self, culprit: int, failure: Failure) -> None:
        """The worker has ended. `culprit` is the key of the sequence that it was busy with, or 0.

        `failure` applies to that sequence only; the others are merely lost.
        """


class WorkerHandle:
    def __init__(self, child: Child, order: AsWorker, progress: Progress) -> None:
        self.alive, self.slot, self.is_aside = True, order.slot, order.is_aside
        self.sequences = 0
        self.grammars: set[int] = set()
        self.on_death: Callable[[WorkerHandle], None] = lambda _: None
        self.on_costly: Callable[[GrammarUse], None] = lambda _: None
        self.on_stall: Callable[[GrammarUse], None] = lambda _: None
        self.step_seconds: dict[int, float] = {}
        self._child, self._progress = child, progress
        self._steps, self._loads = child.links
        self._steps.on_message, self._steps.on_lost = self._on_reply, self._on_lost
        self._loading: dict[int, asyncio.Future[bool]] = {}
        self._unanswered: dict[int, asyncio.Future[bool]] = {}
        self._loads.on_message = self._on_loaded
        self._receivers: dict[int, Receiver] = {}
        self._numbered: list[bytes] = []
        self._failure = Failure(Fault.CRASHED, "the sequence crashed its worker")
        self._watch = StallWatch(child.pid, self._progress_mark, self._stall_limit, self._end_stall)

    @classmethod
    async def start(cls, forker: Forker, order: AsWorker) -> WorkerHandle:
        progress = forker.progress[order.slot]
        progress.sequence = 0
        child = await forker.fork(order, sockets=2)
        if child.links[0].lost:
            raise ChildLost
        logger.info("worker %s started", child.pid)
        return cls(child, order, progress)

    @property
    def busy(self) -> bool:
        return bool(self._receivers)

    @property
    def loads(self) -> int:
        """How many grammars it is loading."""
        return len(self._unanswered)

    def submit(self, job: Job, receiver: Receiver) -> None:
        if self.alive:
            self._receivers[job.id] = receiver
            self._steps.send(job)
            self._watch.arm()
        else:
            receiver.on_lost(0, LOST)

    def drop(self, job: int) -> None:
        """Cancels a job. Its receiver stays until the worker confirms, since it may still stall."""
        if job in self._receivers:
            self._steps.send(Drop(job))

    def load(self, grammar: int, compiled: Compiled) -> asyncio.Future[bool]:
        """Sends the grammar unless already sent. The future says whether the worker loaded it."""
        if grammar not in self._loading:
            answer = asyncio.get_running_loop().create_future()
            self._loading[grammar] = self._unanswered[grammar] = answer
            self._loads.send(Load(grammar, compiled))
        return self._loading[grammar]

    def forget_sequences(self, keys: list[int]) -> None:
        self.sequences -= len(keys)
        self._steps.send(Forget(sequences=keys))

    def forget_grammar(self, grammar: int) -> None:
        def forget(_: object) -> None:
            self.grammars.discard(grammar)
            self._steps.send(Forget(grammars=[grammar]))

        # Wait for the load to finish: it uses another socket, so a Forget could overtake it.
        if loading := self._loading.pop(grammar, None):
            loading.add_done_callback(forget)

    def kill(self) -> None:
        self._child.kill()

    def kill_if_stopped(self) -> None:
        self._child.kill_if_stopped()

    def _on_loaded(self, message: tuple[int, str | None]) -> None:
        grammar, reason = message
        if reason is None:
            self.grammars.add(grammar)
        else:
            logger.info("worker %s could not load a grammar: %s", self._child.pid, reason)
        self._unanswered.pop(grammar).set_result(reason is None)

    def _on_reply(self, reply: Spans | Masks | Drop) -> None:
        if isinstance(reply, Spans):
            self._receivers[reply.job].on_spans(reply.spans, reply.failures)
            return
        receiver = self._receivers.pop(reply.job)
        if isinstance(reply, Drop):
            return
        metrics.step_queue_time.observe(reply.queued)
        for grammar, seconds in reply.costs.items():
            if grammar in self.step_seconds:
                self.step_seconds[grammar] += seconds
        for use in filter(None, map(receiver.use_of, reply.costly)):
            self.on_costly(use)
        if reply.reset:
            self._numbered = []
        self._numbered += reply.new_masks
        receiver.on_masks(reply, self._numbered)

    def _on_lost(self) -> None:
        self.alive = False
        self._child.kill()
        self.on_death(self)
        while self._unanswered:
            self._unanswered.popitem()[1].set_result(False)
        receivers, self._receivers = self._receivers, {}
        for receiver in receivers.values():
            receiver.on_lost(self._progress.sequence, self._failure)

    def _progress_mark(self) -> object | None:
        return (self._progress.sequence, self._progress.ticks) if self._receivers else None

    def _culprit(self) -> tuple[Receiver, GrammarUse] | None:
        found = ((r, r.use_of(self._progress.sequence)) for r in self._receivers.values())
        return next(((receiver, use) for receiver, use in found if use), None)

    def _stall_limit(self) -> float:
        if (culprit := self._culprit()) is None:
            return min(receiver.stall_timeout for receiver in self._receivers.values())
        limit = culprit[0].stall_timeout
        return limit if self.is_aside else min(limit, _SHARED_STALL_SECONDS)

    def _end_stall(self, was_computing: bool) -> None:
        limit, culprit = self._stall_limit(), self._culprit()
        self._failure = LOST
        if not was_computing or culprit is None:
            logger.warning("worker %s is frozen; killing it", self._child.pid)
        else:
            logger.warning("worker %s spent %g s on one call; killing it", self._child.pid, limit)
            # A stall in a shared worker only sets the grammar aside, and the sequence is replayed
            # there. It fails if it stalls that worker too.
            self.on_costly(culprit[1])
            if self.is_aside:
                message = f"the sequence stalled its worker for {limit:g} s (--stall-timeout)"
                self._failure = Failure(Fault.STALLED, message)
                self.on_stall(culprit[1])
        self.kill()
