"""The cache of compiled grammars that all clients share, bounded in bytes."""

import asyncio
import contextlib
import dataclasses
import hashlib
import itertools
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from cachetools import TTLCache

from maskd.backends.base import Compiled
from maskd.grammar.spec import XGRAMMAR, Problem, Refused, Spec
from maskd.server import logs, metrics
from maskd.server.processes.tokenizer_processes import TokenizerProcesses
from maskd.server.registry.quarantine import Quarantine
from maskd.server.settings import Settings
from maskd.worker.messages import Compile

logger = logging.getLogger(__name__)

_MAX_REFUSALS = 256
# The objects around a grammar, in the server and in a worker.
_ENTRY_BYTES = 12_000


@dataclass(eq=False)
class CacheEntry:
    # The hash of the spec as a replay sends it, so every daemon gives a replay the same id.
    id: str
    # The grammar's number in the workers. Never reused, so a late message cannot affect another.
    serial: int
    processes: TokenizerProcesses
    spec: Spec
    compiled: Compiled
    size: int
    compile_seconds: float
    # The hashes of the requested specs that compiled to this grammar.
    aliases: set[str] = field(default_factory=set)
    # Its open sequences and waiting callers. While it has any, evicting it would free no memory.
    users: int = 0
    was_opened: bool = False
    # After the grammar crashes or stalls the deriver, no states are derived for it until this
    # time.monotonic().
    underivable_until: float = 0

    @property
    def needs_slow_group(self) -> bool:
        return _needs_slow_group(self.spec, self.compiled)

    @property
    def step_seconds(self) -> float:
        return self.processes.step_seconds.get(self.serial, 0)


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
        self.entries: dict[str, CacheEntry] = {}
        self._aliases: dict[str, str] = {}
        self._compiling: dict[str, _Compile] = {}
        # A client that retries would otherwise take a compiler each time, up to its timeout.
        self._refused: TTLCache[str, Problem] = TTLCache(_MAX_REFUSALS, settings.quarantine)
        self._serials = itertools.count(1)

    @property
    def compiling(self) -> bool:
        return bool(self._compiling)

    def find(self, processes: TokenizerProcesses, grammar_id: str) -> CacheEntry | None:
        entry = self.entries.get(self._aliases.get(grammar_id, grammar_id))
        if entry is None or entry.processes is not processes:
            return None
        self.entries[entry.id] = self.entries.pop(entry.id)
        return entry

    @contextlib.asynccontextmanager
    async def get(
        self, processes: TokenizerProcesses, spec: Spec, tenant: str = ""
    ) -> AsyncIterator[CacheEntry]:
        """Yields a grammar that a worker holds. Raises Refused, Overloaded or ChildLost."""
        key = hash_of(processes, spec)
        metrics.cache["hit" if self.find(processes, key) else "miss"].inc()
        while (entry := self.find(processes, key)) is None:
            if (problem := self._refused.get(key)) is not None:
                raise Refused(problem)
            try:
                await self._wait_for_compile(processes, key, spec, tenant)
            except Refused as refusal:
                self._refused[key] = refusal.problem
                raise
        entry.users += 1
        try:
            self._evict()
            processes.step_seconds.setdefault(entry.serial, 0)
            await processes.group(entry.needs_slow_group).load(entry.serial, entry.compiled)
            yield entry
        finally:
            self.release(entry)

    def release(self, entry: CacheEntry) -> None:
        entry.users -= 1
        if not entry.users:
            self._evict()

    def drop_tokenizer(self, processes: TokenizerProcesses) -> None:
        for entry in [entry for entry in self.entries.values() if entry.processes is processes]:
            self._remove(entry)

    async def _wait_for_compile(
        self, processes: TokenizerProcesses, key: str, spec: Spec, tenant: str
    ) -> None:
        running = self._compiling.get(key)
        if running is None or running.task.done():
            task = asyncio.create_task(self._compile(processes, key, spec, tenant))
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

    async def _compile(
        self, processes: TokenizerProcesses, key: str, spec: Spec, tenant: str
    ) -> None:
        # A small grammar is first loaded in a worker untried, to save time. If that fails, the
        # second round compiles it in full, which finds the reason.
        for may_defer in (True, False):
            compiled, seconds = await processes.compilers.compile(Compile(spec, may_defer), tenant)
            serial, group = next(self._serials), processes.group(_needs_slow_group(spec, compiled))
            try:
                if not compiled.untried or await group.try_load(serial, compiled):
                    self._add(processes, key, spec, serial, compiled, seconds)
                    return
            finally:
                if (entry := self.find(processes, key)) is None or entry.serial != serial:
                    processes.unload(serial)

    def _add(
        self,
        processes: TokenizerProcesses,
        key: str,
        spec: Spec,
        serial: int,
        compiled: Compiled,
        seconds: float,
    ) -> None:
        # The source is kept for the deriver, and the payload for workers that start later.
        size = _ENTRY_BYTES + len(spec.text) + len(compiled.payload)
        size += compiled.loaded_bytes * self._settings.workers
        if size > self._settings.cache_bytes:
            raise Refused(
                f"the compiled grammar takes {size} bytes, and the whole cache has "
                f"{self._settings.cache_bytes} (--cache-bytes)",
                "cache-bytes",
            )
        inexact = bool(compiled.unenforced)
        replayed = dataclasses.replace(spec, backend=compiled.backend, best_effort=inexact)
        grammar_id = hash_of(processes, replayed)
        entry = self.entries.get(grammar_id)
        if entry is not None and entry.processes is not processes:
            self._remove(entry)
        if entry is None or entry.processes is not processes:
            entry = CacheEntry(grammar_id, serial, processes, spec, compiled, size, seconds)
            self.entries[grammar_id] = entry
            self.size += size
        entry.aliases.add(key)
        self._aliases[key] = grammar_id
        # Evict after a delay, so that the callers waiting for this grammar can claim it first.
        asyncio.get_running_loop().call_later(1, self._evict)
        logger.info("compiled in %.3f s, %d bytes", seconds, size, extra=logs.about(grammar_id))

    def _evict(self) -> None:
        while self.size > self._settings.cache_bytes:
            entry = next((entry for entry in self.entries.values() if not entry.users), None)
            if entry is None:
                return
            self._remove(entry)
            logger.info("evicted", extra=logs.about(entry.id))

    def _remove(self, entry: CacheEntry) -> None:
        del self.entries[entry.id]
        for alias in entry.aliases:
            self._aliases.pop(alias, None)
        self.size -= entry.size
        entry.processes.unload(entry.serial)


def _needs_slow_group(spec: Spec, compiled: Compiled) -> bool:
    """Whether the grammar runs in the group for handwritten grammars.

    All of xgrammar's grammars do, so that the other group's workers never pause to import it.
    """
    return spec.kind in ("ebnf", "lark") or compiled.backend == XGRAMMAR


def hash_of(processes: TokenizerProcesses, spec: Spec) -> str:
    # The text is hashed directly: its repr would take several times as long as the hash.
    options = dataclasses.replace(spec, text="")
    return hashlib.sha256(f"{processes.tokenizer_id}{options!r}{spec.text}".encode()).hexdigest()
