"""Compiler processes. A grammar is first compiled in one, so that a runaway can be killed."""

import asyncio
import time

from maskd.backends.base import Compiled
from maskd.grammar.spec import Refused
from maskd.server import metrics
from maskd.server.processes.child import Child, ChildLost
from maskd.server.processes.compile_queue import CompileQueue
from maskd.server.processes.forker import Forker
from maskd.server.settings import Settings
from maskd.worker.messages import OUT_OF_MEMORY, AsCompiler, Compile


class Compilers:
    def __init__(self, forker: Forker, settings: Settings) -> None:
        self.queue = CompileQueue(settings.compilers, settings.max_queued_compiles)
        self._forker, self._settings = forker, settings
        self._idle: list[Child] = []
        self._closed = False

    async def warm_up(self) -> None:
        self._idle.append(await self._take())

    async def compile(self, request: Compile, tenant: str) -> tuple[Compiled, float]:
        """Returns the compiled grammar and the seconds that compiling took.

        Raises Refused, Overloaded, or ChildLost if no compiler process starts.
        """
        asked = time.monotonic()
        async with self.queue.take(tenant):
            began = time.monotonic()
            metrics.compile_queue_time.observe(began - asked)
            try:
                result = await self._ask(request)
            except _Crashed:
                # Retry in a new process: the crashed one may have been killed from outside, or have
                # had little memory left.
                self._drop_idle()
                try:
                    result = await self._ask(request)
                except _Crashed:
                    result = Refused(OUT_OF_MEMORY + ", or crashed", "compile-memory")
        if isinstance(result, Refused):
            raise result
        seconds = time.monotonic() - began
        metrics.compile_time.labels(result.backend).observe(seconds)
        return result, seconds

    def close(self) -> None:
        self._closed = True
        self._drop_idle()

    async def _ask(self, request: Compile) -> Compiled | Refused:
        child, timeout = await self._take(), self._settings.compile_timeout
        try:
            async with asyncio.timeout(timeout):
                result, has_grown = await child.links[0].ask(request)
        except BaseException as error:
            child.kill()
            if isinstance(error, TimeoutError):
                return Refused(
                    f"compiling took over {timeout:g} s (--compile-timeout)", "compile-timeout"
                )
            if isinstance(error, ChildLost):
                raise _Crashed from None
            raise
        if has_grown or self._closed:
            child.kill()
        else:
            self._idle.append(child)
        assert isinstance(result, Compiled | Refused)
        return result

    async def _take(self) -> Child:
        while self._idle:
            child = self._idle.pop()
            if not child.links[0].lost:
                return child
        order = AsCompiler(self._settings.compile_memory, self._settings.max_nesting)
        return await self._forker.fork(order)

    def _drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().kill()


class _Crashed(Exception):
    """The compiler process ended before it answered."""
