"""Compiler processes. A grammar is first compiled in one, so that a runaway can be killed."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

from maskd.backends.base import Compiled
from maskd.grammar.spec import Refused
from maskd.server import metrics
from maskd.server.processes.child import Child, ChildLost, Stuck
from maskd.server.processes.compile_queue import CompileQueue
from maskd.server.processes.forker import Forker
from maskd.server.settings import Settings
from maskd.worker.messages import OUT_OF_MEMORY, AsCompiler, Compile

# A compile is slow after this much CPU time.
_SLOW_SECONDS = 1.0
_TICK = 0.1

_OnSlow = Callable[[], Awaitable[None]]


class Compilers:
    def __init__(self, forker: Forker, settings: Settings) -> None:
        # Every compile starts in the first queue. A slow one moves on, and so holds up no new one.
        self._quick, self._slow = (
            CompileQueue(settings.compilers, settings.max_queued_compiles) for _ in range(2)
        )
        self._forker, self._settings = forker, settings
        self._idle: list[Child] = []
        self._closed = False

    @property
    def queued(self) -> int:
        return self._quick.queued + self._slow.queued

    async def warm_up(self) -> None:
        self._idle.append(await self._take())

    async def compile(self, request: Compile, tenant: str) -> tuple[Compiled, float]:
        """Returns the compiled grammar and the seconds that compiling took.

        Raises Refused, Overloaded, or ChildLost if no compiler process starts.
        """
        asked = time.monotonic()
        async with contextlib.AsyncExitStack() as slot:

            async def move_to_slow_queue() -> None:
                await slot.aclose()
                await slot.enter_async_context(self._slow.take(tenant))

            async def on_slow() -> None:
                if not self._slow.has_room(tenant):
                    raise _NoRoom
                await move_to_slow_queue()

            await slot.enter_async_context(self._quick.take(tenant))
            began = time.monotonic()
            metrics.compile_queue_time.observe(began - asked)
            try:
                result = await self._ask_twice(request, on_slow)
            except _NoRoom:
                await move_to_slow_queue()
                began = time.monotonic()
                result = await self._ask_twice(request, None)
        if isinstance(result, Refused):
            raise result
        seconds = time.monotonic() - began
        metrics.compile_time.labels(result.backend).observe(seconds)
        return result, seconds

    def close(self) -> None:
        self._closed = True
        self._drop_idle()

    async def _ask_twice(self, request: Compile, on_slow: _OnSlow | None) -> Compiled | Refused:
        """A compiler may have been killed from outside, or have had little memory left."""
        with contextlib.suppress(_Crashed):
            return await self._ask(request, on_slow)
        self._drop_idle()
        with contextlib.suppress(_Crashed):
            return await self._ask(request, on_slow)
        return Refused(OUT_OF_MEMORY + ", or crashed", "compile-memory")

    async def _ask(self, request: Compile, on_slow: _OnSlow | None) -> Compiled | Refused:
        child, timeout = await self._take(), self._settings.compile_timeout
        try:
            async with asyncio.timeout(timeout):
                result, has_grown = await _watch(child, child.links[0].ask(request), on_slow)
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
        if self._forker.is_stuck:
            raise Stuck
        order = AsCompiler(self._settings.compile_memory, self._settings.max_nesting)
        return await self._forker.fork(order)

    def _drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().kill()


async def _watch(child: Child, answer: asyncio.Future[Any], on_slow: _OnSlow | None) -> Any:
    """Waits for the answer. Raises ChildLost, also if the compiler has been stopped."""
    first = None
    try:
        while not (await asyncio.wait([answer], timeout=_TICK))[0]:
            child.kill_if_stopped()
            first = child.cpu_seconds() if first is None else first
            if on_slow is not None and child.cpu_seconds() > first + _SLOW_SECONDS:
                await on_slow()
                on_slow = None
        return answer.result()
    finally:
        answer.cancel()


class _NoRoom(Exception):
    """The compile is slow, and has to wait for other slow ones."""


class _Crashed(Exception):
    """The compiler process ended before it answered."""
