"""Noticing that a worker has stopped making progress, and whether its sequence is to blame."""

import asyncio
import contextlib
from collections.abc import Callable

import psutil

_TICK = 0.05
# A worker that has had no CPU time at all is given at least this long.
_MIN_FROZEN_SECONDS = 1.0


class StallWatch:
    """Only CPU time counts against a sequence, so a pause or a busy machine convicts nobody."""

    def __init__(
        self,
        pid: int,
        progress: Callable[[], object | None],
        limit: Callable[[], float],
        on_stall: Callable[[bool], None],
    ) -> None:
        """`position` is None while the worker is idle. `on_stall` is told if it was computing."""
        self._pid, self._progress, self._limit, self._on_stall = pid, progress, limit, on_stall
        self._timer: asyncio.TimerHandle | None = None
        self._last: object | None = None
        # CPU seconds when it was first seen stuck, and at the last tick.
        self._cpu: tuple[float, float] | None = None
        self._frozen_ticks = 0

    def arm(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._timer, last, self._last = None, self._last, self._progress()
        if self._last is None:
            return
        if self._last != last:
            self._cpu, self._frozen_ticks = None, 0
            self.arm()
            return
        cpu, limit = self._cpu_seconds(), self._limit()
        first, previous = self._cpu or (cpu, cpu)
        # Counting ticks, not seconds, forgives a pause of the whole machine.
        self._cpu, self._frozen_ticks = (first, cpu), (self._frozen_ticks + 1) * (cpu == previous)
        if cpu - first >= limit:
            self._on_stall(True)
        elif self._frozen_ticks * _TICK >= max(limit, _MIN_FROZEN_SECONDS):
            self._on_stall(False)
        else:
            self.arm()

    def _cpu_seconds(self) -> float:
        """Of the thread that runs steps. Other threads load grammars."""
        with contextlib.suppress(psutil.Error):
            threads = psutil.Process(self._pid).threads()
            main = next((thread for thread in threads if thread.id == self._pid), threads[0])
            return float(main.user_time + main.system_time)
        return 0.0
