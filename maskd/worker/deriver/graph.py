"""The states of one grammar that have been derived, and those that they lead to.

The automaton only says which logs are in the same state. A state's mask and span come from a real
cursor, moved along one such log, its example. So they are what a worker would have answered.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from maskd.automaton.counters import slack_of
from maskd.automaton.tokens.classes import ClassRow
from maskd.tokens.spacing import OUTSIDE, Habit
from maskd.tokens.splitter import CONTEXT_TOKENS
from maskd.tokens.vocab import MatcherGaveUp, Vocab
from maskd.worker.deriver.blobs import allows, closers, deflate
from maskd.worker.deriver.choices import choices_of
from maskd.worker.deriver.conditions import Conditions
from maskd.worker.deriver.distances import TOO_FAR, Distances
from maskd.worker.deriver.learnable import Learnable
from maskd.worker.deriver.state_ids import UNCACHEABLE, StateId, StateIds
from maskd.worker.messages import State
from maskd.worker.sequence.cursor import common_prefix
from maskd.worker.sequence.opening import AnyCursor

# The protocol's fixed ids: an unknown state, the state after a stop token, and the empty log's.
UNKNOWN, ENDED, START = range(3)

_MAX_IDS = 1 << 16
_MAX_STATES = 16_384
_MAX_SPAN = 4096
_NEVER_FITS = 2**32 - 1
# The most bytes that an ending may need to avoid repeating a key that the state id omits.
_KEY_BYTES = 64


class Node:
    __slots__ = (
        "class_row",
        "distance",
        "key",
        "number",
        "path",
        "private",
        "siblings",
        "slack",
        "spent",
        "state",
    )

    def __init__(self, number: int, key: StateId) -> None:
        self.number, self.key = number, key
        self.slack = math.inf if isinstance(key.rest, bytes) else slack_of(key.rest)
        # The node's example: a parent's example (if it has a parent), followed by these tokens.
        self.path: tuple[Node | None, Sequence[int]] | None = None
        # Whether the example holds a user's text, and how many bytes of the slack it has used.
        self.private, self.spent = False, 0
        self.distance = math.inf
        self.state: State | None = None
        self.class_row: ClassRow | None = None
        # The search for the states of every value that can begin here, once a log has needed one.
        self.siblings: Iterator[Node] | None = None

    def example(self) -> list[int]:
        pieces, node = [], self
        while node.path is not None:
            parent, tokens = node.path
            pieces.append(tokens)
            if parent is None:
                break
            node = parent
        return [token for piece in reversed(pieces) for token in piece]

    def targets(self) -> list[int]:
        assert self.state is not None
        return [*self.state.targets, *memoryview(self.state.class_targets).cast("H")]

    def target(self, token: int) -> int:
        assert self.state is not None
        if token in self.state.tokens:
            return self.state.targets[self.state.tokens.index(token)]
        if self.class_row is None or token >= len(self.class_row.classes):
            return UNKNOWN
        return memoryview(self.state.class_targets).cast("H")[int(self.class_row.classes[token])]


class Graph:
    def __init__(
        self,
        ids: StateIds,
        learnable: Learnable,
        conditions: Conditions | None,
        open_cursor: Callable[[], AnyCursor],
        vocab: Vocab,
        habit: Habit,
        stop_tokens: frozenset[int],
        reasoning_need: int | None,
    ) -> None:
        """`reasoning_need` is None if the grammar takes no token budget."""
        self.ids, self.tokens, self.learnable = ids, vocab.tokens, learnable
        self._vocab, self.habit, self.conditions = vocab, habit, conditions
        # The derived states, in the order in which clients receive them.
        self.states: list[State] = []
        self.nodes: dict[int, Node] = {}
        self._by_key: dict[StateId, Node] = {}
        self._by_exact_key: dict[StateId, Node | None] = {}
        self._open_cursor, self._cursor = open_cursor, open_cursor()
        self._stop_tokens, self._reasoning_need = stop_tokens, reasoning_need
        self._blobs: dict[bytes, int] = {}
        self._frontier: list[tuple[float, int]] = []
        self.start = self.node(ids.start, (), private=False)

    def node(self, key: StateId, example: Sequence[int], private: bool) -> Node | None:
        """Finds or adds the node, and sets its example unless it is derived.

        None if the graph is full.
        """
        node = self._node(key)
        if node is not None and node.state is None:
            node.path, node.private, node.spent = (None, example), private, 0
        return node

    def has_derived(self, key: StateId) -> bool:
        return key in self._by_key and self._by_key[key].state is not None

    def nearest(self) -> Node | None:
        """Pops the underived node that traffic is most likely to reach, if any is likely."""
        while self._frontier and self._frontier[0][0] < TOO_FAR:
            distance, number = heapq.heappop(self._frontier)
            is_due = (node := self.nodes[number]).state is None and node.distance == distance
            if is_due and not node.key.spacing.departs_from(self.habit.shown):
                return node
        return None

    def cursor_at(self, tokens: list[int]) -> AnyCursor | None:
        """The shared cursor, moved to this log. None if the library rejects the tokens."""
        cursor = self._cursor
        try:
            cursor.truncate(kept := common_prefix(cursor.tokens, tokens))
            return cursor if all(map(cursor.push, tokens[kept:])) else None
        except MatcherGaveUp:
            self._cursor = self._open_cursor()
            return None

    def derive(self, node: Node) -> bool:
        """Derives the node's state. False if that is impossible; workers then answer its steps."""
        if node.state is None and node.path is not None and len(self.states) < _MAX_STATES:
            try:
                node.state = self._describe(node)
            except MatcherGaveUp:
                self._cursor = self._open_cursor()
            if node.state is None:
                node.path, node.distance = None, math.inf
            else:
                self.states.append(node.state)
        return node.state is not None

    def _describe(self, node: Node) -> State | None:
        if node.key is UNCACHEABLE:
            return self._uncacheable(node)
        key, example = node.key, node.example()
        if (cursor := self.cursor_at(example)) is None:
            return None
        if cursor.spacing not in (OUTSIDE, key.spacing):
            # Its spans would depend on a layout that the id does not hold.
            return None
        span = cursor.span()
        if key.span not in (None, span) or len(span) > _MAX_SPAN:
            return None
        state = State(node.number, 0 if node.slack == math.inf else int(node.slack))
        state = state._replace(in_keyed_object=[True] * self.ids.is_in_keyed_object(key))
        knows_context = key.span is not None or (key.opening is not None and not key.opening[1])
        if not knows_context and cursor.span_depends_on_context():
            state = state._replace(by_context=True)
            if node.private:
                return state
            target = self._offer(node, (), key._replace(span=span), 0, relax=False)
            return state._replace(tokens=example[-CONTEXT_TOKENS:], targets=[target])
        state = state._replace(guess=cursor.guess())
        if span:
            return self._with_span(node, state, span)
        if cursor.mask_depends_on_key():
            return self._uncacheable(node)
        mask = cursor.finish(*cursor.raw_mask()).tobytes()
        if isinstance(key.rest, bytes):
            return self._with_mask(node, state._replace(reasoning=True), mask)
        is_usual, may_recur = self.ids.usual_texts(key), key.span is None and key.opening is None
        fixed = set(self.learnable.tokens(key.rest, is_usual, may_recur)) - self._stop_tokens
        structure = sorted(token for token in fixed if allows(mask, token))
        return self._with_mask(node, state._replace(structure=structure), mask)

    def _uncacheable(self, node: Node) -> State:
        """An uncacheable state has no cached mask. It lasts until a token may end a value."""
        node.class_row, blobs = closers(self._vocab), list[bytes]()
        targets = np.array([UNKNOWN, self._offer(node, (), UNCACHEABLE, 0)], "<u2").tobytes()
        classes = self._blob(node.class_row, blobs)
        return State(
            node.number, uncacheable=True, classes=classes, class_targets=targets, blobs=blobs
        )

    def _with_span(self, node: Node, state: State, span: tuple[int, ...]) -> State | None:
        key: StateId | None = node.key
        passed = []
        for token in span:
            if key is None or (key := self.ids.after(key, token)) is None:
                return None
            passed.append(key)
        target = self._offer(node, span, passed[-1]._replace(span=()), 1)
        keyed = list(map(self.ids.is_in_keyed_object, [node.key, *passed[:-1]]))
        return state._replace(
            span=span,
            targets=[target],
            need=self._need(node, passed, 1),
            in_keyed_object=keyed * any(keyed),
        )

    def _with_mask(self, node: Node, state: State, mask: bytes) -> State | None:
        if (choices := choices_of(node.key, mask, self.ids, self._stop_tokens)) is None:
            return None
        ways, is_usual = choices.ways, self.ids.usual_texts(node.key)
        usual = [(way, text) for way in ways if is_usual(text := self.tokens[way.token])]
        distances = Distances([text for _, text in usual], node.key.spacing, self.habit)
        targets = {
            way.token: self._offer(node, (way.token,), way.state(), distances.of(text))
            for way, text in usual
        }
        targets |= {token: ENDED for token in self._stop_tokens if allows(mask, token)}
        state = state._replace(
            tokens=choices.listed, targets=[targets.get(token, UNKNOWN) for token in choices.listed]
        )
        if choices.class_row is not None:
            node.class_row, blobs = choices.class_row, list[bytes]()
            state = state._replace(
                mask=self._blob(mask, blobs),
                classes=self._blob(choices.class_row, blobs),
                class_targets=choices.by_class(targets),
                blobs=blobs,
            )
        if self._reasoning_need is not None:
            state = state._replace(need=self._need(node, [way.state() for way in ways], 0))
        rest = node.key.rest
        if self.conditions is not None and state.in_keyed_object and not isinstance(rest, bytes):
            alike = [(self.tokens[way.token], way.members) for way in ways]
            state = state._replace(conditions=self.conditions.of(rest, node.key.spacing, alike))
        return state

    def _need(self, node: Node, reached: Sequence[StateId | None], stride: int) -> int:
        """How many tokens must be left so that a token budget cannot narrow this state's mask.

        Endings are measured in bytes, which is safe because a token has at least one.
        """
        if self._reasoning_need is None:
            return 0
        ending = self.ids.ending
        needs = [1 + ending(node.key), *[2 + n * stride + ending(k) for n, k in enumerate(reached)]]
        if isinstance(node.key.rest, bytes):
            needs.append(self._reasoning_need)
        lacks_keys = self.ids.lacks_text(node.key) or self.ids.is_in_keyed_object(node.key)
        return int(min(max(needs) + _KEY_BYTES * lacks_keys, _NEVER_FITS))

    def _offer(
        self, parent: Node, path: Sequence[int], key: StateId | None, cost: int, relax: bool = True
    ) -> int:
        """Returns a successor's id. `path` becomes its example if no nearer one is known."""
        if key is None:
            return UNKNOWN
        key = self.ids.without_keys(key)
        relax &= key is not UNCACHEABLE
        if relax and key not in self._by_exact_key:
            self._by_exact_key[key] = self._node(self.ids.relax(key))
        if (node := self._by_exact_key[key] if relax else self._node(key)) is None:
            return UNKNOWN
        if node.state is None and (distance := parent.distance + cost) < node.distance:
            spent = 0
            if parent.slack < math.inf:
                spent = parent.spent + sum(len(self.tokens[token]) for token in path)
            if spent <= node.slack:
                node.path, node.private, node.spent = (parent, path), parent.private, spent
                node.distance = distance
                heapq.heappush(self._frontier, (distance, node.number))
        return node.number

    def _node(self, key: StateId) -> Node | None:
        if key not in self._by_key and (number := START + len(self.nodes)) < _MAX_IDS:
            self._by_key[key] = self.nodes[number] = Node(number, key)
        return self._by_key.get(key)

    def _blob(self, part: bytes | ClassRow, new: list[bytes]) -> int:
        if (blob := deflate(part)) not in self._blobs:
            self._blobs[blob] = len(self._blobs) + 1
            new.append(blob)
        return self._blobs[blob]
