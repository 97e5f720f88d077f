"""Following a client's log through a graph, and deriving the states that it meets.

In a graph that many users share, the states of a listed value are derived together with those of
all the other values in its place. If they are too many, the log is left to the workers there.
"""

import math
import time
from collections.abc import Iterator

from maskd.tokens.splitter import CONTEXT_TOKENS
from maskd.worker.deriver.graph import ENDED, Graph, Node
from maskd.worker.deriver.state_ids import UNCACHEABLE, StateId
from maskd.worker.messages import StateAt

# Counting exactly takes about 0.1 ms per token.
_MAX_COUNTED_TOKENS = 4096
# Every request rereads a log's tokens in uncacheable states, so logs with more are left to the
# workers.
_MAX_UNCACHEABLE_TOKENS = 1024
_MAX_SIBLINGS = 512


class OutOfTime(Exception):
    """The time slice ended. The states derived so far are kept, so a retry gets further."""


def follow(graph: Graph, log: list[int], deadline: float) -> list[StateAt]:
    """Walks the log as the client's `Visited` does, and notes its layout in the graph's habit.

    Returns the state wherever that would get stuck.
    """
    return _Follower(graph, log, deadline).run()


class _Follower:
    def __init__(self, graph: Graph, log: list[int], deadline: float) -> None:
        self._graph, self._log, self._deadline = graph, log, deadline
        self._found: list[StateAt] = []
        # The last state id whose length counts were all exact, and its offset in the log.
        self._exact = graph.ids.start, 0
        # The last node that told nothing of a value, and the offset after the last such token.
        self._before_value: Node | None = None
        self._value_end = -CONTEXT_TOKENS

    def run(self) -> list[StateAt]:
        graph = self._graph
        node, taken, spent, uncacheable = self._derived(graph.start), 0, 0, 0
        for offset, token in enumerate(self._log, 1):
            if node is None or node.state is None or token >= len(graph.tokens):
                break
            if (uncacheable := uncacheable + node.state.uncacheable) > _MAX_UNCACHEABLE_TOKENS:
                break
            if node.slack == math.inf and not taken and not graph.ids.lacks_text(node.key):
                self._exact = node.key, offset - 1
            graph.habit.note(node.key.spacing)
            spent = 0 if node.slack == math.inf else spent + len(graph.tokens[token])
            span, target = node.state.span, None
            is_telling = graph.learnable.is_telling(node.key.rest)
            if not is_telling:
                self._before_value = node
            if is_telling or not (span or token in node.state.structure):
                self._value_end = offset
            if not span:
                if (number := node.target(token)) == ENDED:
                    break
                target = graph.nodes.get(number)
            elif token == span[taken]:
                if (taken := taken + 1) < len(span):
                    continue
                target = graph.nodes.get(node.state.targets[0])
            if target is None or spent > target.slack:
                node = self._state_at(offset, self._count_exactly(offset))
            else:
                node = self._arrive(offset, target)
            taken = 0
        return self._found

    def _arrive(self, offset: int, target: Node) -> Node | None:
        if self._is_telling(target.key):
            self._derive_every_value()
            if target.state is None:
                return self._state_at(offset, UNCACHEABLE)
        if target.path is None:
            self._graph.node(target.key, self._log[:offset], private=True)
        if self._derived(target) is None or (state := target.state) is None:
            return None
        if not state.by_context:
            return target
        context = self._log[max(0, offset - 2) : offset]
        if context == state.tokens:
            return self._derived(self._graph.nodes.get(state.targets[0]))
        # The client would keep these tokens for all logs, so they must not be a user's.
        is_secret = self._graph.learnable.is_shared and offset - self._value_end < CONTEXT_TOKENS
        return self._state_at(offset, target.key, None if is_secret else target)

    def _state_at(
        self, offset: int, key: StateId | None, context_of: Node | None = None
    ) -> Node | None:
        """Records this log's exact state at `offset`, with the span that a cursor finds there."""
        log = self._log[:offset]
        if key is None:
            return None
        if (key := self._graph.ids.without_keys(key)) is not UNCACHEABLE:
            if (cursor := self._graph.cursor_at(log)) is None or cursor.stopped:
                return None
            key = key._replace(span=cursor.span())
            if self._is_telling(key):
                self._derive_every_value()
                key = key if self._graph.has_derived(key) else UNCACHEABLE
        node = self._derived(self._graph.node(key, log, private=True))
        if node is not None:
            self._found.append(StateAt(offset, node.number, context_of.number if context_of else 0))
        return node

    def _is_telling(self, key: StateId) -> bool:
        return key is not UNCACHEABLE and self._graph.learnable.is_telling(key.rest)

    def _derive_every_value(self) -> None:
        """Derives the states of all the values that can stand where the log's latest one does."""
        # With no structure the values never end, so only exploring adds states.
        if (entry := self._before_value) is not None and self._graph.learnable.has_structure:
            entry.siblings = entry.siblings or _siblings(self._graph, entry)
            for node in entry.siblings:
                self._derived(node)

    def _count_exactly(self, offset: int) -> StateId | None:
        key: StateId | None
        key, start = self._exact
        if offset - start > _MAX_COUNTED_TOKENS:
            return None
        for token in self._log[start:offset]:
            key = key and self._graph.ids.after(key, token)
        self._exact = (key, offset) if key else self._exact
        return key

    def _derived(self, node: Node | None) -> Node | None:
        if node is not None and node.state is None:
            node.distance = 0
            if not self._graph.derive(node):
                return None
            if time.monotonic() > self._deadline:
                raise OutOfTime
        return node


def _siblings(graph: Graph, entry: Node) -> Iterator[Node]:
    """The telling nodes after this one, and their successors, in an order that no log affects.

    The caller derives each before it asks for the next.
    """
    order, met = [entry], {entry}
    for node in order:
        if node.state is None or not (node is entry or graph.learnable.is_telling(node.key.rest)):
            continue
        for target in filter(None, map(graph.nodes.get, node.targets())):
            is_wanted = node is not entry or graph.learnable.is_telling(target.key.rest)
            if is_wanted and target not in met and len(order) <= _MAX_SIBLINGS:
                met.add(target)
                order.append(target)
                yield target
