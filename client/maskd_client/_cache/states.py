"""The states of one grammar in the client: each one's mask or span, and where each token leads.

The client knows no grammar, only integers. `CachedState` in the protocol defines the fields.

A state for each string length or token count would multiply the graph. So the client checks those
itself: a step misses the cache near a `maxLength`, a token budget or a reasoning budget.
"""

from __future__ import annotations

import bisect
import zlib
from array import array
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from maskd_client._cache.conditions import Conditions, named_keys, without
from maskd_client._masks.mask import Listed, Mask, Only
from maskd_client._wire.keys import Keys
from maskd_client._wire.layout import mask_bytes
from maskd_client._wire.proto import maskd_pb2 as pb

# Reserved state ids.
UNKNOWN, ENDED, START = range(3)
# Added to a state's id for each token of its span that has been taken.
SPAN_STRIDE = 1 << 16

# A class row maps each token to its token class. If under one token in this many has a class other
# than 0, the row is stored as a sorted list and searched.
_SPARSE = 32
# Inside a span, a length limit is counted but not checked.
_ANY_SLACK = 1 << 62


class ClassRow(Protocol):
    def __getitem__(self, token: int, /) -> int: ...


class _SparseRow:
    __slots__ = ("_classes", "_tokens")

    def __init__(self, tokens: Sequence[int], classes: Sequence[int]) -> None:
        # The last entry is past every token, so a search always lands on one.
        self._tokens, self._classes = array("I", [*tokens, 2**32 - 1]), array("H", classes)

    def __getitem__(self, token: int) -> int:
        found = bisect.bisect_left(self._tokens, token)
        return self._classes[found] if self._tokens[found] == token else 0


_NO_CLASSES = _SparseRow((), ())
_NO_KEYS: Mapping[int, int] = {}
_NO_TOKENS = frozenset[int]()


class State:
    """Immutable once in use. Token t leads to `edges[t]`, or else to `targets[classes[t]]`."""

    __slots__ = (
        "banned",
        "by_context",
        "classes",
        "conditions",
        "edges",
        "guess",
        "id",
        "in_keyed_object",
        "is_plain",
        "keys",
        "mask",
        "named",
        "need",
        "reasoning",
        "slack",
        "span",
        "spent",
        "structure",
        "taken",
        "targets",
        "uncacheable",
    )

    def __init__(self, mask: Mask | None, edges: dict[int, int]) -> None:
        self.mask, self.edges = mask, edges
        self.classes: ClassRow = _NO_CLASSES
        self.targets: Sequence[int] = (UNKNOWN,)
        # The tokens from `taken` on are forced.
        self.span: list[int] | None = None
        self.id = self.taken = self.need = self.slack = self.spent = 0
        # The tokens that drafts may be learned from.
        self.structure: Sequence[int] = ()
        # The daemon's draft, for use until something has been learned of this state.
        self.guess: Sequence[int] = ()
        self.uncacheable = self.by_context = self.reasoning = self.in_keyed_object = False
        self.conditions: Conditions | None = None
        # The number of the optional key that each of these tokens singles out.
        self.named = _NO_KEYS
        # Only in a log's own copy of the state.
        self.keys: Keys | None = None
        # The tokens that have an edge, but that the log's keys rule out.
        self.banned = _NO_TOKENS
        # The state is usable for any log without a budget, with no further check.
        self.is_plain = False

    def for_log(self, spent: int, keys: Keys | None, banned: frozenset[int] | None) -> State:
        """A copy for one log, which has written `spent` bytes of the state's slack, and `keys`."""
        twin = State.__new__(State)
        twin.mask, twin.uncacheable, twin.banned = self.mask, self.uncacheable, banned or _NO_TOKENS
        if banned and self.mask is not None:
            twin.mask = without(self.mask, banned)
            twin.uncacheable = twin.mask is None
        twin.edges, twin.classes, twin.targets = self.edges, self.classes, self.targets
        twin.span, twin.taken, twin.id = self.span, self.taken, self.id
        twin.slack, twin.spent, twin.keys = self.slack, spent, keys
        twin.structure, twin.guess, twin.named = self.structure, self.guess, self.named
        twin.in_keyed_object, twin.need, twin.conditions = self.in_keyed_object, self.need, None
        twin.reasoning = twin.by_context = twin.is_plain = False
        return twin


