"""A group of workers that serve one kind of grammar. Workers that end are replaced."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from maskd.backends.base import Compiled
from maskd.server import metrics
from maskd.server.processes.child import BadTokenizer, ChildLost
from maskd.server.processes.worker_handle import WorkerHandle

logger = logging.getLogger(__name__)

_RESTART_DELAY = 1.0
_LOAD_ATTEMPTS = 3
# A load that takes this long may be waiting for a worker that has been stopped.
_STOPPED_SECONDS = 1.0


class WorkerGroup:
    def __init__(self, size: int, start_worker: Callable[[], Awaitable[WorkerHandle]]) -> None:
        self.workers: list[WorkerHandle] = []
        self._size, self._start_worker = size, start_worker
        self._starts: set[asyncio.Task[None]] = set()
        self._loads = 0
        self._closed = False

    @property
    def sequences(self) -> int:
        return sum(worker.sequences for worker in self.workers)

    @property
    def idle(self) -> bool:
        return not (self._loads or self._starts or any(w.sequences or w.busy for w in self.workers))

    async def start(self) -> None:
        """Starts the workers now, rather than at the first load.

        Raises BadTokenizer or ChildLost.
        """
        for _ in range(self._size):
            await self._add_worker()

    async def load(self, grammar: int, compiled: Compiled) -> None:
        """Returns once a worker holds the grammar."""
        for attempt in range(_LOAD_ATTEMPTS):
            if await self.try_load(grammar, compiled, everywhere=attempt > 0):
                return
        raise ChildLost("no worker could load the grammar")

    async def try_load(self, grammar: int, compiled: Compiled, everywhere: bool = False) -> bool:
        """One attempt at `load`. Returns whether any worker holds the grammar."""
        self._loads += 1
        try:
            self._fill()
            if not self.workers and self._starts:
                await asyncio.wait(self._starts, return_when=asyncio.FIRST_COMPLETED)
            asked = self.workers if everywhere else self._first_for(grammar)
            loads = {worker.load(grammar, compiled) for worker in asked}
            while not any(load.done() and load.result() for load in loads):
                if not (pending := {load for load in loads if not load.done()}):
                    return False
                first = asyncio.FIRST_COMPLETED
                done, _ = await asyncio.wait(pending, timeout=_STOPPED_SECONDS, return_when=first)
                if not done:
                    for worker in self.workers:
                        worker.kill_if_stopped()
                    loads |= {worker.load(grammar, compiled) for worker in self.workers}
            return True
        finally:
            self._loads -= 1

    def pick_worker(self, grammar: int, compiled: Compiled, recurs: bool) -> WorkerHandle | None:
        """The least busy worker that holds the grammar. If it `recurs`, all start loading it."""
        holders = [worker for worker in self.workers if grammar in worker.grammars]
        if len(holders) < len(self.workers) and (recurs or not holders):
            for worker in self.workers:
                worker.load(grammar, compiled)
        return min(holders, key=lambda worker: worker.sequences, default=None)

    def close(self) -> None:
        self._closed = True
        for start in self._starts:
            start.cancel()
        for worker in self.workers:
            worker.kill()

    def _first_for(self, grammar: int) -> list[WorkerHandle]:
        """Many grammars get just one sequence, so no busy worker loads one that another has."""
        if holders := [worker for worker in self.workers if grammar in worker.grammars]:
            return holders
        by_work = sorted(self.workers, key=lambda worker: worker.sequences + worker.loads)
        return by_work[:1] + [w for w in by_work[1:] if not (w.sequences or w.loads)]

    def _fill(self) -> None:
        while not self._closed and len(self.workers) + len(self._starts) < self._size:
            self._starts.add(asyncio.create_task(self._keep_starting()))

    async def _add_worker(self) -> None:
        worker = await self._start_worker()
        worker.on_death = self._replace
        self.workers.append(worker)

    def _replace(self, worker: WorkerHandle) -> None:
        self.workers.remove(worker)
        if not self._closed:
            logger.warning("a worker ended; starting another")
            metrics.worker_restarts.inc()
            self._fill()

    async def _keep_starting(self) -> None:
        try:
            while True:
                try:
                    return await self._add_worker()
                except (BadTokenizer, ChildLost) as error:
                    logger.error("could not start a worker: %r", error)
                    await asyncio.sleep(_RESTART_DELAY)
        finally:
            self._starts -= {asyncio.current_task()}
