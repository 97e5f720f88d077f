"""Which tokens leave room to end an output in time. It works beside either backend."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskd.backends.base import Bitmask, MatcherGaveUp, Vocab, bitmask_of
from maskd.backends.memo import remembering
from maskd.backends.spelling import Speller
from maskd.grammar.endings.automaton import Automaton
from maskd.grammar.endings.table import Table
from maskd.grammar.regular.algebra import NOTHING, Re

_MAX_OUTCOMES = 16
_MAX_SURVEYS = 256
# Of CPU time for one mask, while the worker's other sequences wait.
_MAX_SECONDS = 1.0


class Survey(NamedTuple):
    # The tokens after which the output can still end, and the most bytes that this then takes.
    live: Bitmask
    longest: int


class _Outcomes(NamedTuple):
    states: list[Re]
    # For each token, the index of the state that it leads to.
    places: NDArray[np.unsignedinteger]


class Guide:
    def __init__(self, table: Table, vocab: Vocab, max_seconds: float = _MAX_SECONDS) -> None:
        self.longest_ending = table.longest_ending
        self._automaton, self._vocab = Automaton(table), vocab
        self._max_seconds, self._deadline = max_seconds, math.inf
        self.start, self.after = self._automaton.start, self._automaton.after
        # The automaton again, as an array for the states that tokens have led through.
        self._states, self._numbers = [NOTHING], {NOTHING: 0}
        self._next = np.full((64, 256), -1, np.int32)
        self._outcomes = remembering(self._walk, _MAX_OUTCOMES)
        self.survey = remembering(self._survey, _MAX_SURVEYS)

    @property
    def size(self) -> int:
        return len(self._states)

    def after_token(self, state: Re, token: int) -> Re:
        known = 0 <= token < len(self._vocab.tokens)
        return self.after(state, self._vocab.tokens[token]) if known else NOTHING

    def fits(self, state: Re, tokens: int, speller: Speller) -> bool:
        """Whether the output can end from here within so many tokens."""
        text = self._automaton.endings[state]
        if text is None or len(text) > tokens * speller.longest:
            return False
        return len(text) <= tokens or speller.count(text) <= tokens

    def fitting(self, state: Re, tokens: int, speller: Speller) -> Bitmask:
        """The tokens after which it can."""
        states, index = self._outcomes(state)
        return bitmask_of(np.array([self.fits(to, tokens, speller) for to in states]).take(index))

    def fewest(self, speller: Speller, usable: Bitmask) -> float:
        """The tokens of a short whole output. The first need not be that of the shortest text."""
        if self.start.nullable:
            return 0
        states, index = self._outcomes(self.start)
        allowed = np.unpackbits(usable.view(np.uint8), count=len(index), bitorder="little")
        texts = [self._automaton.endings[states[n]] for n in np.unique(index[allowed == 1])]
        return 1 + min((speller.count(t) for t in texts if t is not None), default=math.inf)

    def _survey(self, state: Re) -> Survey:
        self._deadline = time.thread_time() + self._max_seconds
        states, index = self._outcomes(state)
        texts = []
        for to in states:
            self._check_time()
            texts.append(self._automaton.endings[to])
        live = np.array([text is not None for text in texts])
        return Survey(bitmask_of(live.take(index)), max(len(text or b"") for text in texts))

    def _walk(self, state: Re) -> _Outcomes:
        """Takes all tokens through the automaton together, a byte at a time."""
        data, starts, ends = self._vocab.flat
        self._deadline = time.thread_time() + self._max_seconds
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
        return _Outcomes([self._states[number] for number in np.flatnonzero(met)], index)

    def _fill(self, number: int) -> None:
        self._check_time()
        row = np.zeros(256, np.int32)
        for start, state in self._automaton.steps(self._states[number]):
            if start < len(row):
                row[start:] = self._number(state)
        self._next[number] = row

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise MatcherGaveUp("it can be read in too many ways to keep to a token budget")

    def _number(self, state: Re) -> int:
        if state not in self._numbers:
            self._numbers[state] = len(self._states)
            self._states.append(state)
            if len(self._states) > len(self._next):
                self._next = np.concatenate([self._next, np.full_like(self._next, -1)])
        return self._numbers[state]
