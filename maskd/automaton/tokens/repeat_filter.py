"""Finding the tokens that a grammar library allows only because it reads some rules loosely.

The text is followed twice, loosely and exactly. Where both are in the same terminal, they can
differ only on tokens that run past its end. So few tokens are candidates, and only those are tried.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from maskd._memo import MOST, SOME, remember, remember_method
from maskd.automaton import follower, groups
from maskd.automaton.follower import UNSURE, State
from maskd.automaton.tokens import key_tokens
from maskd.automaton.tokens.repeats import Repeats
from maskd.automaton.tokens.trie import Node, Tokens, Trie
from maskd.automaton.tokens.walk import Walker
from maskd.grammar.cfg import JSON_WHOLE_ENTRY
from maskd.grammar.keys import Unseen
from maskd.grammar.regular.algebra import EMPTY, NOTHING, Re
from maskd.tokens.vocab import Vocab, unpack

# A terminal that allows more next bytes than this is not followed through the trie.
_WIDE = 24
# Past either limit, it is quicker to walk the whole vocabulary at once.
_MAX_CANDIDATES = 2000
_MAX_VISITS = 4000
_NONE: Tokens = np.zeros(0, np.intp)


class Readings(NamedTuple):
    loose: State
    exact: State


class BannedTokens(NamedTuple):
    banned: list[int]
    # Tokens whose verdict depends on the bytes of the key that is being written.
    unsure: list[int]


class _Ways(NamedTuple):
    """How the tokens below one node of the trie match one terminal."""

    # All the tokens that begin by matching the terminal.
    tokens: Tokens
    # The nodes where the terminal may end, keyed by each byte that some token has next.
    ends: dict[int, list[Node]]


class RepeatFilter:
    """Shared by all grammars of one vocabulary, since they have many terminals in common."""

    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        self.repeats = Repeats(vocab.tokens)
        self._begin()

    def _begin(self) -> None:
        self._trie = Trie(self._vocab.tokens)
        self._matching = lru_cache(MOST)(self._find_matching)
        self._matching(JSON_WHOLE_ENTRY, None)
        self._banned_tokens = remember_method(self._find_banned_tokens, SOME)
        self._entering = remember_method(self._find_entering, SOME)
        self._leaving = remember_method(self._find_leaving, MOST)
        self._ways = remember_method(self._find_ways, MOST)
        self._repeating = remember_method(self._find_repeating, MOST)
        self._key_tokens = remember(SOME)(key_tokens.find)

    def banned_tokens(
        self, readings: Readings, raw: bytes, whole_entry_pattern: bytes
    ) -> BannedTokens:
        """Finds the tokens in the library's mask that the exact reading rejects.

        `whole_entry_pattern` is a regex that matches any token which holds a whole loose entry and
        more.
        """
        if self._trie.is_full:
            self._begin()
        loose, exact = follower.fronts(readings.loose, True), follower.fronts(readings.exact)
        if loose.items == exact.items:
            # No loose rule has been entered, as in most steps.
            return BannedTokens(self._entering(exact.items, whole_entry_pattern), [])
        blank = follower.without_text(readings.exact)
        return self._banned_tokens(Readings(readings.loose, blank), blank != readings.exact, raw)

    def allows(self, exact: State, token: int) -> bool:
        return follower.is_live(follower.after(exact, self._vocab.tokens[token]))

    def _find_banned_tokens(self, readings: Readings, in_key: bool, raw: bytes) -> BannedTokens:
        allowed = unpack(raw, len(self._vocab.tokens))
        if (at_fork := self._at_fork(readings.exact, allowed)) is not None:
            return at_fork
        if (found := self._candidates(readings)) is None:
            candidates = np.flatnonzero(allowed)
        else:
            candidates = np.concatenate(found)
            candidates = np.unique(candidates[allowed.take(candidates)])
        if len(candidates) > _MAX_CANDIDATES:
            return self._walk(readings.exact, in_key, allowed)
        step = follower.step_without_key if in_key else follower.step
        return self._judge(candidates.tolist(), readings.exact, step)

    def _at_fork(self, exact: State, allowed: Any) -> BannedTokens | None:
        """None unless the text can only be at a point where an object's keys part."""
        if len(exact) != 1 or exact[0][0] is not EMPTY or not (fork := groups.fork_at(exact[0][1])):
            return None
        (branch, wanted), tokens = fork, np.flatnonzero(allowed).tolist()
        fitting = self._key_tokens(branch, self._trie.starts)
        if len(others := [token for token in tokens if token not in fitting]) > _MAX_CANDIDATES:
            return None
        found = self._judge(others, exact, follower.step)
        found.banned.extend(t for t in tokens if t in fitting and not fitting[t] & wanted)
        return found

    def _judge(
        self, candidates: list[int], exact: State, step: Callable[[State, int], State]
    ) -> BannedTokens:
        found, reached = BannedTokens([], []), {b"": exact}
        for token in candidates:
            text = self._vocab.tokens[token]
            known = next(n for n in range(len(text), -1, -1) if text[:n] in reached)
            state = reached[text[:known]]
            for length in range(known + 1, len(text) + 1):
                state = reached[text[:length]] = state and step(state, text[length - 1])
            if state is UNSURE:
                found.unsure.append(token)
            elif not follower.is_live(state):
                found.banned.append(token)
        return found

    def _walk(self, exact: State, in_key: bool, allowed: Any) -> BannedTokens:
        def steps(state: State) -> list[tuple[int, State]]:
            ways = follower.fronts(state).items
            starts = sorted({0, *(start for rest, _ in ways for start, _ in rest.steps)})
            return [(b, follower.step_without_key(state, b)) for b in starts if b < 256]

        states, state_indexes = Walker[State](steps, (), self._vocab, math.inf).walk(exact)
        kinds = [2 if s is UNSURE else not follower.is_live(s) for s in states]
        kind = np.array(kinds, np.uint8).take(state_indexes[: len(allowed)]) * allowed
        banned, unsure = (np.flatnonzero(kind == n).tolist() for n in (1, 2))
        if in_key:
            return BannedTokens(banned, unsure)
        return BannedTokens(banned + self._judge(unsure, exact, follower.step).banned, [])

    def _candidates(self, readings: Readings) -> list[Tokens] | None:
        """Lists the candidates by walking the trie a terminal at a time.

        None if there are too many.
        """
        found, stack, met = [_NONE], [(self._trie.starts, readings)], set[object]()
        while stack and len(met) < _MAX_VISITS:
            if (visit := stack.pop()) in met:
                continue
            met.add(visit)
            node, (loose, exact) = visit
            mates = defaultdict(list)
            for rest, tail in follower.fronts(exact).items:
                mates[rest.base if isinstance(rest, Unseen) else rest].append((rest, tail))
            for rest, tail in follower.fronts(loose, True).items:
                alike, ways = mates.get(rest, ()), self._ways(rest, node)
                if not alike or any(follower.follows_unknown_key(after) for _, after in alike):
                    if ways is None:
                        return None
                    found.append(ways.tokens)
                    continue
                for key in [mate for mate, _ in alike if isinstance(mate, Unseen)]:
                    repeating = self._repeating(key, node, follower.first_bytes_of(tail, True))
                    found += [below.tokens() for below in repeating]
                if ends := self._ends(ways, tail):
                    following = tuple((EMPTY, after) for _, after in alike)
                    stack += [(end, Readings(follower.start(tail), following)) for end in ends]
        return None if stack else found

    def _ends(self, ways: _Ways | None, tail: Re) -> list[Node]:
        """Where a token may go on from a terminal into this tail."""
        if ways is None:
            # A terminal that matches much of the vocabulary may end anywhere inside a token.
            return [self._trie.middles]
        firsts = ways.ends.keys() & follower.first_bytes_of(tail, True) if ways.ends else ()
        return [node for byte in firsts for node in ways.ends[byte]]

    def _find_ways(self, rest: Re, node: Node) -> _Ways | None:
        """None if the terminal matches too many tokens to list."""
        if (
            node in (self._trie.starts, self._trie.middles)
            and len(follower.first_bytes(rest)) > _WIDE
        ):
            return None
        found, ends, stack = [_NONE], defaultdict(list), [(node, rest)]
        while stack:
            node, state = stack.pop()
            children = node.children()
            for byte in children.keys() & follower.first_bytes(state):
                child, following = children[byte], state.after(byte)
                found.append(child.tokens() if following.nullable else child.finished())
                for onward in child.children() if following.nullable else ():
                    ends[onward].append(child)
                stack.append((child, following))
            if len(found) > _MAX_VISITS:
                return None
        return _Ways(np.unique(np.concatenate(found)), ends)

    def _find_repeating(self, rest: Unseen, node: Node, beyond: frozenset[int]) -> list[Node]:
        """The nodes below this one whose tokens finish a used key, or can only lead to one.

        `beyond` has the bytes that may follow a key.
        """
        found, children = list[Node](), node.children()
        ending = beyond if rest.base.nullable and rest.seen.nullable else frozenset()
        for byte in children.keys() & (follower.first_bytes(rest.base) | ending):
            if rest.seen.after(byte) is NOTHING and byte not in ending:
                continue
            if isinstance(following := rest.after(byte), Unseen):
                found += self._repeating(following, children[byte], beyond)
            elif following is NOTHING:
                found.append(children[byte])
        return found

    def _find_entering(self, ways: State, whole_entry_pattern: bytes) -> list[int]:
        """The tokens that enter a loose rule from outside any, and break it."""
        tokens = {
            t
            for rest, tail in ways
            if tail is not EMPTY
            for t in self._leaving(rest, whole_entry_pattern)
        }
        banned = self._judge(list(tokens), ways, follower.step).banned
        return [t for t in banned if reduce(follower.step_loosely, self._vocab.tokens[t], ways)]

    def _find_leaving(self, rest: Re, whole_entry_pattern: bytes) -> list[int]:
        """Those tokens with a whole entry that may run past the end of this terminal."""
        found = []
        for token in self._matching(whole_entry_pattern, follower.first_bytes(rest)):
            state = rest
            for byte in self._vocab.tokens[token][:-1]:
                if (state := state.after(byte)).nullable:
                    found.append(token)
                if state.nullable or state is NOTHING:
                    break
        return found

    def _find_matching(
        self, whole_entry_pattern: bytes, firsts: frozenset[int] | None
    ) -> list[int]:
        if firsts is None:
            return list(map(int, self._trie.matching(whole_entry_pattern)))
        return [
            t
            for t in self._matching(whole_entry_pattern, None)
            if self._vocab.tokens[t][0] in firsts
        ]


@lru_cache(4)
def repeat_filter_of(vocab: Vocab) -> RepeatFilter:
    """The forker calls this before it forks any worker, so that no step waits for it."""
    return RepeatFilter(vocab)
