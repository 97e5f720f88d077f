"""Finding the grammars whose masks keep holding a worker up.

One call into a grammar library cannot be interrupted, so all other sequences wait for its end.
"""

import time
from collections.abc import Hashable

# A call that is shorter than this holds nobody up for long.
_FREE_SECONDS = 0.002
# Beyond that, a grammar may take this much at once, and this share of the time in the long run.
_BURST_SECONDS = 0.2
_SHARE = 0.05


class Meter:
    def __init__(self) -> None:
        # When each account's excess will have been paid off.
        self._clear_at: dict[Hashable, float] = {}
        self._cpu = 0.0

    def start(self) -> None:
        """As a slice begins."""
        self._cpu = time.thread_time()

    def is_over(self, account: Hashable, seconds: float) -> bool:
        """Charges the call that has ended the slice. A pause of the worker is free."""
        if seconds <= _FREE_SECONDS:
            return False
        excess = max(0.0, min(seconds, time.thread_time() - self._cpu) - _FREE_SECONDS)
        now = time.monotonic()
        self._clear_at = {other: at for other, at in self._clear_at.items() if at > now}
        clear_at = self._clear_at[account] = self._clear_at.get(account, now) + excess / _SHARE
        return (clear_at - now) * _SHARE > _BURST_SECONDS
