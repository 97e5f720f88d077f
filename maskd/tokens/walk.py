"""Taking every token of a vocabulary through a byte automaton at once."""

import math
import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskd.grammar.automaton.states import Automaton
from maskd.grammar.regular.algebra import NOTHING, Re
from maskd.tokens.vocab import MatcherGaveUp, Vocab


class Outcomes(NamedTuple):
    states: list[Re]
    # For each token, the index of the state that it leads to.
    places: NDArray[np.unsignedinteger]


class Walker:
    def __init__(self, automaton: Automaton, vocab: Vocab, max_seconds: float) -> None:
        self._automaton, self._vocab = automaton, vocab
        self._max_seconds, self._deadline = max_seconds, math.inf
        # The automaton again, as an array for the states that tokens have led through.
        self._states, self._numbers = [NOTHING], {NOTHING: 0}
        self._next = np.full((64, 256), -1, np.int32)

    @property
    def size(self) -> int:
        return len(self._states)

    def start_clock(self) -> None:
        self._deadline = time.thread_time() + self._max_seconds

    def walk(self, state: Re) -> Outcomes:
        """Takes all tokens through the automaton together, a byte at a time."""
        data, starts, ends = self._vocab.flat
        self.start_clock()
        self._fill(start := self._number(state))
        # Most states take few tokens, so only those are touched.
        is_first = np.append(self._next[start] > 0, False)
        begun = tokens = np.flatnonzero(is_first[self._vocab.first_bytes])
        places, states = starts[tokens], np.full(len(tokens), start, np.int32)
        reached = np.zeros(self._vocab.width, np.int32)
        while len(tokens):
            for number in np.unique(states[self._next[states, 0] < 0]).tolist():
                self._fill(number)
            states = reached[tokens] = self._next[states, data[places]]
            going = np.flatnonzero((states != 0) & (places + 1 < ends[tokens]))
            tokens, places, states = tokens[going], places[going] + 1, states[going]
        met = np.bincount(reached[begun], minlength=1) > 0
        met[0] = True
        index = np.zeros(self._vocab.width, np.min_scalar_type(met.sum()))
        index[begun] = (np.cumsum(met) - 1)[reached[begun]]
        return Outcomes([self._states[number] for number in np.flatnonzero(met)], index)

    def _fill(self, number: int) -> None:
        self.check_time()
        row = np.zeros(256, np.int32)
        for start, state in self._automaton.steps(self._states[number]):
            if start < len(row):
                row[start:] = self._number(state)
        self._next[number] = row

    def check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise MatcherGaveUp("it can be read in too many ways to keep to a token budget")

    def _number(self, state: Re) -> int:
        if state not in self._numbers:
            self._numbers[state] = len(self._states)
            self._states.append(state)
            if len(self._states) > len(self._next):
                self._next = np.concatenate([self._next, np.full_like(self._next, -1)])
        return self._numbers[state]
