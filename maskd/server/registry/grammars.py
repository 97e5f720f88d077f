"""The compiled grammars of all clients, bounded in bytes."""

import asyncio
import contextlib
import dataclasses
import hashlib
import itertools
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from maskd.backends.base import Compiled
from maskd.grammar.spec import XGRAMMAR, Refused, Spec
from maskd.server import logs, metrics
from maskd.server.processes.pool import Pool
from maskd.server.registry.quarantine import Quarantine
from maskd.server.settings import Settings
from maskd.worker.messages import Compile

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Entry:
    # The hash of what a replay sends, so a replay gets the same id from any daemon.
    id: str
    # Its name in the workers. Never reused, so a late message cannot hit its successor.
    serial: int
    pool: Pool
    spec: Spec
    compiled: Compiled
    size: int
    compile_seconds: float
    # The hashes of the requests that led to it.
    aliases: set[str] = field(default_factory=set)
    # Open sequences and callers that wait for it. Evicting it then would free no memory.
    users: int = 0
    # By time.monotonic: until when it is kept from the deriver, which it has taken down.
    underivable_until: float = 0

    @property
    def is_written(self) -> bool:
        return _is_written(self.spec, self.compiled)

    @property
    def step_seconds(self) -> float:
        return self.pool.step_seconds.get(self.serial, 0)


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
        self.entries: dict[str, Entry] = {}
        self._aliases: dict[str, str] = {}
        self._compiling: dict[str, _Compile] = {}
        self._serials = itertools.count(1)

    @property
    def compiling(self) -> bool:
        return bool(self._compiling)

    def find(self, pool: Pool, grammar_id: str) -> Entry | None:
        entry = self.entries.get(self._aliases.get(grammar_id, grammar_id))
        if entry is None or entry.pool is not pool:
            return None
        self.entries[entry.id] = self.entries.pop(entry.id)
        return entry

    @contextlib.asynccontextmanager
    async def get(self, pool: Pool, spec: Spec, tenant: str = "") -> AsyncIterator[Entry]:
        """Yields a grammar that a worker holds. Raises Refused, Overloaded or ChildLost."""
        key = hash_of(pool, spec)
        metrics.cache["hit" if self.find(pool, key) else "miss"].inc()
        while (entry := self.find(pool, key)) is None:
            await self._wait_for_compile(pool, key, spec, tenant)
        entry.users += 1
        try:
            self._evict()
            pool.step_seconds.setdefault(entry.serial, 0)
            await pool.lane(entry.is_written).load(entry.serial, entry.compiled)
            yield entry
        finally:
            self.release(entry)

    def release(self, entry: Entry) -> None:
        entry.users -= 1
        if not entry.users:
            self._evict()

    def drop_pool(self, pool: Pool) -> None:
        for entry in [entry for entry in self.entries.values() if entry.pool is pool]:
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
        # A worker may fail to load an untried grammar. The full compile then finds out why.
        for may_defer in (True, False):
            compiled, seconds = await pool.compilers.compile(Compile(spec, may_defer), tenant)
            serial, lane = next(self._serials), pool.lane(_is_written(spec, compiled))
            try:
                if not compiled.untried or await lane.try_load(serial, compiled):
                    self._add(pool, key, spec, serial, compiled, seconds)
                    return
            finally:
                if (entry := self.find(pool, key)) is None or entry.serial != serial:
                    pool.unload(serial)

    def _add(
        self, pool: Pool, key: str, spec: Spec, serial: int, compiled: Compiled, seconds: float
    ) -> None:
        # The source is kept for the deriver, and the payload for workers that start later.
        size = len(spec.text) + len(compiled.payload) + len(compiled.endings)
        size += compiled.loaded_bytes * self._settings.workers
        if size > self._settings.cache_bytes:
            raise Refused(
                f"the compiled grammar takes {size} bytes, and the whole cache has "
                f"{self._settings.cache_bytes} (--cache-bytes)"
            )
        inexact = bool(compiled.unenforced)
        replayed = dataclasses.replace(spec, backend=compiled.backend, best_effort=inexact)
        grammar_id = hash_of(pool, replayed)
        entry = self.entries.get(grammar_id)
        if entry is not None and entry.pool is not pool:
            self._remove(entry)
        if entry is None or entry.pool is not pool:
            entry = Entry(grammar_id, serial, pool, spec, compiled, size, seconds)
            self.entries[grammar_id] = entry
            self.size += size
        entry.aliases.add(key)
        self._aliases[key] = grammar_id
        # Later, so that those who wait for it can claim it first.
        asyncio.get_running_loop().call_later(1, self._evict)
        log.info("compiled in %.3f s, %d bytes", seconds, size, extra=logs.about(grammar_id))

    def _evict(self) -> None:
        while self.size > self._settings.cache_bytes:
            entry = next((entry for entry in self.entries.values() if not entry.users), None)
            if entry is None:
                return
            self._remove(entry)
            log.info("evicted", extra=logs.about(entry.id))

    def _remove(self, entry: Entry) -> None:
        del self.entries[entry.id]
        for alias in entry.aliases:
            self._aliases.pop(alias, None)
        self.size -= entry.size
        entry.pool.unload(entry.serial)


def _is_written(spec: Spec, compiled: Compiled) -> bool:
    """xgrammar's grammars count too, so that no other worker pauses to import it."""
    return spec.kind in ("ebnf", "lark") or compiled.backend == XGRAMMAR


def hash_of(pool: Pool, spec: Spec) -> str:
    # The repr of a long text takes several times as long as its hash.
    options = dataclasses.replace(spec, text="")
    return hashlib.sha256(f"{pool.tokenizer_id}{options!r}{spec.text}".encode()).hexdigest()
