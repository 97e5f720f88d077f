"""Fetches states from the daemon's deriver after cache misses, on a background thread."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import grpc

from maskd_client._cache.state_cache import Graph, GraphKey, StateCache
from maskd_client._transport.connection import Connection, logger
from maskd_client._wire.proto import maskd_pb2 as pb

_CALL_TIMEOUT = 120.0
_MAX_GRAPHS = 256
_MAX_LOGS = 16
_TOKENS_PER_CALL = 1 << 16
# The pause between calls, each of which briefly takes the GIL from the engine.
_PAUSE_SECONDS = 0.002
_RETRY_SECONDS = 0.5
_SETTLING_POLL_SECONDS = 0.02
# How long not to ask again about a grammar that the daemon has no states for.
_NO_STATES_SECONDS = 300.0
# The same for a graph that was evicted on arrival, so that a small cache does not thrash.
_EVICTED_SECONDS = 10.0
# Most grammars that have had few sequences never get more. So the states of a first sequence, and
# those that no log has reached, are *doubtful* work: it waits until the first steps are over, and
# all of it together gets a small share of the deriver's time.
_SEQUENCES_TO_EXPLORE = 4
_DOUBTFUL_DELAY = 0.05
_DOUBTFUL_SHARE = 0.05
_MAX_DOUBTFUL = 8
_CROWDED_SECONDS = 1.0


class StateReply(NamedTuple):
    graph: Graph
    # The log as it was sent, and by offset the ids of its states that the graph's edges do not lead
    # to.
    tokens: list[int]
    state_at_offset: dict[int, int]


class StateRequest:
    """A log whose states are wanted. `tokens` is the live list, copied only at the call."""

    __slots__ = ("queued", "reply", "tokens")

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.queued = tokens, False
        self.reply: StateReply | None = None


@dataclass
class _Work:
    graph: Graph
    source: pb.Grammar
    since: float
    asked: list[StateRequest] = field(default_factory=list)

    @property
    def is_doubtful(self) -> bool:
        return self.graph.sequences < (2 if self.asked else _SEQUENCES_TO_EXPLORE)


class StateFetcher:
    def __init__(self, cache: StateCache, connection: Callable[[], Connection | None]) -> None:
        self.cache, self._connection = cache, connection
        self._lock, self._wake = threading.Lock(), threading.Event()
        # Oldest first. Work with no requests asks the deriver to explore likely states.
        self._queue: dict[GraphKey, _Work] = {}
        self._paused_until: dict[GraphKey, float] = {}
        self._doubtful_after = 0.0
        self._thread: threading.Thread | None = None
        self._calling = self._closed = False

    @property
    def idle(self) -> bool:
        return not self._queue and not self._calling

    def settle(self, seconds: float) -> bool:
        """Waits until all that was asked for has come, doubtful work too. False if time ran out."""
        deadline = time.monotonic() + seconds
        while not self.idle and time.monotonic() < deadline:
            self._doubtful_after = 0
            self._wake.set()
            time.sleep(_SETTLING_POLL_SECONDS)
        return self.idle

    def ask(self, graph: Graph, source: pb.Grammar, wanted: StateRequest) -> None:
        """Queues the request. Never waits for the daemon."""
        now = time.monotonic()
        if (
            self._connection() is None
            or graph.dropped
            or now < self._paused_until.get(graph.key, 0)
        ):
            return
        with self._lock:
            self._enqueue(_Work(graph, source, now, [wanted]))
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="maskd-states", daemon=True)
                self._thread.start()
        if graph.sequences > 1 or len(self._queue) == 1:
            self._wake.set()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self.cache.clear()

    def _enqueue(self, work: _Work) -> None:
        queued = self._queue.setdefault(work.graph.key, work)
        if queued.graph.dropped:
            queued.graph = work.graph
        if queued is not work:
            queued.asked += work.asked[: _MAX_LOGS - len(queued.asked)]
        for wanted in queued.asked:
            wanted.queued = True
        if len(self._queue) > _MAX_GRAPHS:
            works = self._queue.values()
            self._dequeue(next((w for w in works if w.is_doubtful), next(iter(works))))

    def _dequeue(self, work: _Work) -> _Work:
        del self._queue[work.graph.key]
        for wanted in work.asked:
            wanted.queued = False
        return work

    def _run(self) -> None:
        while not self._closed:
            self._wake.clear()
            with self._lock:
                work, delay = self._next()
                self._calling = work is not None
            if work is None:
                self._wake.wait(delay)
                continue
            began = time.monotonic()
            try:
                self._fetch(work)
            # A closed channel raises ValueError. Sequences that still miss will ask again.
            except (grpc.RpcError, ValueError, OSError) as error:
                logger.debug("could not fetch states: %r", error)
                time.sleep(_RETRY_SECONDS)
            if work.is_doubtful:
                self._doubtful_after = began + (time.monotonic() - began) / _DOUBTFUL_SHARE
            time.sleep(_PAUSE_SECONDS)

    def _next(self) -> tuple[_Work | None, float | None]:
        """The most useful work, or else how long to wait for some."""
        regular = [work for work in self._queue.values() if not work.is_doubtful]
        if regular:
            return self._dequeue(next((work for work in regular if work.asked), regular[0])), None
        for work in list(self._queue.values())[:-_MAX_DOUBTFUL]:
            self._dequeue(work)
            # So many new grammars keep the workers busy, and few of them will come again.
            self._doubtful_after = max(self._doubtful_after, time.monotonic() + _CROWDED_SECONDS)
        if (first := next(iter(self._queue.values()), None)) is None:
            return None, None
        delay = max(self._doubtful_after, first.since + _DOUBTFUL_DELAY) - time.monotonic()
        return (None, delay) if delay > 0 else (self._dequeue(first), None)

    def _fetch(self, work: _Work) -> None:
        connection, graph, cache = self._connection(), work.graph, self.cache
        if connection is None or graph.dropped:
            return
        logs, room = [], _TOKENS_PER_CALL
        for wanted in work.asked:
            if room > 0:
                logs.append(wanted.tokens.copy())
                room -= len(logs[-1])
        request = pb.DeriveRequest(tokenizer_id=connection.tokenizer_id, watches_keys=True)
        graph.key.write(request.open)
        request.explore = not logs and 2 * cache.size < cache.max_bytes
        for tokens in logs:
            request.logs.add(tokens=tokens)
        response = self._call(connection, request, graph)
        if response.unknown_grammar:
            compiling = pb.CompileRequest(tokenizer_id=request.tokenizer_id, grammar=work.source)
            compiling.tenant = graph.key.tenant
            connection.stub.Compile(compiling, _CALL_TIMEOUT, connection.metadata())
            response = self._call(connection, request, graph)
        if not response.graph:
            self._pause(graph.key, _NO_STATES_SECONDS)
            return
        first, graph = response, cache.receive(graph, response)
        del request.logs[:]
        while response.more_states and not graph.dropped:
            response = self._call(connection, request, graph)
            if response.graph != first.graph:
                return
            cache.receive(graph, response)
        if graph.dropped:
            self._pause(graph.key, _EVICTED_SECONDS)
            return
        self._answer(graph, work.asked, logs[: first.logs_followed], first)
        left = work.asked[first.logs_followed :]
        if left or response.more_to_explore or (logs and graph.sequences > 1):
            with self._lock:
                self._enqueue(_Work(graph, work.source, -math.inf, left))

    def _call(
        self, connection: Connection, request: pb.DeriveRequest, graph: Graph
    ) -> pb.DeriveResponse:
        request.graph, request.known_states = graph.name, len(graph.messages)
        return connection.stub.Derive(request, _CALL_TIMEOUT, connection.metadata())

    def _answer(
        self,
        graph: Graph,
        asked: list[StateRequest],
        logs: list[list[int]],
        response: pb.DeriveResponse,
    ) -> None:
        replies = [StateReply(graph, tokens, {}) for tokens in logs]
        for found in response.detours:
            tokens, end = logs[found.log], found.offset
            if found.context_of:
                self.cache.add_context(graph, found.context_of, tokens[:end][-2:], found.state)
            else:
                replies[found.log].state_at_offset[end] = found.state
        for wanted, answer in zip(asked, replies, strict=False):
            wanted.reply = answer
        graph.arrivals += 1
        self.cache.arrivals += 1

    def _pause(self, key: GraphKey, seconds: float) -> None:
        recent = list(self._paused_until.items())[-_MAX_GRAPHS:]
        self._paused_until = {**dict(recent), key: time.monotonic() + seconds}
