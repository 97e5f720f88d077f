"""The compiled grammars of all clients, bounded in bytes."""

import asyncio
import contextlib
import dataclasses
import hashlib
import itertools
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from maskd.backends.base import Compiled
from maskd.grammar.spec import Refused, Spec
from maskd.server.pool import Pool
from maskd.server.settings import Settings

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Entry:
    id: str
    # Its name in the workers. Never reused, so a late message cannot hit its successor.
    serial: int
    pool: Pool
    compiled: Compiled
    size: int
    # Open sequences and callers that wait for it. Evicting it then would free no memory.
    users: int = 0


class GrammarCache:
    def __init__(self, settings: Settings) -> None:
        self.size = 0
        self._settings = settings
        # Least recently used first.
        self._entries: dict[str, Entry] = {}
        self._compiling: dict[str, asyncio.Task[None]] = {}
        self._serials = itertools.count(1)

    def find(self, pool: Pool, grammar_id: str) -> Entry | None:
        entry = self._entries.get(grammar_id)
        if entry is None or entry.pool is not pool:
            return None
        self._entries[grammar_id] = self._entries.pop(grammar_id)
        return entry

    @contextlib.asynccontextmanager
    async def get(self, pool: Pool, spec: Spec) -> AsyncIterator[Entry]:
        """Yields a grammar that a worker holds. Raises Refused or ChildLost."""
        grammar_id = _grammar_id(pool, spec)
        while (entry := self._lookup(pool, grammar_id, spec)) is None:
            if grammar_id not in self._compiling:
                task = asyncio.create_task(self._compile(pool, grammar_id, spec))
                # Its callers may all have left by the time it is refused.
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
                self._compiling[grammar_id] = task
            await asyncio.shield(self._compiling[grammar_id])
        entry.users += 1
        try:
            self._evict()
            await pool.load(entry.serial, entry.compiled)
            yield entry
        finally:
            self.release(entry)

    def release(self, entry: Entry) -> None:
        entry.users -= 1
        if not entry.users:
            self._evict()

    def drop_pool(self, pool: Pool) -> None:
        for entry in [entry for entry in self._entries.values() if entry.pool is pool]:
            self._remove(entry)

    def _lookup(self, pool: Pool, grammar_id: str, spec: Spec) -> Entry | None:
        """A replay names the backend that was chosen for it, and is the same grammar."""
        entry = self.find(pool, grammar_id)
        if entry is None and spec.backend:
            entry = self.find(pool, _grammar_id(pool, dataclasses.replace(spec, backend="")))
            if entry is not None and entry.compiled.backend != spec.backend:
                return None
        return entry

    async def _compile(self, pool: Pool, grammar_id: str, spec: Spec) -> None:
        began = time.monotonic()
        try:
            compiled = await pool.compilers.compile(spec)
        finally:
            del self._compiling[grammar_id]
        # The payload is kept for workers that start later.
        size = len(compiled.payload) + compiled.loaded_bytes * self._settings.workers
        if size > self._settings.cache_bytes:
            raise Refused(
                f"the compiled grammar takes {size} bytes, and the whole cache has "
                f"{self._settings.cache_bytes} (--cache-bytes)"
            )
        if stale := self._entries.get(grammar_id):
            self._remove(stale)
        self._entries[grammar_id] = Entry(grammar_id, next(self._serials), pool, compiled, size)
        self.size += size
        # Later, so that those who wait for it can claim it first.
        asyncio.get_running_loop().call_later(1, self._evict)
        seconds = time.monotonic() - began
        log.info("grammar %.12s compiled in %.3f s, %d bytes", grammar_id, seconds, size)

    def _evict(self) -> None:
        if self.size <= self._settings.cache_bytes:
            return
        for entry in [entry for entry in self._entries.values() if not entry.users]:
            self._remove(entry)
            log.info("grammar %.12s evicted", entry.id)
            if self.size <= self._settings.cache_bytes:
                return

    def _remove(self, entry: Entry) -> None:
        del self._entries[entry.id]
        self.size -= entry.size
        entry.pool.unload(entry.serial)


def _grammar_id(pool: Pool, spec: Spec) -> str:
    return hashlib.sha256(f"{pool.tokenizer_id}{spec!r}".encode()).hexdigest()
