"""The grammars that a client has compiled, so that compiling one again needs no call."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass

_MAX_BYTES = 32 << 20
_ENTRY_BYTES = 2048
# Cached steps never reach the daemon, so a grammar in use is recompiled this often to keep the
# daemon from evicting it.
_REFRESH_SECONDS = 300.0


@dataclass
class _Entry:
    grammar_id: str
    grammar: object
    refresh_at: float


class GrammarCache:
    """An LRU cache, keyed by serialized spec and bounded in bytes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Least recently used first.
        self._entries: dict[bytes, _Entry] = {}
        self._bytes = 0

    def get(self, source: bytes) -> tuple[object, bool]:
        """The grammar or None, and whether it is time to compile it again."""
        with self._lock:
            if (entry := self._entries.pop(source, None)) is None:
                return None, True
            self._entries[source], now = entry, time.monotonic()
            if is_due := now >= entry.refresh_at:
                entry.refresh_at = now + _REFRESH_SECONDS
            return entry.grammar, is_due

    def put(self, source: bytes, grammar_id: str, grammar: object) -> None:
        with self._lock:
            self._remove(source)
            self._entries[source] = _Entry(grammar_id, grammar, time.monotonic() + _REFRESH_SECONDS)
            self._bytes += _size(source)
            while self._bytes > _MAX_BYTES:
                self._remove(next(iter(self._entries)))

    def forget(self, grammar_id: str) -> None:
        with self._lock:
            for source in [
                s for s, entry in self._entries.items() if entry.grammar_id == grammar_id
            ]:
                self._remove(source)

    def clear(self) -> None:
        with self._lock:
            self._entries, self._bytes = {}, 0

    def _remove(self, source: bytes) -> None:
        if self._entries.pop(source, None) is not None:
            self._bytes -= _size(source)


def _size(source: bytes) -> int:
    # The grammar keeps its source too, for replays.
    return 2 * len(source) + _ENTRY_BYTES
