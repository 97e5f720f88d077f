"""The state cache: a graph of states for each grammar and tenant, bounded in bytes."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import NamedTuple

from maskd_client import _metrics
from maskd_client._cache import states
from maskd_client._cache.states import END, ENDED, SPAN_STRIDE, Blob, State
from maskd_client._wire.proto import maskd_pb2 as pb

# Estimates of Python's memory use. `maskd bench` compares their sum with tracemalloc's.
_GRAPH_BYTES = 1500
_ENTRY_BYTES = 120
_STATE_BYTES = 600
_EDGE_BYTES = 100
_CONDITION_BYTES = 40


class GraphKey(NamedTuple):
    grammar_id: str
    stop_tokens: frozenset[int]
    marker: str | int | None
    spans: bool
    tenant: str

    def write(self, opening: pb.Open) -> None:
        opening.grammar_id, opening.tenant = self.grammar_id, self.tenant
        opening.stop_tokens.extend(self.stop_tokens)
        if not self.spans:
            opening.without_spans = True
        if isinstance(self.marker, str):
            opening.reasoning.text = self.marker
        elif self.marker is not None:
            opening.reasoning.token = self.marker


class Graph:
    """The states of one grammar that have arrived from the daemon. Once dropped, it stays empty."""

    def __init__(self, key: GraphKey) -> None:
        self.key = key
        # The daemon's name for this graph. State ids are valid only within one name.
        self.name = 0
        self.dropped = False
        # How many sequences have been opened on it.
        self.sequences = 0
        # How many times new states have arrived.
        self.arrivals = 0
        self.size = 0
        # A state stays serialized until a sequence reaches it, as most never do.
        self.messages: dict[int, bytes] = {}
        self.states: dict[int, State] = {ENDED: END}
        self.blobs: list[Blob] = []
        # The bit of each key that its states' conditions may refer to.
        self.key_bits: dict[bytes, int] = {}
        # Where a span depends on the last two tokens: (state id, *those tokens) to the id of the
        # state to use.
        self.contexts: dict[tuple[int, ...], int] = {}


class StateCache:
    """Any thread may read a graph's `states` and `contexts` without the lock."""

    def __init__(self, max_bytes: int, width: int) -> None:
        self.max_bytes, self.size, self._width = max_bytes, 0, width
        # The daemon's limits. A step that exceeds one goes to the daemon, which refuses it.
        self.max_tokens = self.max_draft_tokens = 0
        # How many times new states have arrived, in any graph.
        self.arrivals = 0
        self.lock = threading.Lock()
        # Least recently opened first.
        self._graphs: dict[GraphKey, Graph] = {}
        self._blobs: dict[bytes, Blob] = {}

    def open(self, key: GraphKey) -> Graph:
        """Returns the graph for a new sequence, and marks it as recently used."""
        with self.lock:
            if (graph := self._graphs.pop(key, None)) is None:
                graph = self._graphs[key] = Graph(key)
                self._charge(graph, _GRAPH_BYTES)
            else:
                self._graphs[key] = graph
            graph.sequences += 1
            return graph

    def load(self, graph: Graph, state_id: int) -> State | None:
        """Deserializes a state into `graph.states`. Returns None if it has not arrived."""
        if state_id not in graph.messages:
            return None
        with self.lock:
            if state_id in graph.states or graph.dropped:
                return graph.states.get(state_id)
            message = pb.CachedState.FromString(graph.messages[state_id])
            blobs = [graph.blobs[n - 1] for n in (message.mask, message.classes) if n]
            before = sum(blob.size for blob in blobs)
            state = states.read_state(message, graph.blobs, self._width)
            rest = states.read_rest_of_span(state, message, self._width) if state.span else []
            graph.states.update({state_id + SPAN_STRIDE * later.taken: later for later in rest})
            graph.states[state_id] = state
            if state.by_context and message.targets:
                graph.contexts[(state_id, *message.tokens)] = message.targets[0]
            self._count(sum(blob.size for blob in blobs) - before)
            size = _STATE_BYTES * (1 + len(rest)) + _EDGE_BYTES * (
                len(state.edges) + len(state.structure)
            )
            size += _CONDITION_BYTES * sum(len(each.tokens) for each in message.conditions)
            self._charge(graph, size + len(message.class_targets))
            return state

    def receive(self, graph: Graph, response: pb.DeriveResponse) -> Graph:
        """Stores the states and returns their graph: a new one, if the daemon began a new one."""
        messages = {state.id: state.SerializeToString() for state in response.states}
        with self.lock:
            if graph.dropped:
                return graph
            self.max_tokens, self.max_draft_tokens = response.max_tokens, response.max_draft_tokens
            if graph.name and graph.name != response.graph:
                self._drop(old := graph)
                graph = self._graphs[old.key] = Graph(old.key)
                graph.sequences, graph.size = old.sequences, _GRAPH_BYTES
                self._count(_GRAPH_BYTES)
            graph.name = response.graph
            graph.key_bits.update({name: 1 << n for n, name in enumerate(response.key_names)})
            graph.blobs += map(self._intern, response.blobs)
            graph.messages.update(messages)
            self._charge(graph, sum(map(len, messages.values())) + _ENTRY_BYTES * len(messages))
            return graph

    def add_context(self, graph: Graph, state_id: int, context: Iterable[int], target: int) -> None:
        with self.lock:
            if not graph.dropped and (key := (state_id, *context)) not in graph.contexts:
                graph.contexts[key] = target
                self._charge(graph, 2 * _ENTRY_BYTES)

    def clear(self) -> None:
        with self.lock:
            for graph in list(self._graphs.values()):
                self._drop(graph)

    def _intern(self, data: bytes) -> Blob:
        if data not in self._blobs:
            self._blobs[data] = Blob(data)
            self._count(len(data))
        self._blobs[data].users += 1
        return self._blobs[data]

    def _charge(self, graph: Graph, size: int) -> None:
        graph.size += size
        self._count(size)
        while self.size > self.max_bytes:
            self._drop(next(iter(self._graphs.values())))

    def _drop(self, graph: Graph) -> None:
        del self._graphs[graph.key]
        graph.dropped = True
        self._count(-graph.size)
        for blob in graph.blobs:
            blob.users -= 1
            if not blob.users:
                del self._blobs[blob.data]
                self._count(-blob.size)
        for table in (graph.states, graph.messages, graph.contexts, graph.blobs):
            table.clear()

    def _count(self, size: int) -> None:
        self.size += size
        _metrics.count("state_cache_bytes", size)
