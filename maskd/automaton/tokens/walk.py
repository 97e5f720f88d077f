"""Taking every token of a vocabulary through a byte automaton at once."""

import math
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from maskd.tokens.vocab import MatcherGaveUp, Vocab

S = TypeVar("S", bound=Hashable)


class Walker(Generic[S]):
    def __init__(
        self,
        steps: Callable[[S], Iterable[tuple[int, S]]],
        dead: S,
        vocab: Vocab,
        max_seconds: float,
    ) -> None:
        self._steps, self._vocab = steps, vocab
        self._max_seconds, self._deadline = max_seconds, math.inf
        # A transition matrix, filled in only for the states that tokens have reached.
        self._states, self._numbers = [dead], {dead: 0}
        self._next = np.zeros((64, 256), np.int32)
        self._filled = np.arange(64) == 0

    @property
    def size(self) -> int:
        return len(self._states)

    def start_clock(self) -> None:
        self._deadline = time.thread_time() + self._max_seconds

    def walk(self, state: S) -> tuple[list[S], NDArray[np.unsignedinteger]]:
        """The states that tokens lead to, the dead one first, and each token's index among them."""
        order, columns = self._vocab.columns
        self.start_clock()
        self._fill(start := self._number(state))
        first = self._next[start].take(columns[0])
        # Most states accept few tokens, so only those are followed. The longest come first.
        begun = np.flatnonzero(first)
        reached = first.take(begun)
        going, states = np.arange(len(begun)), reached.copy()
        for column in columns[1:]:
            count = begun.take(going).searchsorted(len(column))
            going, states = going[:count], states[:count]
            if not states.all():
                going, states = going[states != 0], states[states != 0]
            if not len(going):
                break
            if not (filled := self._filled.take(states)).all():
                for number in np.unique(states[~filled]).tolist():
                    self._fill(number)
            states = self._next.take(states << 8 | column.take(begun.take(going)))
            reached[going] = states
        met = np.bincount(reached, minlength=1) > 0
        met[0] = True
        index = np.zeros(self._vocab.width, np.min_scalar_type(met.sum()))
        index[order.take(begun)] = (np.cumsum(met) - 1).astype(index.dtype).take(reached)
        return [self._states[number] for number in np.flatnonzero(met)], index

    def until(self, state: S, tokens: list[int], stops: Callable[[S], bool]) -> list[object]:
        """For tokens of the last walk: the state before one that `stops`, and what is left."""
        found: list[object] = []
        start, following, stopping = self._number(state), self._next.item, dict[int, bool]()
        for text in map(self._vocab.tokens.__getitem__, tokens):
            number = start
            for index, byte in enumerate(text):
                if (after := following(number, byte)) not in stopping:
                    stopping[after] = stops(self._states[after])
                if stopping[after]:
                    found.append((number, text[index:]))
                    break
                number = after
        return found

    def _fill(self, number: int) -> None:
        self.check_time()
        transitions = np.zeros(256, np.int32)
        for start, state in self._steps(self._states[number]):
            if start < len(transitions):
                transitions[start:] = self._number(state)
        self._next[number], self._filled[number] = transitions, True

    def check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise MatcherGaveUp("it is too ambiguous to steer within a token budget")

    def _number(self, state: S) -> int:
        if state not in self._numbers:
            self._numbers[state] = len(self._states)
            self._states.append(state)
            if len(self._states) > len(self._next):
                self._next = np.concatenate([self._next, np.zeros_like(self._next)])
                self._filled = np.concatenate([self._filled, np.zeros_like(self._filled)])
        return self._numbers[state]