END = State(None, {})


class Blob:
    """A mask or a class row, which stays compressed until a sequence reaches a state with it."""

    __slots__ = ("_class_row", "_mask", "data", "size", "users")

    def __init__(self, data: bytes) -> None:
        self.data, self.size, self.users = data, len(data), 0
        self._mask: Mask | None = None
        self._class_row: ClassRow | None = None

    def mask(self, width: int) -> Mask:
        if self._mask is None:
            if len(bits := zlib.decompress(self.data)) != mask_bytes(width):
                raise ValueError(f"a mask has {len(bits)} bytes")
            self._mask = Mask(bits, width)
            # Doubled, since applying the mask on a CPU also caches a list of its tokens.
            self.size += 2 * len(bits)
        return self._mask

    def row(self, width: int) -> ClassRow:
        if self._class_row is None:
            data = zlib.decompress(self.data)
            classes = np.frombuffer(data, f"<u{len(data) // width}", width)
            if len(live := np.flatnonzero(classes)) * _SPARSE < width:
                self._class_row = _SparseRow(live.tolist(), classes[live].tolist())
                self.size += 6 * len(live)
            else:
                self._class_row = data if len(data) == width else array("H", data)
                self.size += len(data)
        return self._class_row


def read_state(message: pb.CachedState, blobs: Sequence[Blob], width: int) -> State:
    tokens = message.tokens[:]
    if message.by_context:
        state = State(None, {})
        state.by_context = True
    elif message.blind:
        state = State(None, {})
        state.uncacheable, state.classes = True, blobs[message.classes - 1].row(width)
        state.targets = array("H", message.class_targets)
    elif message.span:
        state = _in_span(message.span[:], 0, message, width)
    elif message.mask:
        state = State(
            blobs[message.mask - 1].mask(width), dict(zip(tokens, message.targets, strict=True))
        )
        state.classes = blobs[message.classes - 1].row(width)
        state.targets = array("H", message.class_targets)
    else:
        mask = Only(tokens[0], width) if len(tokens) == 1 else Listed(tuple(tokens), width)
        state = State(mask, dict(zip(tokens, message.targets, strict=True)))
    state.slack, state.need, state.reasoning = message.slack, message.need, message.reasoning
    state.id, state.structure = message.id, tuple(message.structure)
    if message.conditions and state.mask is not None:
        state.conditions = Conditions(message.conditions)
        state.named = named_keys(message.conditions)
    state.guess, state.in_keyed_object = message.guess[:], any(message.in_keyed_object[:1])
    state.is_plain = not (
        state.slack or state.by_context or state.uncacheable or state.in_keyed_object
    )
    return state


def read_rest_of_span(first: State, message: pb.CachedState, width: int) -> list[State]:
    """A state for each later token of a span."""
    assert first.span is not None
    states = [_in_span(first.span, taken, message, width) for taken in range(1, len(first.span))]
    for state in states:
        state.slack, state.guess = first.slack and _ANY_SLACK, first.guess[state.taken :]
        state.in_keyed_object = any(message.in_keyed_object[state.taken : state.taken + 1])
        state.is_plain = not (first.slack or state.in_keyed_object)
    return states


def _in_span(span: list[int], taken: int, message: pb.CachedState, width: int) -> State:
    following = (
        message.id + SPAN_STRIDE * (taken + 1) if taken + 1 < len(span) else message.targets[0]
    )
    state = State(Only(span[taken], width), {span[taken]: following})
    state.id, state.span, state.taken = message.id + SPAN_STRIDE * taken, span, taken
    return state
