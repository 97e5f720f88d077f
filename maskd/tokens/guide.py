"""Finds the tokens after which an output can still end within its token budget, on any backend."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from maskd.grammar.automaton import groups, memories
from maskd.grammar.automaton.build import FlatRules
from maskd.grammar.automaton.states import Automaton
from maskd.grammar.regular.algebra import NOTHING, Re
from maskd.tokens.memo import remembering
from maskd.tokens.spelling import Speller
from maskd.tokens.vocab import Bitmask, Vocab, bitmask_of, unpack
from maskd.tokens.walk import Walker

_MAX_OUTCOMES = 16
_MAX_SURVEYS = 256
# The CPU time that one mask may take, since the worker's other sequences wait for it.
_MAX_SECONDS = 1.0
# The most bytes that an undeclared key, written inside one token, may add to an ending.
_NEW_KEY_BYTES = 16


class Survey(NamedTuple):
    # The tokens after which the output can still end, and the longest of those endings in bytes.
    live: Bitmask
    longest: int


class Guide:
    """Follows a grammar's byte automaton. A state's *ending* is its shortest way to finish."""

    def __init__(self, endings: FlatRules, vocab: Vocab, max_seconds: float = _MAX_SECONDS) -> None:
        self.longest_ending = endings.longest_ending
        self._automaton, self._vocab = Automaton(endings), vocab
        self.start, self.after = self._automaton.start, self._automaton.after
        self._walker = Walker(self._automaton.steps, vocab, max_seconds)
        self._outcomes = remembering(self._walker.walk, _MAX_OUTCOMES)
        self._surveys = remembering(self._survey, _MAX_SURVEYS)

    @property
    def size(self) -> int:
        return self._walker.size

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
        """The mask of the tokens after which the output can end within `tokens` more."""
        states, index = self._outcomes(self._general(state))
        fitting = np.array([self.fits(to, tokens, speller) for to in states]).take(index)
        for token in np.flatnonzero(np.array(list(map(self._is_guess, states))).take(index)):
            fitting[token] = self.fits(self.after_token(state, int(token)), tokens, speller)
        return bitmask_of(fitting)

    def survey(self, state: Re) -> Survey:
        if not self._automaton.has_free_keys:
            return self._surveys(state)
        # Each set of used keys has its own states, too many to walk. So survey the state without
        # its keys and add a bound for them; `fitting` walks the real states near the limit.
        live, longest = self._surveys(memories.without_keys(state))
        return Survey(live, longest + memories.cost_of_keys(state))

    def fewest(self, speller: Speller, usable: Bitmask) -> float:
        """How many tokens a short complete output takes.

        Every first token is tried, since the shortest text need not take the fewest tokens.
        """
        if self.start.nullable:
            return 0
        states, index = self._outcomes(self.start)
        allowed = unpack(usable, len(index))
        texts = [self._automaton.endings[states[n]] for n in np.unique(index[allowed])]
        return 1 + min((speller.count(t) for t in texts if t is not None), default=math.inf)

    def _survey(self, state: Re) -> Survey:
        self._walker.start_clock()
        states, index = self._outcomes(state)
        texts = []
        for to in states:
            self._walker.check_time()
            texts.append(self._automaton.endings[to])
        live = np.array([text is not None for text in texts])
        longest = max(len(text or b"") for text in texts)
        longest += _NEW_KEY_BYTES * any(map(self._is_guess, states))
        return Survey(bitmask_of(live.take(index)), longest)

    def _general(self, state: Re) -> Re:
        return memories.without_text(state) if self._automaton.has_free_keys else state

    def _is_guess(self, state: Re) -> bool:
        """Whether the state is in an undeclared key that follows one whose bytes are unknown."""
        open_groups = memories.open_groups(state) if self._automaton.has_free_keys else ()
        return any(
            isinstance(group, groups.KeyEnd) and group.memory.unknown for group in open_groups
        )
