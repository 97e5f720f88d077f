"""A sequence's token log, how much of it the daemon has, and its state in the cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from maskd_client import _metrics
from maskd_client._cache.states import END, State
from maskd_client._cache.visited import SequenceSettings, Visited, common_prefix
from maskd_client._drafts.context import Context
from maskd_client._drafts.drafter import LEAST_CHANCE
from maskd_client._errors import GrammarError, MaskdError
from maskd_client._masks.mask import Mask
from maskd_client._step.session import Session
from maskd_client._wire.layout import ROOT
from maskd_client._wire.proto import maskd_pb2 as pb

MAX_UINT32 = 2**32 - 1

_ids = itertools.count(1)
_NO_STATES: Mapping[int, State] = {}


class Tree(NamedTuple):
    """A checked draft. Each parent is ROOT or the index of an earlier token."""

    tokens: list[int]
    parents: list[int]


class Drafted(NamedTuple):
    """A draft, the mask after each of its tokens, and the nodes where steering narrowed it."""

    tree: Tree
    masks: list[Mask | None]
    steered: set[int]


class TokenLog:
    """The record of a sequence. The daemon's copy can always be rebuilt from it by a replay."""

    __slots__ = (
        "closed",
        "draft",
        "error",
        "fast_states",
        "guess",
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
        "session",
        "settings",
        "state",
        "state_list",
        "steered_at",
        "stop_unchecked",
        "stopped",
        "synced",
        "tokens",
        "visited",
    )

    def __init__(
        self,
        session: Session,
        settings: SequenceSettings,
        request_id: str,
        visited: Visited | None = None,
    ) -> None:
        self.id, self.session, self.settings = next(_ids), session, settings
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
        # The daemon found its grammar slow, so steps with `skip_slow` leave it out.
        self.is_slow = False
        # The identity of its latest step, and while that is unfinished, a call that waits for it.
        self.last_step: object = None
        self.pending: Callable[[], None] | None = None
        # The masks last received: after `mask_at` tokens, and after each draft token.
        self.mask: Mask | None = None
        self.mask_at = 0
        self.draft: Drafted | None = None
        # The first offset in the log, or just after it, whose mask `max_tokens` narrowed.
        self.steered_at: int | None = None
        if visited is None and session.cache.max_bytes:
            visited = Visited(session.fetcher, settings)
        self.visited = visited
        # The cached state at the log's end. None if it is unknown, a step is pending, or the
        # sequence has ended.
        self.state: State | None = None
        # Shortcuts for the fast paths: the list of visited states, and the graph's states by id.
        # The latter stays empty if the sequence has a budget, which those paths do not check.
        self.state_list: list[State] = [] if visited is None else visited.states
        self.fast_states: Mapping[int, State] = _NO_STATES
        # The drafter has seen this many of its tokens.
        self.learned = 0
        # The offset and the tokens of the draft last proposed.
        self.proposal: tuple[int, list[int]] | None = None
        # The daemon's latest draft, and the offset that it is for.
        self.guess: tuple[int, list[int]] | None = None

    def fork(self) -> TokenLog:
        visited = self.visited and self.visited.fork()
        twin = TokenLog(self.session, self.settings, self.request_id, visited)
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
        if self.visited is not None:
            self.visited.truncate(length)
        if self.steered_at is not None and self.steered_at > length:
            self.steered_at = None
        if length < self.mask_at:
            self.mask, self.mask_at, self.draft, self.guess = None, length, None, None

    def find_state(self) -> State | None:
        """Finds the cached state at the log's end. This may also confirm a final stop token."""
        visited, settings = self.visited, self.settings
        if visited is None or self.stopped or self.error is not None:
            return None
        state = visited.follow(self.tokens, self.synced)
        if state is None or len(self.tokens) > self.session.cache.max_tokens:
            return None
        if state is END:
            if settings.exact:
                self.stopped, self.stop_unchecked = True, False
            return None
        if settings.max_tokens == settings.reasoning_budget == math.inf:
            self.fast_states = visited.graph.states
        self.state = state
        return state

    def own_state_after(self, state: State) -> State | None:
        """For a log without a budget, which was in this state before its last token."""
        assert self.visited is not None
        tokens, offset = self.tokens, len(self.tokens)
        following = self.visited.after(state, tokens[offset - 2], tokens[-1], offset)
        return None if following is None or following.uncacheable else following

    def is_cached(self) -> bool:
        """Whether the state cache has the log's end."""
        return not self.pending and (self.state or self.find_state()) is not None

    def propose(
        self, limit: int, context: Context | None = None, least_chance: float = LEAST_CHANCE
    ) -> list[int]:
        """As `likely`, and the draft is counted in the metrics once the log has advanced."""
        self._score_proposal()
        if draft := self.likely(limit, context, least_chance):
            self.proposal = len(self.tokens), draft.copy()
        return draft

    def likely(
        self, limit: int, context: Context | None = None, least_chance: float = LEAST_CHANCE
    ) -> list[int]:
        """The forced span, and then the structure that usually follows or the context repeats."""
        state = None if self.pending else self.state or self.find_state()
        if state is not None and self.visited is not None:
            drafter = self.session.drafter
            drafter.catch_up(self.session.cache.arrivals)
            return drafter.draft(self.visited, state, self.tokens, limit, context, least_chance)
        guess = self._rest_of_guess()[:limit]
        return guess if context is None else context.extend(guess, limit, least_chance)

    def train_drafter(self) -> None:
        """Lets the drafter learn from this log. Call it once the output has ended."""
        self._score_proposal()
        if self.visited is not None and self.learned < len(self.tokens):
            start, self.learned = self.learned, len(self.tokens)
            self.session.drafter.learn(self.visited, self.tokens, start)

    def next_mask(self) -> Mask | None:
        """The mask for the next token, if a step has supplied it."""
        if len(self.tokens) == self.mask_at:
            return self.mask
        if self.draft is None:
            return None
        draft, masks, steered = self.draft
        edges = list(zip(draft.parents, draft.tokens, strict=True))
        node = ROOT
        for token in self.tokens[self.mask_at :]:
            if (node, token) not in edges:
                return None
            node = edges.index((node, token))
        if node in steered:
            self.note_steering(len(self.tokens))
        return masks[node]

    def take_edit(self, step: pb.Step) -> int:
        """Returns how many tokens the daemon keeps; the caller sends the rest.

        Adds an `Open` message to the step if the daemon does not know the sequence yet.
        """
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
        opened, settings = (
            step.opens.add(sequence=self.id, request_id=self.request_id),
            self.settings,
        )
        settings.key.write(opened)
        opened.name, opened.shadow = settings.name, self.session.is_shadow
        if settings.max_tokens < math.inf:
            opened.max_tokens = int(min(settings.max_tokens, MAX_UINT32))
        if settings.reasoning_budget < math.inf:
            opened.reasoning.budget = int(min(settings.reasoning_budget, MAX_UINT32))
        return opened

    def put_span(self, start: int, span: list[int]) -> None:
        """Appends a forced span that the daemon has already appended to its copy."""
        self.tokens[start:] = span
        self.mask_at = self.synced = len(self.tokens)
        _metrics.count("span_tokens", len(span))

    def settle(self, mask: Mask | None) -> None:
        """Records a step's result, and makes the log editable again."""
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
                # The grammar may be quarantined now, so its next compile must ask the daemon.
                self.session.grammars.forget(self.settings.key.grammar_id)
            _metrics.count(f"failures:{type(error).__name__}")
            if self.opened:
                self.session.dispatcher.close_sequence(self.id)

    def close(self) -> None:
        if not self.closed:
            self.train_drafter()
            self.closed, self.fast_states = True, _NO_STATES
            self.state = self.mask = self.last_step = None
            if self.opened:
                self.session.dispatcher.close_sequence(self.id)

    def _rest_of_guess(self) -> list[int]:
        if self.guess is None or self.error is not None:
            return []
        offset, guess = self.guess
        taken = len(self.tokens) - offset
        is_right = 0 <= taken < len(guess) and self.tokens[offset:] == guess[:taken]
        return guess[taken:] if is_right else []

    def _score_proposal(self) -> None:
        """Counts the last draft only if the log has advanced, since it may be proposed again."""
        if self.proposal is not None:
            (offset, draft), self.proposal = self.proposal, None
            if taken := self.tokens[offset : offset + len(draft)]:
                _metrics.counts["draft_tokens_proposed"] += len(draft)
                _metrics.counts["draft_tokens_accepted"] += common_prefix(draft, taken)
