"""Answers each request for states within a time slice, from a bounded cache of graphs."""

import contextlib
import secrets
import time
from dataclasses import dataclass
from functools import partial

from cachetools import LRUCache

from maskd.automaton import follower, reach
from maskd.automaton.counters import Counters
from maskd.automaton.groups import Forgets
from maskd.automaton.reader import Reader
from maskd.automaton.tokens.classes import Classifier
from maskd.automaton.tokens.repeat_filter import repeat_filter_of
from maskd.backends.base import Compiled
from maskd.backends.compile import Backends, lower_again
from maskd.grammar import cfg, structure
from maskd.grammar.spec import Refused, Spec
from maskd.tokens.prefixes import Prefixes
from maskd.tokens.spacing import Habit
from maskd.tokens.splitter import Splitter
from maskd.tokens.vocab import MatcherGaveUp, Vocab
from maskd.worker.deriver.conditions import Conditions, names_in
from maskd.worker.deriver.following import OutOfTime, follow
from maskd.worker.deriver.graph import Graph
from maskd.worker.deriver.learnable import Learnable
from maskd.worker.deriver.state_ids import StateIds
from maskd.worker.messages import Derive, Derived, Failed, Open
from maskd.worker.sequence.marker import find_marker
from maskd.worker.sequence.opening import Guides, WorkerGrammar

_SLICE_SECONDS = 0.05
# A log that has left the cached states waits for such a slice to end.
_EXPLORING_SLICE_SECONDS = 0.02
_MAX_STATES_PER_REPLY = 256
# The limit for all graphs together. A node takes about a kilobyte.
_MAX_NODES = 400_000
_MAX_GRAPHS = 512
# The CPU time that each graph may spend on states that no log has reached yet.
_EXPLORING_SECONDS = 1.0
# And after each log that has reached new states, since it is likely to go on into more.
_EXPLORING_AGAIN_SECONDS = 0.04


@dataclass
class _CachedGraph:
    name: int
    graph: Graph
    exploring_seconds: float

    def explore(self, deadline: float) -> bool:
        """Derives the likeliest states ahead of the traffic. Returns whether more remain."""
        while self.exploring_seconds > 0:
            if time.monotonic() > deadline:
                return True
            if (node := self.graph.nearest()) is None:
                break
            began = time.process_time()
            self.graph.derive(node)
            self.exploring_seconds -= time.process_time() - began
        return False


class Deriver:
    def __init__(self, vocab: Vocab, backends: Backends, splitter: Splitter | None) -> None:
        self._vocab, self._backends, self._splitter = vocab, backends, splitter
        self._classifier = Classifier(vocab)
        self._prefixes = Prefixes(vocab.tokens)
        self._longest_token = max(map(len, vocab.tokens))
        self._habit = Habit()
        # A client sees only the keys that end before a token, so no token may hold a whole one.
        self._can_be_watched = repeat_filter_of(vocab).repeats.is_usual
        self._graphs = LRUCache[tuple[Open, bool], _CachedGraph](_MAX_NODES, _weight)

    def answer(self, request: Derive) -> Derived | None:
        """Returns None if the request must be sent again with the grammar's source."""
        try:
            return self._answer(request)
        except (Refused, Failed, MatcherGaveUp, RecursionError):
            self._graphs.pop((request.opened, request.watches_keys), None)
            return Derived(0)

    def _answer(self, request: Derive) -> Derived | None:
        cached = self._graphs.pop((request.opened, request.watches_keys), None)
        if cached is None:
            if request.source is None:
                return None
            graph = self._graph(request, *request.source)
            cached = _CachedGraph(1 + secrets.randbits(63), graph, _EXPLORING_SECONDS)
        # A graph grows as it is used, so it is weighed again.
        self._graphs[request.opened, request.watches_keys] = cached
        graph, deadline, states_at = cached.graph, time.monotonic() + _SLICE_SECONDS, []
        known = len(graph.states)
        with contextlib.suppress(OutOfTime):
            for log in request.logs:
                states_at.append(follow(graph, log, deadline))
                if time.monotonic() > deadline:
                    break
        if len(graph.states) > known:
            cached.exploring_seconds = max(cached.exploring_seconds, _EXPLORING_AGAIN_SECONDS)
        explores = request.explore and cached.explore(time.monotonic() + _EXPLORING_SLICE_SECONDS)
        first = request.known if request.graph == cached.name else 0
        end = first + _MAX_STATES_PER_REPLY
        names = graph.conditions.names if graph.conditions and not first else ()
        has_more = end < len(graph.states)
        return Derived(cached.name, graph.states[first:end], states_at, has_more, explores, names)

    def _graph(self, request: Derive, spec: Spec, compiled: Compiled) -> Graph:
        if compiled.is_own_reading:
            raise Refused("the backend did not compile the rules that states are made from")
        vocab, marker, opened = self._vocab, None, request.opened
        lowered, forgets = lower_again(spec, vocab), Forgets.NOTHING
        root, is_structure = lowered.rules(), structure.find(lowered)
        if request.watches_keys and self._can_be_watched and not cfg.may_need_repeats(root):
            # How many tokens an ending takes depends on which keys are left.
            forgets_more = compiled.has_forgetful and not spec.steerable
            forgets = Forgets.OPTIONAL_KEYS_TOO if forgets_more else Forgets.FREE_KEYS
        measures = reach.measure(root, 0).rules if spec.steerable else None
        reader = Reader(forgets, is_structure=is_structure, measures=measures)
        start, backend = follower.start(reader.call(root)), self._backends[compiled.backend]
        grammar = WorkerGrammar(compiled, backend, vocab, self._splitter, self._habit, forgets)
        names = names_in(root) if forgets is Forgets.OPTIONAL_KEYS_TOO else []
        if opened.marker is not None:
            marker = find_marker(opened.marker, vocab, opened.stop_tokens)
        # Each graph has its own counters, so that what they remember is freed with it.
        counters = Counters(self._longest_token)
        free = reach.has_free_keys(root)
        ids = StateIds(
            start,
            forgets,
            free,
            marker,
            vocab,
            self._classifier,
            self._prefixes,
            counters,
            compiled.holds_layout,
        )
        need = compiled.min_tokens + (marker.most_tokens if marker else 0) + 1
        open_cursor = partial(grammar.open, opened, Guides(vocab))
        learnable = Learnable(self._prefixes, not opened.tenant, is_structure is not None)
        conditions = Conditions(names) if names else None
        budget_need = need if spec.steerable else None
        return Graph(
            ids,
            learnable,
            conditions,
            open_cursor,
            vocab,
            self._habit,
            opened.stop_tokens,
            budget_need,
        )


def _weight(cached: _CachedGraph) -> int:
    return min(max(len(cached.graph.nodes), _MAX_NODES // _MAX_GRAPHS), _MAX_NODES)
