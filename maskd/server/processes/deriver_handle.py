"""The server's handle on the deriver, which computes the states of clients' state caches."""

import asyncio
import logging

from maskd.backends.base import Compiled
from maskd.grammar.spec import Spec
from maskd.server.processes.child import Child, ChildLost
from maskd.server.processes.forker import Forker
from maskd.server.settings import Settings
from maskd.worker.messages import AsDeriver, Derive, Derived

logger = logging.getLogger(__name__)

# A request normally takes 50 ms. Only a very costly state or grammar comes near this.
_TIMEOUT = 20.0


class DeriverHandle:
    """Sends one request at a time. No step waits for the deriver, so a failure only costs hits."""

    def __init__(self, forker: Forker, settings: Settings) -> None:
        self._forker, self._settings = forker, settings
        self._child: Child | None = None
        self._lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[object]] = set()

    async def derive(self, request: Derive, spec: Spec, compiled: Compiled) -> Derived:
        """Raises ChildLost if the request crashed the deriver or timed out."""
        # Shielded, so that the timeout still kills a stuck deriver after the client hangs up.
        task = asyncio.create_task(self._derive(request, spec, compiled))
        self._keep(task)
        return await asyncio.shield(task)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._kill()

    async def _derive(self, request: Derive, spec: Spec, compiled: Compiled) -> Derived:
        async with self._lock:
            link = (await self._started()).links[0]
            try:
                async with asyncio.timeout(_TIMEOUT):
                    result, has_grown = await link.ask(request)
                    if result is None:
                        result, has_grown = await link.ask(
                            request._replace(source=(spec, compiled))
                        )
            except TimeoutError:
                self._kill()
                raise ChildLost from None
            if has_grown:
                self._kill()
        assert isinstance(result, Derived)
        return result

    async def _started(self) -> Child:
        if self._child is None or self._child.links[0].lost:
            self._child = await self._forker.fork(AsDeriver(self._settings.compile_memory))
            logger.info("deriver %s started", self._child.pid)
        return self._child

    def _keep(self, task: asyncio.Task[object]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())

    def _kill(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child = None
