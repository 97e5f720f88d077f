"""Finds the tokens after which an output can still end within its token budget, on any backend."""

from __future__ import annotations

import math
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from maskd._memo import FEW, SOME, remember_method
from maskd.automaton import follower, groups, memories
from maskd.automaton.follower import State
from maskd.automaton.reader import Reader
from maskd.automaton.stored import Stored
from maskd.automaton.tokens.reaches import Reaches
from maskd.automaton.tokens.walk import Walker
from maskd.grammar.regular.shortest import Shortest
from maskd.tokens.spelling import Speller
from maskd.tokens.vocab import Bitmask, Vocab, bitmask_of, unpack

_MAX_STATES = 40_000
# The CPU time that one mask may take, since the worker's other sequences wait for it.
_MAX_SECONDS = 1.0
# The most bytes that an undeclared key, written inside one token, may add to an ending.
_NEW_KEY_BYTES = 16


class Survey(NamedTuple):
    # The tokens after which the output can still end, and the longest of those endings in bytes.
    live: Bitmask
    longest: int


class Automaton(NamedTuple):
    """A steerable grammar's rules with their measures. `reach.Measured` describes the bounds."""

    rules: Stored
    has_free_keys: bool
    longest_ending: float
    terminal_reach: float
    # If the backend may allow more than these rules, every mask has to be checked against them.
    is_exact: bool


class Guide:
    """Follows a grammar. A state's *ending* is its shortest way to finish."""

    def __init__(
        self, automaton: Automaton, vocab: Vocab, max_seconds: float = _MAX_SECONDS
    ) -> None:
        self.longest_ending = automaton.longest_ending if automaton.is_exact else math.inf
        self.start = follower.start(Reader().read(automaton.rules))
        self._automaton, self._vocab, self._max_seconds = automaton, vocab, max_seconds
        self._forget()

    @property
    def size(self) -> int:
        """The states that it has met."""
        return self._walker.size + len(self._endings)

    def after_token(self, state: State, token: int) -> State:
        if self.size > _MAX_STATES:
            self._forget()
        known = 0 <= token < len(self._vocab.tokens)
        return follower.after(state, self._vocab.tokens[token]) if known else ()

    def reach(self, state: State, speller: Speller) -> float:
        """At most so many tokens end the output after the next one, whichever that is."""
        if not self._automaton.is_exact:
            return math.inf
        reach = self._reaches(speller).of_items(state)
        if self._automaton.has_free_keys:
            reach += _NEW_KEY_BYTES + memories.cost_of_keys(state)
        return reach

    def fits(self, state: State, tokens: int, speller: Speller) -> bool:
        """Whether the output can end from here within so many tokens."""
        text = self._endings.of_items(state)
        if text is None or len(text) > tokens * speller.longest:
            return False
        return len(text) <= tokens or speller.count(text) <= tokens

    def fitting(self, state: State, tokens: int, speller: Speller) -> Bitmask:
        """The mask of the tokens after which the output can end within `tokens` more."""
        states, index = self._outcomes(follower.without_text(state))
        fitting = np.array([self.fits(to, tokens, speller) for to in states]).take(index)
        for token in np.flatnonzero(np.array(list(map(self._is_guess, states))).take(index)):
            fitting[token] = self.fits(self.after_token(state, int(token)), tokens, speller)
        return bitmask_of(fitting)

    def survey(self, state: State) -> Survey:
        if not self._automaton.has_free_keys:
            return self._surveys(state)
        # Each set of used keys has its own states, too many to walk. So survey the state without
        # its keys and add a bound for them; `fitting` walks the real states near the limit.
        live, longest = self._surveys(follower.state_of(memories.without_keys(state)))
        return Survey(live, longest + memories.cost_of_keys(state))

    def fewest(self, speller: Speller, usable: Bitmask) -> float:
        """How many tokens a short complete output takes.

        Every first token is tried, since the shortest text need not take the fewest tokens.
        """
        if follower.fronts(self.start).can_end:
            return 0
        states, index = self._outcomes(self.start)
        allowed = unpack(usable, len(index))
        texts = [self._endings.of_items(states[n]) for n in np.unique(index[allowed])]
        return 1 + min((speller.count(t) for t in texts if t is not None), default=math.inf)

    def _forget(self) -> None:
        """Drops what it has worked out, since a long output meets ever new states."""
        self._endings = endings = Shortest()
        self._walker = Walker[State](follower.steps, (), self._vocab, self._max_seconds)
        self._outcomes = remember_method(self._walker.walk, FEW)
        self._surveys = remember_method(self._survey, SOME)
        self._reaches = cache(partial(Reaches, endings, self._automaton.terminal_reach))

    def _survey(self, state: State) -> Survey:
        self._walker.start_clock()
        states, index = self._outcomes(state)
        texts = []
        for to in states:
            self._walker.check_time()
            texts.append(self._endings.of_items(to))
        live = np.array([text is not None for text in texts])
        longest = max(len(text or b"") for text in texts)
        longest += _NEW_KEY_BYTES * any(map(self._is_guess, states))
        return Survey(bitmask_of(live.take(index)), longest)

    def _is_guess(self, state: State) -> bool:
        """Whether the state is in an undeclared key that follows one whose bytes are unknown."""
        if not self._automaton.has_free_keys:
            return False
        open_groups = memories.open_groups(state)
        return any(type(place) is groups.KeyEnd and place.memory.unknown for place in open_groups)
