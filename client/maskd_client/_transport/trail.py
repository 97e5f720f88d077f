"""One log's way through the state cache."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

from maskd_client._masks.state_cache import GraphKey
from maskd_client._masks.states import START, State
from maskd_client._transport.learner import Learner, Question
from maskd_client._wire.proto import maskd_pb2 as pb


class Terms(NamedTuple):
    """What a sequence was opened with. Its forks share them."""

    key: GraphKey
    source: pb.Grammar
    # The masks alone make every output valid.
    exact: bool
    # The bytes of each token.
    vocabulary: Sequence[bytes]
    max_tokens: float
    reasoning_budget: float
    tenant: str


class Trail:
    """The log's state at each offset, as far as it is known. It can always be found again."""

    __slots__ = ("_answered", "_detours", "_learner", "_question", "graph", "states", "terms")

    def __init__(self, learner: Learner, terms: Terms) -> None:
        self._learner, self.terms = learner, terms
        self.states: list[State] = []
        self._question: Question | None = None
        self.graph = learner.cache.open(terms.key)
        self._detours: dict[int, int] = {}
        # The daemon has told what it knows of the offsets up to this one.
        self._answered = -1

    def fork(self) -> Trail:
        twin = Trail(self._learner, self.terms)
        if twin.graph is self.graph:
            twin.states += self.states
            twin._detours, twin._answered = self._detours.copy(), self._answered
        return twin

    def copy(self) -> Trail:
        """For the same log. Unlike `fork`, it takes no lock."""
        twin = copy.copy(self)
        twin.states = self.states.copy()
        return twin

    def truncate(self, length: int) -> None:
        del self.states[length + 1 :]
        self._answered = min(self._answered, length)
        if self._detours:
            self._detours = {at: state for at, state in self._detours.items() if at <= length}

    def follow(self, tokens: list[int], checked: int, may_ask: bool = True) -> State | None:
        """The state at the log's end. The daemon has taken its first `checked` tokens."""
        if self.graph.dropped and may_ask:
            self.graph = self._learner.cache.open(self.terms.key)
            self.truncate(-1)
        states, budget = self.states, self.terms.reasoning_budget
        while (offset := len(states)) <= len(tokens):
            if not offset:
                state = self._fitting(self._state(START), 0)
            elif states[-1].reasoning and offset > max(budget, checked):
                # Only the daemon knows whether this token belongs to the forced marker.
                return None
            else:
                state = self.after(states[-1], tokens[max(0, offset - 2) : offset], offset)
                if state is None and self._detours and offset in self._detours:
                    state = self._fitting(self._state(self._detours[offset]), offset)
            if state is not None:
                states.append(state)
            elif not self._read_answer(tokens):
                if may_ask:
                    self._ask(tokens)
                return None
        return states[-1] if self.holds(states[-1], len(tokens)) else None

    def holds(self, state: State, offset: int) -> bool:
        return offset < self.terms.reasoning_budget if state.reasoning else not state.blind

    def after(self, state: State, context: list[int], offset: int) -> State | None:
        """The state at `offset`, given the one before it and the two tokens that end there."""
        token, graph = context[-1], self.graph
        if (number := state.edges.get(token)) is None:
            number = state.targets[state.classes[token]]
        following = graph.states.get(number) or self._learner.cache.load(graph, number)
        if following is not None and not following.is_plain:
            if following.by_context:
                following = self._state(graph.contexts.get((number, *context), 0))
            if following is not None and following.slack and state.slack:
                spent = state.spent + len(self.terms.vocabulary[token])
                following = following.having_spent(spent) if spent <= following.slack else None
        return self._fitting(following, offset)

    def ask_ahead(self, tokens: list[int], draft: list[int]) -> None:
        """For a draft that has left the known states."""
        if self._learner.idle and self.terms.max_tokens == math.inf:
            self._learner.ask(self.graph, self.terms.source, Question(tokens + draft))

    def _state(self, number: int) -> State | None:
        return self.graph.states.get(number) or self._learner.cache.load(self.graph, number)

    def _fitting(self, state: State | None, offset: int) -> State | None:
        return None if state is None or offset + state.need > self.terms.max_tokens else state

    def _ask(self, tokens: list[int]) -> None:
        if len(self.states) > self._answered:
            question = self._question = self._question or Question(tokens)
            if not question.queued:
                self._learner.ask(self.graph, self.terms.source, question)

    def _read_answer(self, tokens: list[int]) -> bool:
        if self._question is None or (answer := self._question.answer) is None:
            return False
        self._question.answer = None
        if answer.graph is self.graph:
            # The log may have been rolled back since it was sent.
            same = self._answered = common_prefix(answer.tokens, tokens)
            self._detours = {at: state for at, state in answer.detours.items() if at <= same}
        return True


def common_prefix(a: list[int], b: list[int]) -> int:
    """Its length. Quick where the lists part near their ends."""
    length = min(len(a), len(b))
    while a[:length] != b[:length]:
        length -= 1
    return length
