"""The registered tokenizers, each with its pool of processes."""

import asyncio
import logging

from maskd.server import wire
from maskd.server.processes.pool import Pool
from maskd.server.registry.grammars import GrammarCache
from maskd.server.settings import Settings
from maskd_client._wire import layout
from maskd_client._wire.proto import maskd_pb2 as pb

log = logging.getLogger(__name__)


class UnknownTokenizer(Exception):
    pass


class Tokenizers:
    """Unused ones stay until their place is needed, so a restarted engine finds its grammars."""

    def __init__(self, settings: Settings, cache: GrammarCache) -> None:
        self._settings, self._cache = settings, cache
        # Least recently used first.
        self.pools: dict[str, Pool] = {}
        self._starting: dict[str, asyncio.Task[None]] = {}

    def get(self, tokenizer_id: str) -> Pool:
        pool = self.pools.pop(tokenizer_id, None)
        if pool is None:
            raise UnknownTokenizer("unknown tokenizer: register it")
        self.pools[tokenizer_id] = pool
        return pool

    async def register(self, tokenizer: pb.Tokenizer) -> str:
        """Raises Malformed, Overloaded, BadTokenizer or ChildLost."""
        size, limit = tokenizer.ByteSize(), self._settings.max_tokenizer_bytes
        if size > limit:
            raise wire.Malformed(
                f"the tokenizer has {size} bytes, over {limit} (--max-tokenizer-bytes)"
            )
        tokenizer_id = await asyncio.to_thread(layout.tokenizer_id, tokenizer)
        if tokenizer_id not in self.pools:
            if tokenizer_id not in self._starting:
                pool = Pool(
                    tokenizer_id,
                    wire.read_vocab(tokenizer),
                    self._settings,
                    self._cache.quarantine.add,
                )
                self._make_room()
                task = self._starting[tokenizer_id] = asyncio.create_task(self._start(pool))
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.shield(self._starting[tokenizer_id])
        return tokenizer_id

    def close(self) -> None:
        for pool in self.pools.values():
            pool.close()

    def _make_room(self) -> None:
        limit = self._settings.max_tokenizers
        if len(self.pools) + len(self._starting) < limit:
            return
        unused = next((pool for pool in self.pools.values() if not pool.sessions), None)
        if unused is None:
            raise wire.Overloaded(f"{limit} tokenizers are in use (--max-tokenizers)")
        del self.pools[unused.tokenizer_id]
        self._cache.drop_pool(unused)
        unused.close()

    async def _start(self, pool: Pool) -> None:
        try:
            await pool.start()
        finally:
            del self._starting[pool.tokenizer_id]
        self.pools[pool.tokenizer_id] = pool
        log.info("tokenizer %.12s registered, %d wide", pool.tokenizer_id, pool.vocab.width)
