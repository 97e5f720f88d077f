"""Noticing that a worker has stopped making progress, and whether its sequence is to blame."""

import asyncio
import contextlib
from collections.abc import Callable

import psutil

_TICK = 0.05
# A worker that uses no CPU time at all counts as frozen only after at least this long.
_MIN_FROZEN_SECONDS = 1.0


class StallWatch:
    """Polls one worker while it has jobs.

    Only CPU time counts against a sequence, so none is blamed for a paused or overloaded machine.
    """

    def __init__(
        self,
        pid: int,
        progress: Callable[[], object | None],
        limit: Callable[[], float],
        on_stall: Callable[[bool], None],
    ) -> None:
        """`progress` returns a value that changes as the worker advances, or None if it is idle.

        `limit` returns the CPU seconds that one call may take. `on_stall` gets True if the worker
        computed for that long, and False if it is frozen.
        """
        self._pid, self._progress, self._limit, self._on_stall = pid, progress, limit, on_stall
        self._timer: asyncio.TimerHandle | None = None
        self._last: object | None = None
        # The worker's CPU seconds when it was first seen stuck, and at the last tick.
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
        # Frozen time is counted in ticks, so a pause that also stops the server adds nothing.
        self._cpu, self._frozen_ticks = (first, cpu), (self._frozen_ticks + 1) * (cpu == previous)
        if cpu - first >= limit:
            self._on_stall(True)
        elif self._frozen_ticks * _TICK >= max(limit, _MIN_FROZEN_SECONDS):
            self._on_stall(False)
        else:
            self.arm()

    def _cpu_seconds(self) -> float:
        """The CPU time of the thread that runs steps. The other threads load grammars."""
        with contextlib.suppress(psutil.Error):
            threads = psutil.Process(self._pid).threads()
            main = next((thread for thread in threads if thread.id == self._pid), threads[0])
            return float(main.user_time + main.system_time)
        return 0.0
