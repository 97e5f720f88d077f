"""Waiting for steps on an asyncio loop, which reads the replies itself."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial

from maskd_client._step.exchange import Exchange
from maskd_client._transport.connection import Connection
from maskd_client._transport.dispatcher import Dispatcher
from maskd_client._transport.links import call_on

# How often to check for deadlines, a new connection, and a request that was only partly sent.
_TICK_SECONDS = 0.02


class _Reader:
    """Reads one client's replies for as long as any task on its loop awaits one."""

    def __init__(self, dispatcher: Dispatcher, loop: asyncio.AbstractEventLoop) -> None:
        self.waiters = 0
        self._dispatcher, self._loop = dispatcher, loop
        self._watched: Connection | None = None
        self._unwatch: Callable[[], None] = lambda: None
        self._timer: asyncio.Handle = loop.call_soon(self._tick)

    def stop(self) -> None:
        self._timer.cancel()
        self._watch(None)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
        self._read()

    def _read(self) -> None:
        if self.waiters:
            self._watch(self._dispatcher.connection)
            self._dispatcher.poll()

    def _watch(self, connection: Connection | None) -> None:
        if connection is not self._watched:
            self._unwatch()
            self._watched, self._unwatch = connection, lambda: None
            if connection is not None:
                self._unwatch = connection.link.watch(self._loop, self._read)


_readers: dict[tuple[Dispatcher, asyncio.AbstractEventLoop], _Reader] = {}


async def masks(dispatcher: Dispatcher, exchange: Exchange) -> None:
    """Waits for the masks. Cancelling leaves the step in flight, so it can be awaited again."""
    loop, arrived = asyncio.get_running_loop(), asyncio.Event()
    with dispatcher.lock:
        if exchange.has_masks:
            return
        exchange.on_masks.append(partial(call_on, loop, arrived.set))
    if (key := (dispatcher, loop)) not in _readers:
        _readers[key] = _Reader(dispatcher, loop)
    reader = _readers[key]
    reader.waiters += 1
    try:
        await arrived.wait()
    finally:
        reader.waiters -= 1
        if not reader.waiters:
            _readers.pop(key).stop()
