"""Wraps a library's matcher to enforce the rules that the library can only read loosely.

Those rules forbid repeated keys and repeated items. The loose reading allows repeats, so the
wrapper takes the tokens that would make one out of the library's mask.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property, partial, reduce

import numpy as np

from maskd.backends.base import LoadedGrammar, Matcher, Narrowing
from maskd.grammar import cfg
from maskd.grammar.automaton import stored, threads
from maskd.tokens.sieve import Readings, Verdicts, sieve_of
from maskd.tokens.vocab import Vocab


class NarrowedGrammar:
    def __init__(
        self, grammar: LoadedGrammar, narrowing: Narrowing, vocab: Vocab, forgets: bool
    ) -> None:
        self._forgets = forgets
        self._grammar, self.narrowing, self.vocab = grammar, narrowing, vocab

    def matcher(self) -> NarrowedMatcher:
        return NarrowedMatcher(self._grammar.matcher(), self, [self._start])

    @cached_property
    def _start(self) -> Readings:
        is_loose = partial(cfg.Unordered.is_loose, max_named=self.narrowing.max_named)
        reader = stored.Reader(is_loose, self._forgets)
        start = threads.start(reader.read(self.narrowing.frame, self.narrowing.parts))
        return Readings(start, start)


class NarrowedMatcher:
    def __init__(self, matcher: Matcher, grammar: NarrowedGrammar, past: list[Readings]) -> None:
        self._matcher, self._grammar, self._vocab = matcher, grammar, grammar.vocab
        self.ban, self.captures = matcher.ban, matcher.captures
        # The loose and exact readings after each number of accepted tokens.
        self._past = past

    def accept(self, token: int) -> bool:
        readings = self._after(self._past[-1], token)
        if readings is None or not self._matcher.accept(token):
            return False
        self._past.append(readings)
        return True

    def accept_all(self, tokens: Sequence[int]) -> int:
        return len(list(itertools.takewhile(self.accept, tokens)))

    def rollback(self, n: int) -> None:
        self._matcher.rollback(n)
        del self._past[len(self._past) - n :]

    def fork(self) -> NarrowedMatcher:
        return NarrowedMatcher(self._matcher.fork(), self._grammar, self._past.copy())

    def raw_mask(self) -> bytes:
        raw, exact = self._matcher.raw_mask(), self._past[-1].exact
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
        return threads.forced(self._past[-1].exact)

    def can_end(self) -> bool:
        return self._matcher.can_end() and threads.fronts(self._past[-1].exact).can_end

    def _verdicts(self, raw: bytes) -> Verdicts:
        return sieve_of(self._vocab).verdicts(self._past[-1], raw, self._grammar.narrowing.telltale)

    def _after(self, readings: Readings, token: int) -> Readings | None:
        text = self._vocab.tokens[token] if 0 <= token < len(self._vocab.tokens) else b""
        exact = reduce(threads.step, text, readings.exact)
        loose = reduce(threads.step_loosely, text, readings.loose)
        # If the readings agree, the library's own check covers whether the terminal can end.
        if exact == loose:
            return Readings(exact, exact) if exact else None
        return Readings(loose, exact) if threads.are_live(exact) else None
