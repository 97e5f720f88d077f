"""Wraps a library's matcher to enforce the rules that the library can only read loosely.

Those rules forbid repeated keys and repeated items. The loose reading allows repeats, so the
wrapper takes the tokens that would make one out of the library's mask.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache, partial, reduce

import numpy as np

from maskd.backends.base import LoadedGrammar, Matcher, Narrowing
from maskd.grammar import cfg
from maskd.grammar.automaton import follower, keys
from maskd.grammar.automaton.groups import Forgets
from maskd.grammar.automaton.reader import Reader
from maskd.tokens.sieve import Readings, Verdicts, sieve_of
from maskd.tokens.vocab import Vocab
from maskd.worker.sequence.history import History

# A start holds the rules that have been read, which take far more than their stored form.
_MAX_STARTS = 256


class NarrowedGrammar:
    def __init__(
        self, grammar: LoadedGrammar, narrowing: Narrowing, vocab: Vocab, forgets: Forgets
    ) -> None:
        self._forgets = forgets
        self._grammar, self.narrowing, self.vocab = grammar, narrowing, vocab

    def matcher(self) -> NarrowedMatcher:
        start = _start(self.narrowing, self._forgets)
        history = History(Readings(start, start), self._after)
        return NarrowedMatcher(self._grammar.matcher(), self, [], history)

    def _after(self, readings: Readings, token: int) -> Readings:
        text = self.vocab.tokens[token]
        exact = follower.after(readings.exact, text)
        loose = reduce(follower.step_loosely, text, readings.loose)
        # If the readings agree, the library's own check covers whether the terminal can end.
        if exact == loose:
            return Readings(exact, exact)
        return Readings(loose, exact if follower.is_live(exact) else ())


class NarrowedMatcher:
    def __init__(
        self,
        matcher: Matcher,
        grammar: NarrowedGrammar,
        tokens: list[int],
        past: History[Readings],
    ) -> None:
        self._matcher, self._grammar, self._vocab = matcher, grammar, grammar.vocab
        self.ban, self.captures = matcher.ban, matcher.captures
        self._only_repeats = grammar.narrowing.only_repeats
        self._tokens, self._past = tokens, past

    def accept(self, token: int) -> bool:
        if not self._matcher.accept(token):
            return False
        self._tokens.append(token)
        # Only a quote can finish a key.
        if (self._only_repeats and b'"' not in self._vocab.tokens[token]) or self._readings().exact:
            return True
        self.rollback(1)
        return False

    def accept_all(self, tokens: Sequence[int]) -> int:
        return len(list(itertools.takewhile(self.accept, tokens)))

    def rollback(self, n: int) -> None:
        self._matcher.rollback(n)
        del self._tokens[len(self._tokens) - n :]
        self._past.truncate(len(self._tokens))

    def fork(self) -> NarrowedMatcher:
        matcher = self._matcher.fork()
        return NarrowedMatcher(matcher, self._grammar, self._tokens.copy(), self._past.copy())

    def raw_mask(self) -> bytes:
        raw, exact = self._matcher.raw_mask(), self._readings().exact
        banned, unsure = self._verdicts(raw)
        banned = banned + [t for t in unsure if not sieve_of(self._vocab).allows(exact, t)]
        if not banned:
            return raw
        bits = np.unpackbits(np.frombuffer(raw, np.uint8), bitorder="little")
        bits[banned] = 0
        return np.packbits(bits, bitorder="little").tobytes()

    def mask_depends_on_key(self) -> bool:
        """Whether the mask depends on the bytes of the undeclared key that is being written."""
        return bool(self._verdicts(self._matcher.raw_mask()).unsure)

    def forced_bytes(self) -> bytes:
        if self._only_repeats:
            return self._matcher.forced_bytes()
        return follower.forced(self._readings().exact)

    def can_end(self) -> bool:
        return self._matcher.can_end() and follower.fronts(self._readings().exact).can_end

    def _verdicts(self, raw: bytes) -> Verdicts:
        sieve, readings = sieve_of(self._vocab), self._readings()
        if self._only_repeats and not sieve.repeats.is_near(readings.exact):
            return Verdicts([], [])
        return sieve.verdicts(readings, raw, self._grammar.narrowing.telltale)

    def _readings(self) -> Readings:
        """After all the accepted tokens. Their exact reading is empty if it rejects the last."""
        return self._past.at(self._tokens)


@lru_cache(_MAX_STARTS)
def _start(narrowing: Narrowing, forgets: Forgets) -> follower.State:
    is_loose = partial(cfg.Unordered.is_loose, max_named=narrowing.max_named)
    return follower.start(Reader(forgets, is_loose).read(narrowing.frame, narrowing.parts))


def forget_states(vocab: Vocab) -> None:
    """Empties the caches that may hold a closed sequence's keys."""
    for cached in (keys.unseen, keys.supply):
        cached.cache_clear()
    follower.forget_states()
    sieve_of(vocab).forget_states()
