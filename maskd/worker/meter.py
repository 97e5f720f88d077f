"""Finding the grammars whose masks repeatedly block a worker.

A call into a grammar library cannot be interrupted, so all other sequences wait until it returns.
"""

import time
from collections.abc import Hashable

# This much of each call is free, since it delays the other sequences very little.
FREE_SECONDS = 0.002
# For the time beyond that, each grammar and tenant has a leaky bucket: it may take this many
# seconds in a burst, and this share of the worker's time in the long run.
_BURST_SECONDS = 0.2
_SHARE = 0.05
# A programming language's masks take several milliseconds, which a forward pass hides if a step has
# only one of them. So in the workers for grammar files, each step brings this much more.
_PER_STEP_SECONDS = 0.008


class Meter:
    def __init__(self) -> None:
        # The time at which each use's bucket will be empty again.
        self._clear_at: dict[Hashable, float] = {}
        self._cpu = 0.0

    def start(self) -> None:
        """Call this at the start of each time slice."""
        self._cpu = time.thread_time()

    def forgive(self, seconds: float) -> None:
        """Takes CPU time that was no grammar's doing out of this time slice."""
        self._cpu += seconds

    def allow_one_step(self, use: Hashable) -> None:
        """What a quick mask leaves of this makes up for earlier, slower ones."""
        if use in self._clear_at:
            self._clear_at[use] -= _PER_STEP_SECONDS / _SHARE

    def is_over(self, use: Hashable, seconds: float) -> bool:
        """Charges the call that ended the slice, and returns whether that use is over its limit.

        Only CPU time is charged, so no grammar is blamed for a paused worker.
        """
        if seconds <= FREE_SECONDS:
            return False
        excess = max(0.0, min(seconds, time.thread_time() - self._cpu) - FREE_SECONDS)
        now = time.monotonic()
        self._clear_at = {other: at for other, at in self._clear_at.items() if at > now}
        clear_at = self._clear_at[use] = self._clear_at.get(use, now) + excess / _SHARE
        return (clear_at - now) * _SHARE > _BURST_SECONDS
