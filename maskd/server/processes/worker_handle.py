"""The server's handle on one worker process."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from maskd.backends.base import Compiled
from maskd.server import metrics
from maskd.server.processes.child import Child, ChildLost, context
from maskd.tokens.vocab import Vocab
from maskd.worker import main
from maskd.worker.messages import Failure, Fault, Forget, Job, Load, Masks, Progress, Spans

log = logging.getLogger(__name__)

_WATCH_TICKS = 4

LOST = Failure(Fault.UNKNOWN_SEQUENCE, "unknown sequence: it was lost with its worker")


class Receiver(Protocol):
    def on_spans(self, spans: list[Sequence[int]], failures: dict[int, Failure]) -> None: ...

    def on_masks(self, reply: Masks, numbered: list[bytes]) -> None: ...

    def on_lost(self, culprit: int, failure: Failure) -> None:
        """The worker is gone. `failure` is for the sequence that it was busy with."""


class WorkerHandle:
    def __init__(self, child: Child, progress: Progress, stall_timeout: float) -> None:
        self.alive = True
        self.sequences = 0
        self.grammars: set[int] = set()
        self.on_death: Callable[[WorkerHandle], None] = lambda _: None
        self.step_seconds: dict[int, float] = {}
        self._child, self._progress = child, progress
        self._steps, self._loads = child.links
        self._steps.on_message, self._steps.on_lost = self._on_reply, self._on_lost
        self._loading: dict[int, asyncio.Future[bool]] = {}
        self._unanswered: dict[int, asyncio.Future[bool]] = {}
        self._loads.on_message = self._on_loaded
        self._receivers: deque[Receiver] = deque()
        self._numbered: list[bytes] = []
        self._replies = 0
        self._failure = Failure(Fault.CRASHED, "the sequence crashed its worker")
        self._watch = asyncio.create_task(self._kill_when_stalled(stall_timeout))

    @classmethod
    async def start(cls, vocab: Vocab, stall_timeout: float) -> WorkerHandle:
        progress = context.RawValue(Progress)
        child = await Child.start(main.run_worker, 2, vocab, progress)
        if child.links[0].lost:
            raise ChildLost
        log.info("worker %s started", child.pid)
        return cls(child, progress, stall_timeout)

    def submit(self, job: Job, receiver: Receiver) -> None:
        if self.alive:
            self._receivers.append(receiver)
            self._steps.send(job)
        else:
            receiver.on_lost(0, LOST)

    def load(self, grammar: int, compiled: Compiled) -> asyncio.Future[bool]:
        """Whether the worker holds the grammar in the end."""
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

        # Loads travel on another socket, so a Forget could overtake one.
        if loading := self._loading.pop(grammar, None):
            loading.add_done_callback(forget)

    def kill(self) -> None:
        self._child.kill()

    def _on_loaded(self, message: tuple[int, str | None]) -> None:
        grammar, reason = message
        if reason is None:
            self.grammars.add(grammar)
        else:
            log.info("worker %s could not load a grammar: %s", self._child.pid, reason)
        self._unanswered.pop(grammar).set_result(reason is None)

    def _on_reply(self, reply: Spans | Masks) -> None:
        self._replies += 1
        if isinstance(reply, Spans):
            self._receivers[0].on_spans(reply.spans, reply.failures)
            return
        metrics.step_queue_time.observe(reply.queued)
        for grammar, seconds in reply.costs.items():
            if grammar in self.step_seconds:
                self.step_seconds[grammar] += seconds
        if reply.reset:
            self._numbered = []
        self._numbered += reply.new_masks
        self._receivers.popleft().on_masks(reply, self._numbered)

    def _on_lost(self) -> None:
        self.alive = False
        self._watch.cancel()
        self._child.kill()
        self.on_death(self)
        while self._unanswered:
            self._unanswered.popitem()[1].set_result(False)
        culprit = self._progress.sequence
        while self._receivers:
            self._receivers.popleft().on_lost(culprit, self._failure)

    async def _kill_when_stalled(self, timeout: float) -> None:
        # Counting ticks, not seconds, forgives a pause of the whole machine.
        last, ticks = None, 0
        while ticks < _WATCH_TICKS:
            await asyncio.sleep(timeout / _WATCH_TICKS)
            at = self._replies, self._progress.sequence, self._progress.ticks
            progress = at if self._receivers else None
            ticks = ticks + 1 if progress is not None and progress == last else 0
            last = progress
        log.warning("worker %s made no progress for %g s", self._child.pid, timeout)
        message = f"the sequence stalled its worker for {timeout:g} s (--stall-timeout)"
        self._failure = Failure(Fault.STALLED, message)
        self.kill()
