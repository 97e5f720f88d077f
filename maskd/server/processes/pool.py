"""The processes that serve one tokenizer.

Each tokenizer has its own, since loading one holds a process up for over a second.
"""

import asyncio
import logging

from maskd.backends.base import Compiled
from maskd.server import metrics
from maskd.server.processes.child import BadTokenizer, ChildLost
from maskd.server.processes.compilers import Compilers
from maskd.server.processes.deriver_handle import DeriverHandle
from maskd.server.processes.worker_handle import WorkerHandle
from maskd.server.settings import Settings
from maskd.tokens.vocab import Vocab

log = logging.getLogger(__name__)

_RESTART_DELAY = 1.0
_LOAD_ATTEMPTS = 3


class Pool:
    def __init__(self, tokenizer_id: str, vocab: Vocab, settings: Settings) -> None:
        self.tokenizer_id = tokenizer_id
        self.vocab = vocab
        self.compilers = Compilers(vocab, settings)
        self.deriver = DeriverHandle(vocab, settings)
        self.sessions = 0
        # Worker time by grammar, for as long as the cache holds it.
        self.step_seconds: dict[int, float] = {}
        self._settings = settings
        self.workers: list[WorkerHandle] = []
        self._restarts: set[asyncio.Task[None]] = set()
        self._closed = False

    async def start(self) -> None:
        """Raises BadTokenizer or ChildLost."""
        starts = [self._add_worker() for _ in range(self._settings.workers)]
        for result in await asyncio.gather(
            *starts, self.compilers.warm_up(), return_exceptions=True
        ):
            if isinstance(result, BaseException):
                self.close()
                raise result
        self.deriver.warm_up()

    async def load(self, grammar: int, compiled: Compiled) -> None:
        """Hands a grammar to every worker, and returns once one holds it."""
        self.step_seconds.setdefault(grammar, 0)
        for _ in range(_LOAD_ATTEMPTS):
            if await self.try_load(grammar, compiled):
                return
        raise ChildLost("no worker could load the grammar")

    async def try_load(self, grammar: int, compiled: Compiled) -> bool:
        if not self.workers and self._restarts:
            await asyncio.wait(self._restarts, return_when=asyncio.FIRST_COMPLETED)
        loads = {worker.load(grammar, compiled) for worker in self.workers}
        while not any(load.done() and load.result() for load in loads):
            if not (pending := {load for load in loads if not load.done()}):
                return False
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        return True

    def place(self, grammar: int, compiled: Compiled) -> WorkerHandle | None:
        """The least busy worker that holds the grammar. Any that lacks it starts to load it."""
        holders = []
        for worker in self.workers:
            if grammar in worker.grammars:
                holders.append(worker)
            else:
                worker.load(grammar, compiled)
        return min(holders, key=lambda worker: worker.sequences, default=None)

    def unload(self, grammar: int) -> None:
        self.step_seconds.pop(grammar, None)
        for worker in self.workers:
            worker.forget_grammar(grammar)

    def close(self) -> None:
        self._closed = True
        self.compilers.close()
        self.deriver.close()
        for restart in self._restarts:
            restart.cancel()
        for worker in self.workers:
            worker.kill()

    async def _add_worker(self) -> None:
        worker = await WorkerHandle.start(self.vocab, self._settings.stall_timeout)
        worker.on_death, worker.step_seconds = self._replace, self.step_seconds
        self.workers.append(worker)

    def _replace(self, worker: WorkerHandle) -> None:
        self.workers.remove(worker)
        if not self._closed:
            log.warning("a worker ended; starting another")
            metrics.worker_restarts.inc()
            restart = asyncio.create_task(self._restart())
            self._restarts.add(restart)
            restart.add_done_callback(self._restarts.discard)

    async def _restart(self) -> None:
        while True:
            try:
                return await self._add_worker()
            except (BadTokenizer, ChildLost) as error:
                log.error("could not start a worker: %r", error)
                await asyncio.sleep(_RESTART_DELAY)
