"""The registered tokenizers, each with its own child processes."""

import asyncio
import logging

from maskd.server import wire
from maskd.server.processes.tokenizer_processes import TokenizerProcesses
from maskd.server.registry.grammars import GrammarCache
from maskd.server.settings import Settings
from maskd_client._wire import layout
from maskd_client._wire.proto import maskd_pb2 as pb

logger = logging.getLogger(__name__)


class UnknownTokenizer(Exception):
    pass


class Tokenizers:
    """An unused tokenizer stays until room is needed, so a restarted engine finds its grammars."""

    def __init__(self, settings: Settings, cache: GrammarCache) -> None:
        self._settings, self._cache = settings, cache
        # Least recently used first.
        self.by_id: dict[str, TokenizerProcesses] = {}
        self._starting: dict[str, asyncio.Task[None]] = {}

    def get(self, tokenizer_id: str) -> TokenizerProcesses:
        processes = self.by_id.pop(tokenizer_id, None)
        if processes is None:
            raise UnknownTokenizer("unknown tokenizer: register it")
        self.by_id[tokenizer_id] = processes
        return processes

    async def register(self, tokenizer: pb.Tokenizer) -> str:
        """Raises Malformed, Overloaded, BadTokenizer or ChildLost."""
        size, limit = tokenizer.ByteSize(), self._settings.max_tokenizer_bytes
        if size > limit:
            raise wire.Malformed(
                f"the tokenizer has {size} bytes, over {limit} (--max-tokenizer-bytes)"
            )
        tokenizer_id = await asyncio.to_thread(layout.tokenizer_id, tokenizer)
        if tokenizer_id not in self.by_id:
            if tokenizer_id not in self._starting:
                processes = TokenizerProcesses(
                    tokenizer_id,
                    wire.read_vocab(tokenizer),
                    self._settings,
                    self._cache.quarantine.add,
                )
                self._make_room()
                task = self._starting[tokenizer_id] = asyncio.create_task(self._start(processes))
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.shield(self._starting[tokenizer_id])
        return tokenizer_id

    def close(self) -> None:
        for processes in self.by_id.values():
            processes.close()

    def _make_room(self) -> None:
        limit = self._settings.max_tokenizers
        if len(self.by_id) + len(self._starting) < limit:
            return
        unused = next(
            (processes for processes in self.by_id.values() if not processes.sessions), None
        )
        if unused is None:
            raise wire.Overloaded(f"{limit} tokenizers are in use (--max-tokenizers)")
        del self.by_id[unused.tokenizer_id]
        self._cache.drop_tokenizer(unused)
        unused.close()

    async def _start(self, processes: TokenizerProcesses) -> None:
        try:
            await processes.start()
        finally:
            del self._starting[processes.tokenizer_id]
        self.by_id[processes.tokenizer_id] = processes
        logger.info(
            "tokenizer %.12s registered, with vocab_size %d",
            processes.tokenizer_id,
            processes.vocab.width,
        )
