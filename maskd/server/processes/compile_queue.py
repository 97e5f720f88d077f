"""The queue of compiles, in which tenants take turns."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import AsyncIterator

from maskd.server.wire import Overloaded


class CompileQueue:
    def __init__(self, slots: int, max_queued: int) -> None:
        self._slots, self._max_queued = slots, max_queued
        self._running: Counter[str] = Counter()
        # The tenant that was served longest ago comes first.
        self._queues: dict[str, deque[asyncio.Future[None]]] = {}

    @property
    def queued(self) -> int:
        return sum(map(len, list(self._queues.values())))

    def has_room(self, tenant: str) -> bool:
        """Whether `take` would not wait."""
        return self._running.total() < self._slots and self._is_below_share(tenant)

    @contextlib.asynccontextmanager
    async def take(self, tenant: str) -> AsyncIterator[None]:
        """Waits for a free compiler slot and holds it. Raises Overloaded if the queue is full."""
        turn = asyncio.get_running_loop().create_future()
        self._queues.setdefault(tenant, deque()).append(turn)
        self._grant()
        if self.queued > self._max_queued:
            # Refuse from the longest queue, so that a flood hurts only the tenant that sent it.
            longest = max([tenant, *self._queues], key=lambda name: len(self._queues.get(name, ())))
            refusal = Overloaded(
                f"{self._max_queued} compiles are already queued (--max-queued-compiles)"
            )
            dropped = self._queues[longest][-1]
            self._leave(longest, dropped)
            if not dropped.done():
                dropped.set_exception(refusal)
        try:
            await turn
            yield
        finally:
            if turn.cancelled():
                self._leave(tenant, turn)
            elif turn.exception() is None:
                self._running -= Counter([tenant])
                self._grant()

    def _grant(self) -> None:
        while self._running.total() < self._slots:
            waiting = list(filter(self._is_below_share, self._queues))
            if not waiting:
                return
            tenant = min(waiting, key=self._running.__getitem__)
            turn = self._queues[tenant][0]
            self._leave(tenant, turn)
            if tenant in self._queues:
                self._queues[tenant] = self._queues.pop(tenant)
            if not turn.done():
                self._running[tenant] += 1
                turn.set_result(None)

    def _is_below_share(self, tenant: str) -> bool:
        """No named tenant may take every slot, since all of its compiles may be slow."""
        return not tenant or self._running[tenant] < max(1, self._slots - 1)

    def _leave(self, tenant: str, turn: asyncio.Future[None]) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._queues[tenant].remove(turn)
            if not self._queues[tenant]:
                del self._queues[tenant]
