"""Sharing a worker's time among the connections and tenants whose jobs it holds."""

import time
from collections import deque
from collections.abc import Hashable, Iterator

from maskd.worker.messages import Drop, Forget, Job, Masks, Spans
from maskd.worker.worker import Worker

Reply = Spans | Masks | Drop

# An owner that was idle runs first for up to this long, which is enough for most jobs.
_HEAD_START = 0.003


class Scheduler:
    """Gives each time slice to the owner that has had the least time.

    An owner is a connection and a tenant. Each owner's jobs run in the order of their arrival.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._queues: dict[Hashable, deque[int]] = {}
        # In order of arrival.
        self._jobs: dict[int, tuple[Hashable, Iterator[Spans | Masks | None]]] = {}
        self._used: dict[Hashable, float] = {}
        self._least_used = 0.0
        # Each Forget, with the id of the last job before it. It waits until all jobs up to that one
        # have ended.
        self._forgets: deque[tuple[int, Forget]] = deque()
        self._last_job = 0

    @property
    def idle(self) -> bool:
        return not self._jobs

    def take(self, message: Job | Forget | Drop) -> Reply | None:
        if isinstance(message, Job):
            owner, self._last_job = message.owner, message.id
            self._jobs[message.id] = owner, self._worker.run(message)
            self._queues.setdefault(owner, deque()).append(message.id)
            self._used[owner] = max(self._used.get(owner, 0), self._least_used - _HEAD_START)
        elif isinstance(message, Forget):
            self._forgets.append((self._last_job, message))
            self._forget()
        elif message.job in self._jobs:
            self._end(message.job)
            return message
        return None

    def work(self) -> Reply | None:
        """Runs one job for one time slice, or until it has a reply."""
        owner = min(self._queues, key=self._used.__getitem__)
        job, self._least_used = self._queues[owner][0], max(self._least_used, self._used[owner])
        began = time.monotonic()
        reply = next(self._jobs[job][1])
        self._used[owner] += time.monotonic() - began
        if isinstance(reply, Masks):
            self._end(job)
        return reply

    def _end(self, job: int) -> None:
        owner, _ = self._jobs.pop(job)
        self._queues[owner].remove(job)
        if not self._queues[owner]:
            del self._queues[owner]
            floor = self._least_used - _HEAD_START
            self._used = {o: u for o, u in self._used.items() if u > floor or o in self._queues}
        if not self._jobs:
            self._used, self._least_used = {}, 0.0
        self._forget()

    def _forget(self) -> None:
        oldest = next(iter(self._jobs), self._last_job + 1)
        while self._forgets and self._forgets[0][0] < oldest:
            self._worker.forget(self._forgets.popleft()[1])
