"""Finding the tokens that a grammar library allows only because it reads some rules loosely.

The text is followed twice, loosely and exactly. Where both are in the same terminal, they can
differ only on tokens that run past its end. So few tokens are *suspects*, and only those are tried.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from maskd.grammar.automaton import threads
from maskd.grammar.automaton.keys import Unseen
from maskd.grammar.automaton.threads import UNSURE, Threads
from maskd.grammar.regular.algebra import NOTHING, Re
from maskd.tokens.trie import Node, Tokens, Trie
from maskd.tokens.vocab import Vocab, unpack
from maskd.tokens.walk import Walker

_MAX_REMEMBERED = 1 << 13
_MAX_VERDICTS = 512
# A mask with this few is tried whole.
_FEW_TOKENS = 48
# Past either, it is quicker to take the whole vocabulary through at once.
_MAX_SUSPECTS = 2000
_MAX_VISITS = 4000
_NONE: Tokens = np.zeros(0, np.intp)


class Position(NamedTuple):
    loose: Threads
    exact: Threads


class Verdicts(NamedTuple):
    banned: list[int]
    # These depend on the key that is being written.
    unsure: list[int]


class Sieve:
    """One for a vocabulary, since grammars share their terminals."""

    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        self._begin()

    def _begin(self) -> None:
        self._trie = Trie(self._vocab.tokens)
        self._matching = lru_cache(64)(self._trie.matching)
        self._verdicts = lru_cache(_MAX_VERDICTS)(self._find_verdicts)
        self._leaving = lru_cache(_MAX_REMEMBERED)(self._find_leaving)
        self._along = lru_cache(_MAX_REMEMBERED)(self._find_along)
        self._repeating = lru_cache(_MAX_REMEMBERED)(self._find_repeating)
        self._straying = lru_cache(_MAX_REMEMBERED)(self._find_straying)

    def verdicts(self, position: Position, raw: bytes, telltale: bytes) -> Verdicts:
        """On the tokens of a mask. `telltale` finds any that holds a whole loose entry and more."""
        if self._trie.is_full:
            self._begin()
        loose, exact = threads.fronts(position.loose, True), threads.fronts(position.exact)
        if loose.threads == exact.threads:
            # No loose rule has been entered, as in most steps.
            suspects = {t for rest, _ in exact.threads for t in self._leaving(rest, telltale)}
            allowed = [token for token in suspects if raw[token >> 3] >> (token & 7) & 1]
            return self._judge(allowed, position.exact, threads.step)
        blank = threads.without_text(position.exact)
        return self._verdicts(Position(position.loose, blank), blank != position.exact, raw)

    def allows(self, exact: Threads, token: int) -> bool:
        return threads.are_live(reduce(threads.step, self._vocab.tokens[token], exact))

    def _find_verdicts(self, position: Position, in_key: bool, raw: bytes) -> Verdicts:
        allowed = unpack(raw, len(self._vocab.tokens))
        if np.count_nonzero(allowed) <= _FEW_TOKENS:
            suspects = np.flatnonzero(allowed)
        else:
            found = list(self._suspects(position))
            if any(tokens is None for tokens in found):
                return self._walk(position.exact, in_key, allowed)
            suspects = np.unique(np.concatenate([_NONE, *found]))
            if len(suspects := suspects[allowed.take(suspects)]) > _MAX_SUSPECTS:
                return self._walk(position.exact, in_key, allowed)
        step = threads.guess if in_key else threads.step
        return self._judge(suspects.tolist(), position.exact, step)

    def _judge(
        self, suspects: list[int], exact: Threads, step: Callable[[Threads, int], Threads]
    ) -> Verdicts:
        verdicts, reached = Verdicts([], []), {b"": exact}
        for token in suspects:
            text = self._vocab.tokens[token]
            known = next(n for n in range(len(text), -1, -1) if text[:n] in reached)
            state = reached[text[:known]]
            for length in range(known + 1, len(text) + 1):
                state = reached[text[:length]] = state and step(state, text[length - 1])
            if state is UNSURE:
                verdicts.unsure.append(token)
            elif not threads.are_live(state):
                verdicts.banned.append(token)
        return verdicts

    def _walk(self, exact: Threads, in_key: bool, allowed: Any) -> Verdicts:
        def steps(state: Any) -> Any:
            ways = threads.fronts(state).threads
            starts = sorted({0, *(start for rest, _ in ways for start, _ in rest.steps)})
            return [(b, threads.guess(state, b) or NOTHING) for b in starts if b < 256]

        # A walker only needs its states to be hashable.
        walker: Any = Walker(steps, self._vocab, math.inf)
        states, places = walker.walk(exact)
        kinds = [2 if s is UNSURE else s is NOTHING or not threads.are_live(s) for s in states]
        kind = np.array(kinds, np.uint8).take(places[: len(allowed)]) * allowed
        banned, unsure = (np.flatnonzero(kind == n).tolist() for n in (1, 2))
        if in_key:
            return Verdicts(banned, unsure)
        return Verdicts(banned + self._judge(unsure, exact, threads.step).banned, [])

    def _suspects(self, position: Position) -> Iterator[Tokens | None]:
        """None stands for too many to list."""
        mates: dict[Re, list[threads.Thread]] = {}
        for rest, tail in threads.fronts(position.exact).threads:
            mates.setdefault(rest.base if isinstance(rest, Unseen) else rest, []).append(
                (rest, tail)
            )
        for rest, tail in threads.fronts(position.loose, True).threads:
            if rest not in mates:
                yield self._along(rest)
                continue
            for mate, _ in mates[rest]:
                if isinstance(mate, Unseen):
                    yield self._repeating(mate, self._trie.starts)
            yield self._straying(tail, tuple(tail for _, tail in mates[rest]))

    def _find_leaving(self, rest: Re, telltale: bytes) -> list[int]:
        """Those of the telltale tokens that may run past the end of this terminal."""
        found = []
        for token in self._matching(telltale).tolist():
            state = rest
            for byte in self._vocab.tokens[token][:-1]:
                if (state := state.after(byte)).nullable or state is NOTHING:
                    break
            found += [token] * ((state is not rest and state.nullable) or rest.nullable)
        return found

    def _find_along(self, rest: Re) -> Tokens | None:
        """Every token that begins in this terminal."""
        found, stack = [_NONE], [(self._trie.starts, rest)]
        while stack:
            node, state = stack.pop()
            for byte, child in node.children().items():
                if (following := state.after(byte)).nullable:
                    found.append(child.tokens())
                elif following is not NOTHING:
                    found.append(child.finished())
                    stack.append((child, following))
            if len(found) > _MAX_VISITS:
                return None
        return np.concatenate(found)

    def _find_repeating(self, rest: Unseen, node: Node) -> Tokens:
        """The tokens below the node that finish a used key, or can only lead to one."""
        found, may_end = [_NONE], rest.base.nullable and rest.seen.nullable
        for byte, child in node.children().items():
            if rest.seen.after(byte) is NOTHING and not may_end:
                continue
            if isinstance(following := rest.after(byte), Unseen):
                found.append(self._repeating(following, child))
            elif following is NOTHING and (may_end or rest.base.after(byte) is not NOTHING):
                found.append(child.tokens())
        return np.concatenate(found)

    def _find_straying(self, loose: Re, exact: tuple[Re, ...]) -> Tokens | None:
        """The tokens that end in a way which the loose tail takes, and the exact ones may not."""
        starts = tuple(thread for tail in exact for thread in threads.start(tail))
        found, stack = [_NONE], [(self._trie.middles, threads.start(loose), starts)]
        for _ in range(_MAX_VISITS):
            if not stack:
                return np.concatenate(found)
            node, left, right = stack.pop()
            ways = [rest for rest, _ in threads.fronts(left, True).threads]
            for byte in node.children().keys() & set().union(*map(_first_bytes, ways)):
                child, state = node.children()[byte], threads.guess(right, byte)
                if state is UNSURE or not threads.are_live(state):
                    found.append(child.tokens())
                else:
                    stack.append((child, threads.step_loosely(left, byte), state))
        return None


@lru_cache(_MAX_REMEMBERED)
def _first_bytes(rest: Re) -> frozenset[int]:
    ranges = (bounds for ranges in rest.edges().values() for bounds in ranges)
    return frozenset(byte for start, end in ranges for byte in range(start, min(end, 256)))


@lru_cache(4)
def sieve_of(vocab: Vocab) -> Sieve:
    return Sieve(vocab)
