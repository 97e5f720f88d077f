"""Following a client's log through a graph, and deriving the states that it meets."""

import math
import time

from maskd.tokens.spacing import Habit
from maskd.worker.deriver.graph import ENDED, Graph, Node
from maskd.worker.messages import Detour
from maskd.worker.sequence.state_ids import BLIND, StateId

# Counting exactly takes about 0.1 ms per token.
_MAX_COUNTED_TOKENS = 4096
# Every request rereads a log's tokens in blind states, so logs with more are left to the workers.
_MAX_BLIND_TOKENS = 1024


class OutOfTime(Exception):
    """The time slice ended. The states derived so far are kept, so a retry gets further."""


def follow(graph: Graph, log: list[int], deadline: float, habit: Habit) -> list[Detour]:
    """Walks the log as the client's `Trail` does, and notes its layout in `habit`.

    Returns a detour wherever that would get stuck.
    """
    return _Follower(graph, log, deadline, habit).run()


class _Follower:
    def __init__(self, graph: Graph, log: list[int], deadline: float, habit: Habit) -> None:
        self._graph, self._log, self._deadline, self._habit = graph, log, deadline, habit
        self._detours: list[Detour] = []
        # The last state id whose length counts were all exact, and its offset in the log.
        self._exact = graph.ids.start, 0

    def run(self) -> list[Detour]:
        graph = self._graph
        node, taken, spent, blind = self._derived(graph.start), 0, 0, 0
        for offset, token in enumerate(self._log, 1):
            if node is None or node.state is None or token >= len(graph.tokens):
                break
            if (blind := blind + node.state.blind) > _MAX_BLIND_TOKENS:
                break
            if node.slack == math.inf and not taken and not graph.ids.lacks_text(node.key):
                self._exact = node.key, offset - 1
            self._habit.note(node.key.spacing)
            spent = 0 if node.slack == math.inf else spent + len(graph.tokens[token])
            span, target = node.state.span, None
            if not span:
                if (number := node.target(token)) == ENDED:
                    break
                target = graph.nodes.get(number)
            elif token == span[taken]:
                if (taken := taken + 1) < len(span):
                    continue
                target = graph.nodes.get(node.state.targets[0])
            if target is None or spent > target.slack:
                node = self._detour(offset, self._count_exactly(offset))
            else:
                node = self._arrive(offset, target)
            taken = 0
        return self._detours

    def _arrive(self, offset: int, target: Node) -> Node | None:
        if target.path is None:
            self._graph.node(target.key, self._log[:offset], private=True)
        if self._derived(target) is None or (state := target.state) is None:
            return None
        if not state.by_context:
            return target
        context = self._log[max(0, offset - 2) : offset]
        if context == state.tokens:
            return self._derived(self._graph.nodes.get(state.targets[0]))
        return self._detour(offset, target.key, target)

    def _detour(
        self, offset: int, key: StateId | None, context_of: Node | None = None
    ) -> Node | None:
        """Records this log's exact state at `offset`, with the span that a cursor finds there."""
        log = self._log[:offset]
        if key is None:
            return None
        if (key := self._graph.ids.without_keys(key)) is not BLIND:
            if (cursor := self._graph.cursor_at(log)) is None or cursor.stopped:
                return None
            key = key._replace(span=cursor.span())
        node = self._derived(self._graph.node(key, log, private=True))
        if node is not None:
            self._detours.append(
                Detour(offset, node.number, context_of.number if context_of else 0)
            )
        return node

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
