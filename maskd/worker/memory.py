"""A worker's memory: giving it back, and finding the sequence that takes too much of it."""

import ctypes
import gc
import os
import time
from collections import Counter
from collections.abc import Callable
from functools import lru_cache

import psutil

from maskd.worker.messages import Failure, Fault

# Reading the size takes some 20 µs.
_CHECK_SECONDS = 0.05
# Less growth than this is not worth a garbage collection.
_MIN_RETURNED_BYTES = 8 << 20
# After a sequence has failed, the next one does only once this share of the limit has been added.
_STRIDE = 0.05

_process = lru_cache(1)(psutil.Process)


def resident_bytes(pid: int | None = None) -> int:
    """By default of this process. Without mapped files, which the kernel may drop."""
    info = _process(pid or os.getpid()).memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def give_back() -> None:
    """Returns freed memory to the system. glibc keeps it otherwise, and only glibc has the call."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Memory:
    """Past half of the limit, each sequence is charged with the growth during its own work."""

    def __init__(self, limit: int, drop_caches: Callable[[], None]) -> None:
        self.is_metering = False
        # What the loaded grammars take. `--cache-bytes` bounds that, and not this limit.
        self.grammar_bytes = 0
        self._limit, self._drop_caches = limit, drop_caches
        self._base = self._size = self._tidied = resident_bytes()
        self._charges, self._checked, self._ceiling = Counter[int](), 0.0, 0.0

    def charge(self, key: int) -> None:
        """Call this after each piece of work for a sequence, while `is_metering`."""
        before, self._size = self._size, resident_bytes()
        self._charges[key] += self._size - before

    def forget(self, key: int) -> None:
        self._charges.pop(key, None)

    def check(self) -> tuple[int, Failure] | None:
        """The sequence that has to fail, if the worker is over its limit."""
        if not self.is_metering:
            if (now := time.monotonic()) < self._checked + _CHECK_SECONDS:
                return None
            self._checked, self._size = now, resident_bytes()
        used = self._size - self._base - self.grammar_bytes
        if used > max(self._limit, self._ceiling) and self._charges:
            self._ceiling = used + _STRIDE * self._limit
            return self._culprit()
        self.is_metering = 2 * used > self._limit
        if not self.is_metering:
            self._charges.clear()
            self._ceiling = 0
        return None

    def tidy(self) -> None:
        """Gives back what closed sequences have left. It may take 0.1 s, so steps must be rare."""
        self._tidied = min(self._tidied, size := resident_bytes() - self.grammar_bytes)
        if size > self._tidied + _MIN_RETURNED_BYTES:
            self._drop_caches()
            give_back()
            self._size = resident_bytes()
            # Open sequences may hold the rest, and give it back when they close.
            self._tidied = min(self._size - self.grammar_bytes, (self._tidied + size) // 2)

    def _culprit(self) -> tuple[int, Failure]:
        [(key, taken)] = self._charges.most_common(1)
        limit = f"{self._limit >> 20} MiB (--worker-memory)"
        if 2 * taken > self._charges.total():
            return key, Failure(Fault.GRAMMAR, f"the sequence took its worker past {limit}")
        return key, Failure(Fault.OVERLOADED, f"its worker's sequences take over {limit}")
