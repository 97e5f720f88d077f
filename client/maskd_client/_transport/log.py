"""A sequence's token log, how much of it the daemon has, and its state in the cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from maskd_client import _metrics
from maskd_client._errors import GrammarError, MaskdError
from maskd_client._masks.mask import Mask
from maskd_client._masks.states import END, State
from maskd_client._transport.dispatcher import Dispatcher
from maskd_client._transport.trail import Terms, Trail, common_prefix
from maskd_client._wire.proto import maskd_pb2 as pb

MAX_UINT32 = 2**32 - 1

_ids = itertools.count(1)
_NO_STATES: Mapping[int, State] = {}


class Tree(NamedTuple):
    tokens: list[int]
    parents: list[int]


class Drafted(NamedTuple):
    """The daemon's answer to a draft: a mask after each token, and which a budget narrowed."""

    tree: Tree
    masks: list[Mask | None]
    steered: set[int]


class TokenLog:
    __slots__ = (
        "closed",
        "dispatcher",
        "draft",
        "error",
        "id",
        "is_slow",
        "last_step",
        "learned",
        "mask",
        "mask_at",
        "opened",
        "parent",
        "pending",
        "proposal",
        "request_id",
        "state",
        "steered_at",
        "stop_unchecked",
        "stopped",
        "synced",
        "terms",
        "tokens",
        "trail",
        "usual_states",
        "visited",
    )

    def __init__(
        self, dispatcher: Dispatcher, terms: Terms, request_id: str, trail: Trail | None = None
    ) -> None:
        self.id, self.dispatcher, self.terms = next(_ids), dispatcher, terms
        self.request_id = request_id
        self.tokens: list[int] = []
        self.error: MaskdError | None = None
        self.stopped = False
        # The log ends in a stop token that has yet to be checked.
        self.stop_unchecked = False
        self.closed = False
        # What the daemon holds: nothing yet, or the first `synced` tokens.
        self.opened = False
        self.synced = 0
        self.parent: int | None = None
        # The daemon has set its grammar aside, so steps that skip slow sequences leave it out.
        self.is_slow = False
        # Stands for the step that it was last in, and waits for that if it is not over.
        self.last_step: object = None
        self.pending: Callable[[], None] | None = None
        # The masks last received: after `mask_at` tokens, and after each draft token.
        self.mask: Mask | None = None
        self.mask_at = 0
        self.draft: Drafted | None = None
        # The first offset in the log, or just after it, whose mask `max_tokens` narrowed.
        self.steered_at: int | None = None
        if trail is None and dispatcher.cache.max_bytes:
            trail = Trail(dispatcher.learner, terms)
        self.trail = trail
        # The cached state at the log's end, if it is known and the log is free to go on.
        self.state: State | None = None
        # From the trail, for the quickest way on: its states, and those that need no budget check.
        self.visited: list[State] = [] if trail is None else trail.states
        self.usual_states: Mapping[int, State] = _NO_STATES
        # The drafter has seen this many of its tokens.
        self.learned = 0
        # The draft last proposed, after the offset that it was for.
        self.proposal: tuple[int, list[int]] | None = None

    def fork(self) -> TokenLog:
        trail = self.trail and self.trail.fork()
        twin = TokenLog(self.dispatcher, self.terms, self.request_id, trail)
        twin.steered_at, twin.learned = self.steered_at, len(self.tokens)
        twin.tokens, twin.error = self.tokens.copy(), self.error
        twin.stopped, twin.stop_unchecked = self.stopped, self.stop_unchecked
        twin.mask, twin.mask_at, twin.draft = self.mask, self.mask_at, self.draft
        twin.synced, twin.parent = self.synced, self.id if self.opened else self.parent
        return twin

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        self.stopped = self.stop_unchecked = False
        self.state, self.synced = None, min(self.synced, length)
        self.learned = min(self.learned, length)
        if self.trail is not None:
            self.trail.truncate(length)
        if self.steered_at is not None and self.steered_at > length:
            self.steered_at = None
        if length < self.mask_at:
            self.mask, self.mask_at, self.draft = None, length, None

    def find_state(self) -> State | None:
        """Looks the log's end up in the cache. An unchecked stop token may be found valid."""
        trail, terms = self.trail, self.terms
        if trail is None or self.stopped or self.error is not None:
            return None
        state = trail.follow(self.tokens, self.synced)
        if state is None or len(self.tokens) > self.dispatcher.cache.max_tokens:
            return None
        if state is END:
            if terms.exact:
                self.stopped, self.stop_unchecked = True, False
            return None
        if terms.max_tokens == terms.reasoning_budget == math.inf:
            self.usual_states = trail.graph.states
        self.state = state
        return state

    def propose(self, limit: int) -> list[int]:
        self._score_proposal()
        if (state := self.state or self.find_state()) is None or self.trail is None:
            return []
        draft = self.dispatcher.drafter.draft(self.trail, state, self.tokens, limit)
        if draft:
            self.proposal = len(self.tokens), draft.copy()
        return draft

    def teach(self) -> None:
        """Once its output has ended."""
        self._score_proposal()
        if self.trail is not None and self.learned < len(self.tokens):
            start, self.learned = self.learned, len(self.tokens)
            self.dispatcher.drafter.learn(self.trail, self.tokens, start)

    def next_mask(self) -> Mask | None:
        """For the token after the log, if a step has brought it."""
        if len(self.tokens) == self.mask_at:
            return self.mask
        if self.draft is None:
            return None
        draft, masks, steered = self.draft
        edges = list(zip(draft.parents, draft.tokens, strict=True))
        node = -1
        for token in self.tokens[self.mask_at :]:
            if (node, token) not in edges:
                return None
            node = edges.index((node, token))
        if node in steered:
            self.note_steering(len(self.tokens))
        return masks[node]

    def take_edit(self, step: pb.Step) -> int:
        """Returns how many tokens the daemon keeps. It is sent the rest, and an Open if needed."""
        kept, self.synced = self.synced, len(self.tokens)
        self.state = self.mask = self.draft = None
        self.mask_at = self.synced
        if self.opened:
            return kept
        self.opened, opened = True, self.add_open(step)
        if self.parent is not None:
            opened.parent = self.parent
        return 0

    def add_open(self, step: pb.Step) -> pb.Open:
        """Adds this sequence's `Open` message, which names its grammar by id."""
        opened, terms = step.opens.add(sequence=self.id, request_id=self.request_id), self.terms
        terms.key.write(opened)
        opened.tenant = terms.tenant
        if terms.max_tokens < math.inf:
            opened.max_tokens = int(min(terms.max_tokens, MAX_UINT32))
        if terms.reasoning_budget < math.inf:
            opened.reasoning.budget = int(min(terms.reasoning_budget, MAX_UINT32))
        return opened

    def put_span(self, start: int, span: list[int]) -> None:
        """One that the daemon has appended to its copy."""
        self.tokens[start:] = span
        self.mask_at = self.synced = len(self.tokens)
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
            self.error, self.stop_unchecked = error, False
            self.state = self.mask = None
            if isinstance(error, GrammarError):
                # It may be in quarantine now, which the next compile should say.
                self.dispatcher.grammars.forget(self.terms.key.grammar_id)
            _metrics.count(f"failures:{type(error).__name__}")
            if self.opened:
                self.dispatcher.close_sequence(self.id)

    def close(self) -> None:
        if not self.closed:
            self.teach()
            self.closed, self.usual_states = True, _NO_STATES
            self.state = self.mask = self.last_step = None
            if self.opened:
                self.dispatcher.close_sequence(self.id)

    def _score_proposal(self) -> None:
        """A draft that the log has not moved on from is not counted, since it may come again."""
        if self.proposal is not None:
            (offset, draft), self.proposal = self.proposal, None
            if taken := self.tokens[offset : offset + len(draft)]:
                _metrics.counts["draft_tokens_proposed"] += len(draft)
                _metrics.counts["draft_tokens_accepted"] += common_prefix(draft, taken)
