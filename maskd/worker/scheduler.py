"""Sharing a worker's time among the connections and tenants whose jobs it holds."""

import time
from collections import deque
from collections.abc import Hashable, Iterator

from maskd.worker.messages import Drop, Forget, Job, Masks, Pause, Spans
from maskd.worker.worker import Worker

Reply = Spans | Masks | Drop
# A job's owner, and whether the job has paused.
_Owner = tuple[Hashable, bool]

# An owner that was idle runs first for up to this long, which is enough for most jobs.
_HEAD_START = 0.003


class Scheduler:
    """Gives each time slice to the owner that has had the least time.

    An owner is a connection and a tenant. Each owner's jobs run in the order of their arrival.
    A job that pauses gives up its place, and from then on queues with the owner's others that have.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._queues: dict[_Owner, deque[int]] = {}
        # In order of arrival.
        self._jobs: dict[int, tuple[_Owner, Iterator[Spans | Masks | Pause | None]]] = {}
        # When each paused job goes on. It is in no queue until then.
        self._paused: dict[int, float] = {}
        self._used: dict[_Owner, float] = {}
        self._least_used = 0.0
        # Each Forget, with the id of the last job before it. It waits until all jobs up to that one
        # have ended.
        self._forgets: deque[tuple[int, Forget]] = deque()
        self._last_job = 0

    @property
    def idle(self) -> bool:
        return not self._jobs

    def nap(self) -> float:
        """The seconds until a paused job goes on, if there is nothing else to do."""
        if self._queues or not self._paused:
            return 0
        return max(0, min(self._paused.values()) - time.monotonic())

    def take(self, message: Job | Forget | Drop) -> Reply | None:
        if isinstance(message, Job):
            self._last_job = message.id
            self._jobs[message.id] = (message.owner, False), self._worker.run(message)
            self._enqueue(message.id)
        elif isinstance(message, Forget):
            self._forgets.append((self._last_job, message))
            self._forget()
        elif message.job in self._jobs:
            self._end(message.job)
            return message
        return None

    def work(self) -> Reply | None:
        """Runs one job for one time slice, or until it has a reply."""
        if self._paused:
            self._wake()
            if not self._queues:
                return None
        owner = min(self._queues, key=self._used.__getitem__)
        job, self._least_used = self._queues[owner][0], max(self._least_used, self._used[owner])
        began = time.monotonic()
        reply = next(self._jobs[job][1])
        self._used[owner] += time.monotonic() - began
        if isinstance(reply, Pause):
            self._dequeue(job)
            self._jobs[job] = (owner[0], True), self._jobs[job][1]
            self._paused[job] = time.monotonic() + reply.seconds
            return None
        if isinstance(reply, Masks):
            self._end(job)
        return reply

    def _wake(self) -> None:
        now = time.monotonic()
        for job in [job for job, until in self._paused.items() if until <= now]:
            del self._paused[job]
            self._enqueue(job)

    def _enqueue(self, job: int) -> None:
        owner = self._jobs[job][0]
        self._queues.setdefault(owner, deque()).append(job)
        self._used[owner] = max(self._used.get(owner, 0), self._least_used - _HEAD_START)

    def _dequeue(self, job: int) -> None:
        owner = self._jobs[job][0]
        self._queues[owner].remove(job)
        if not self._queues[owner]:
            del self._queues[owner]
            floor = self._least_used - _HEAD_START
            self._used = {o: u for o, u in self._used.items() if u > floor or o in self._queues}

    def _end(self, job: int) -> None:
        if self._paused.pop(job, None) is None:
            self._dequeue(job)
        del self._jobs[job]
        if not self._jobs:
            self._used, self._least_used = {}, 0.0
        self._forget()

    def _forget(self) -> None:
        oldest = next(iter(self._jobs), self._last_job + 1)
        while self._forgets and self._forgets[0][0] < oldest:
            self._worker.forget(self._forgets.popleft()[1])
