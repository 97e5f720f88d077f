"""The registered tokenizers, each with its pool of processes."""

import asyncio
import logging

from maskd.server import wire
from maskd.server.cache import GrammarCache
from maskd.server.pool import Pool
from maskd.server.settings import Settings
from maskd_client import _connection
from maskd_client._proto import maskd_pb2 as pb

log = logging.getLogger(__name__)

# Unused tokenizers are kept so that an engine that restarts finds its grammars compiled.
MAX_UNUSED = 4


class Tokenizers:
    def __init__(self, settings: Settings, cache: GrammarCache) -> None:
        self._settings, self._cache = settings, cache
        # Least recently used first.
        self._pools: dict[str, Pool] = {}
        self._starting: dict[str, asyncio.Task[None]] = {}

    def find(self, tokenizer_id: str) -> Pool | None:
        pool = self._pools.pop(tokenizer_id, None)
        if pool is not None:
            self._pools[tokenizer_id] = pool
        return pool

    async def register(self, tokenizer: pb.Tokenizer) -> str:
        """Raises Malformed, BadTokenizer or ChildLost."""
        tokenizer_id = await asyncio.to_thread(_connection.tokenizer_id, tokenizer)
        if self.find(tokenizer_id) is None:
            if tokenizer_id not in self._starting:
                pool = Pool(tokenizer_id, wire.read_vocab(tokenizer), self._settings)
                self._starting[tokenizer_id] = asyncio.create_task(self._start(pool))
            await asyncio.shield(self._starting[tokenizer_id])
        return tokenizer_id

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    async def _start(self, pool: Pool) -> None:
        try:
            await pool.start()
        finally:
            del self._starting[pool.tokenizer_id]
        unused = [old for old in self._pools.values() if not old.sessions]
        for old in unused[:-MAX_UNUSED]:
            del self._pools[old.tokenizer_id]
            self._cache.drop_pool(old)
            old.close()
        self._pools[pool.tokenizer_id] = pool
        log.info("tokenizer %.12s registered, %d wide", pool.tokenizer_id, pool.vocab.width)
