"""The compiled grammars of all clients, bounded in bytes."""

import asyncio
import contextlib
import dataclasses
import hashlib
import itertools
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from maskd.backends.base import Compiled
from maskd.grammar.spec import Refused, Spec
from maskd.server.pool import Pool
from maskd.server.quarantine import Quarantine
from maskd.server.settings import Settings

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Entry:
    # The hash of what a replay sends, so a replay gets the same id from any daemon.
    id: str
    # Its name in the workers. Never reused, so a late message cannot hit its successor.
    serial: int
    pool: Pool
    compiled: Compiled
    size: int
    # The hashes of the requests that led to it.
    aliases: set[str] = field(default_factory=set)
    # Open sequences and callers that wait for it. Evicting it then would free no memory.
    users: int = 0


@dataclass
class _Compile:
    task: asyncio.Task[None]
    waiters: int = 0


class GrammarCache:
    def __init__(self, settings: Settings) -> None:
        self.size = 0
        self.quarantine = Quarantine(settings.quarantine)
        self._settings = settings
        # Least recently used first.
        self._entries: dict[str, Entry] = {}
        self._aliases: dict[str, str] = {}
        self._compiling: dict[str, _Compile] = {}
        self._serials = itertools.count(1)

    @property
    def compiling(self) -> bool:
        return bool(self._compiling)

    def find(self, pool: Pool, grammar_id: str) -> Entry | None:
        entry = self._entries.get(self._aliases.get(grammar_id, grammar_id))
        if entry is None or entry.pool is not pool:
            return None
        self._entries[entry.id] = self._entries.pop(entry.id)
        return entry

    @contextlib.asynccontextmanager
    async def get(self, pool: Pool, spec: Spec, tenant: str = "") -> AsyncIterator[Entry]:
        """Yields a grammar that a worker holds. Raises Refused, Overloaded or ChildLost."""
        key = _hash(pool, spec)
        while (entry := self.find(pool, key)) is None:
            await self._wait_for_compile(pool, key, spec, tenant)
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

    async def _wait_for_compile(self, pool: Pool, key: str, spec: Spec, tenant: str) -> None:
        running = self._compiling.get(key)
        if running is None or running.task.done():
            task = asyncio.create_task(self._compile(pool, key, spec, tenant))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            running = self._compiling[key] = _Compile(task)
        running.waiters += 1
        try:
            await asyncio.shield(running.task)
        finally:
            running.waiters -= 1
            if not running.waiters:
                running.task.cancel()
                if self._compiling.get(key) is running:
                    del self._compiling[key]

    async def _compile(self, pool: Pool, key: str, spec: Spec, tenant: str) -> None:
        began = time.monotonic()
        compiled = await pool.compilers.compile(spec, tenant)
        # The payload is kept for workers that start later.
        size = len(compiled.payload) + compiled.loaded_bytes * self._settings.workers
        if size > self._settings.cache_bytes:
            raise Refused(
                f"the compiled grammar takes {size} bytes, and the whole cache has "
                f"{self._settings.cache_bytes} (--cache-bytes)"
            )
        inexact = bool(compiled.unenforced)
        replayed = dataclasses.replace(spec, backend=compiled.backend, best_effort=inexact)
        grammar_id = _hash(pool, replayed)
        entry = self._entries.get(grammar_id)
        if entry is not None and entry.pool is not pool:
            self._remove(entry)
        if entry is None or entry.pool is not pool:
            entry = Entry(grammar_id, next(self._serials), pool, compiled, size)
            self._entries[grammar_id] = entry
            self.size += size
        entry.aliases.add(key)
        self._aliases[key] = grammar_id
        # Later, so that those who wait for it can claim it first.
        asyncio.get_running_loop().call_later(1, self._evict)
        seconds = time.monotonic() - began
        log.info("grammar %.12s compiled in %.3f s, %d bytes", grammar_id, seconds, size)

    def _evict(self) -> None:
        while self.size > self._settings.cache_bytes:
            entry = next((entry for entry in self._entries.values() if not entry.users), None)
            if entry is None:
                return
            self._remove(entry)
            log.info("grammar %.12s evicted", entry.id)

    def _remove(self, entry: Entry) -> None:
        del self._entries[entry.id]
        for alias in entry.aliases:
            self._aliases.pop(alias, None)
        self.size -= entry.size
        entry.pool.unload(entry.serial)


def _hash(pool: Pool, spec: Spec) -> str:
    return hashlib.sha256(f"{pool.tokenizer_id}{spec!r}".encode()).hexdigest()
