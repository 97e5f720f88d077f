"""A session's sequences: which worker holds each, and under which key."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from maskd.server import metrics, senders, wire
from maskd.server.processes.tokenizer_processes import TokenizerProcesses
from maskd.server.processes.worker_handle import GrammarUse, WorkerHandle
from maskd.server.registry.grammars import CacheEntry, GrammarCache
from maskd.server.settings import Settings
from maskd.worker.messages import LOST, Failure, Fault, Open
from maskd_client._wire.proto import maskd_pb2 as pb

# A key names a sequence in the workers. Keys are unique across sessions, so no client can name
# another client's sequence. 0 means no sequence.
_keys = itertools.count(1)

_NO_GRAMMAR = Failure(Fault.UNKNOWN_GRAMMAR, "unknown grammar: send its source, or compile it")
SLOW = Failure(Fault.SLOW, "the sequence's grammar is slow; send it in a step without skip_slow")
# After these failures the client replays the sequence.
_RETRIED = (LOST, SLOW)


class HeldSequence(NamedTuple):
    worker: WorkerHandle
    key: int
    entry: CacheEntry
    sender: senders.Sender
    use: GrammarUse


class Sequences:
    def __init__(
        self, processes: TokenizerProcesses, cache: GrammarCache, settings: Settings
    ) -> None:
        self.held: dict[int, HeldSequence] = {}
        # Sequences that a worker was busy with when it died. A successful replay clears them.
        self.suspects: set[int] = set()
        # Sequences lost with a worker, which the client has not yet replayed or closed.
        self._lost: set[int] = set()
        self._processes, self._cache, self._limit = processes, cache, settings.max_sequences

    def open(self, request: pb.Open, entry: CacheEntry | None, skip_slow: bool) -> Open | Failure:
        """Assigns the sequence to a worker, and returns the Open message for that worker."""
        replaced = self.held.pop(request.sequence, None)
        try:
            opened = self._open(request, entry, skip_slow)
            if isinstance(opened, Failure) and opened not in (LOST, SLOW, _NO_GRAMMAR):
                about = entry.id if entry else "", opened.fault.name.lower()
                senders.failed(senders.of(request), *about, "a sequence could not start")
            return opened
        finally:
            self._lost.discard(request.sequence)
            # Free the old sequence last, or the cache might evict the grammar being opened.
            if replaced is not None:
                self._free([replaced])

    def fail(self, failures: dict[int, Failure]) -> dict[int, Failure]:
        """Forgets these sequences, and returns what to tell the client."""
        told = {sequence: self._blame(sequence, failure) for sequence, failure in failures.items()}
        for sequence, failure in told.items():
            held, cause = self.held.get(sequence), failure.fault.name.lower()
            if held is None or not held.sender.is_shadow:
                metrics.failures[cause].inc()
            if held is not None and failure not in _RETRIED:
                senders.failed(held.sender, held.entry.id, cause, "a sequence failed")
        self.close(sequence for sequence, failure in told.items() if failure not in _RETRIED)
        self._lost.update(sequence for sequence, failure in told.items() if failure in _RETRIED)
        self._free([held for sequence in told if (held := self.held.pop(sequence, None))])
        return told

    def close(self, sequences: Iterable[int]) -> None:
        closed = set(sequences)
        self._lost -= closed
        self.suspects -= closed
        self._free([held for sequence in closed if (held := self.held.pop(sequence, None))])

    def _blame(self, sequence: int, failure: Failure) -> Failure:
        if failure.fault is Fault.CRASHED and sequence not in self.suspects:
            # Blame a sequence only at its second crash: the first may be a kill from outside.
            self.suspects.add(sequence)
            return LOST
        if failure.fault is Fault.CRASHED and sequence in self.held:
            self._cache.quarantine.add(self.held[sequence].use)
        return failure

    def _open(self, request: pb.Open, entry: CacheEntry | None, skip_slow: bool) -> Open | Failure:
        opened = wire.read_open(request, self._processes.vocab.width)
        if isinstance(opened, Failure):
            return opened
        if len(self.held) >= self._limit:
            message = f"the connection has {self._limit} open sequences (--max-sequences)"
            return Failure(Fault.OVERLOADED, message)
        if entry is None:
            return _NO_GRAMMAR
        use = GrammarUse(entry.id, opened.tenant)
        if refusal := self._cache.quarantine.refusal(use, request.sequence in self._lost):
            return Failure(Fault.GRAMMAR, refusal)
        if skip_slow and use in self._processes.aside:
            return SLOW
        group = self._processes.group(entry.needs_slow_group, use)
        parent = self.held.get(request.parent) if request.HasField("parent") else None
        if parent is not None and (parent.entry is not entry or parent.worker not in group.workers):
            parent = None
        recurs, entry.was_opened = entry.was_opened, True
        worker = (
            parent.worker if parent else group.pick_worker(entry.serial, entry.compiled, recurs)
        )
        if worker is None:
            return LOST if request.sequence in self._lost else _NO_GRAMMAR
        worker.sequences += 1
        entry.users += 1
        senders.uses(sender := senders.of(request), entry.id)
        self.held[request.sequence] = HeldSequence(worker, next(_keys), entry, sender, use)
        return opened._replace(grammar=entry.serial, parent=parent.key if parent else None)

    def _free(self, sequences: list[HeldSequence]) -> None:
        keys = defaultdict(list)
        for held in sequences:
            keys[held.worker].append(held.key)
            self._cache.release(held.entry)
        for worker, closed in keys.items():
            worker.forget_sequences(closed)
