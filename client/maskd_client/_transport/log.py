"""A sequence's token log, and how much of it the daemon has."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from maskd_client import _metrics
from maskd_client._errors import MaskdError
from maskd_client._masks.mask import Mask
from maskd_client._transport.dispatcher import Dispatcher
from maskd_client._wire.proto import maskd_pb2 as pb

_ids = itertools.count(1)


class Tree(NamedTuple):
    tokens: list[int]
    parents: list[int]


class Drafted(NamedTuple):
    """The daemon's answer to a draft: a mask after each token, and which a budget narrowed."""

    tree: Tree
    masks: list[Mask | None]
    steered: set[int]


class Terms(NamedTuple):
    """What a sequence was opened with. Its forks share them."""

    grammar_id: str
    source: pb.Grammar
    stop_tokens: frozenset[int]
    opening: pb.Open


class TokenLog:
    __slots__ = (
        "closed",
        "dispatcher",
        "draft",
        "error",
        "id",
        "mask",
        "opened",
        "parent",
        "pending",
        "steered_at",
        "stop_unchecked",
        "stopped",
        "synced",
        "terms",
        "tokens",
    )

    def __init__(self, dispatcher: Dispatcher, terms: Terms) -> None:
        self.id, self.dispatcher, self.terms = next(_ids), dispatcher, terms
        self.tokens: list[int] = []
        self.error: MaskdError | None = None
        self.stopped = False
        # The log ends in a stop token that the daemon has yet to check.
        self.stop_unchecked = False
        self.closed = False
        # What the daemon holds: nothing yet, or the first `synced` tokens.
        self.opened = False
        self.synced = 0
        self.parent: int | None = None
        # Waits for the step that it is in.
        self.pending: Callable[[], None] | None = None
        # The masks last received: after `synced` tokens, and after each draft token.
        self.mask: Mask | None = None
        self.draft: Drafted | None = None
        # The first offset in the log, or just after it, whose mask `max_tokens` narrowed.
        self.steered_at: int | None = None

    def fork(self) -> TokenLog:
        twin = TokenLog(self.dispatcher, self.terms)
        twin.steered_at = self.steered_at
        twin.tokens, twin.error = self.tokens.copy(), self.error
        twin.stopped, twin.stop_unchecked = self.stopped, self.stop_unchecked
        twin.synced, twin.mask, twin.draft = self.synced, self.mask, self.draft
        twin.parent = self.id if self.opened else self.parent
        return twin

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        self.stopped = self.stop_unchecked = False
        if self.steered_at is not None and self.steered_at > length:
            self.steered_at = None
        if length < self.synced:
            self.synced = length
            self.mask = self.draft = None

    def next_mask(self) -> Mask | None:
        """For the token after the log, if a step has brought it."""
        if len(self.tokens) == self.synced:
            return self.mask
        if self.draft is None:
            return None
        draft, masks, steered = self.draft
        edges = list(zip(draft.parents, draft.tokens, strict=True))
        node = -1
        for token in self.tokens[self.synced :]:
            if (node, token) not in edges:
                return None
            node = edges.index((node, token))
        if node in steered:
            self.note_steering(len(self.tokens))
        return masks[node]

    def take_edit(self, step: pb.Step) -> int:
        """Returns how many tokens the daemon keeps. It is sent the rest, and an Open if needed."""
        kept, self.synced = self.synced, len(self.tokens)
        self.mask = self.draft = None
        if self.opened:
            return kept
        self.opened, opened = True, self.add_open(step)
        opened.grammar_id = self.terms.grammar_id
        if self.parent is not None:
            opened.parent = self.parent
        return 0

    def add_open(self, step: pb.Step) -> pb.Open:
        """Adds this sequence's `Open` message; the caller sets its grammar."""
        opened = step.opens.add()
        opened.CopyFrom(self.terms.opening)
        opened.sequence = self.id
        return opened

    def append_span(self, span: list[int]) -> None:
        self.tokens += span
        self.synced += len(span)
        _metrics.count("span_tokens", len(span))

    def settle(self, mask: Mask | None) -> None:
        """Ends its part in a step."""
        if self.stop_unchecked:
            self.stopped, self.stop_unchecked = True, False
        elif self.error is None and not self.closed:
            self.mask = mask
        # Clear `pending` last: once it is None, the owning thread may edit the log.
        self.pending = None

    def note_steering(self, offset: int) -> None:
        if self.steered_at is None or offset < self.steered_at:
            self.steered_at = offset

    def fail(self, error: MaskdError) -> None:
        if self.error is None:
            self.error, self.stop_unchecked, self.mask = error, False, None
            _metrics.count(f"failures:{type(error).__name__}")
            if self.opened:
                self.dispatcher.close_sequence(self.id)

    def close(self) -> None:
        if not self.closed:
            self.closed, self.mask = True, None
            if self.opened:
                self.dispatcher.close_sequence(self.id)
