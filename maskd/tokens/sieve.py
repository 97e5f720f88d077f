"""Finding the tokens that a grammar library allows only because it reads some rules loosely.

The text is followed twice, loosely and exactly. Where both are in the same terminal, they can
differ only on tokens that run past its end. So few tokens are *suspects*, and only those are tried.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from maskd.grammar.automaton import groups, threads
from maskd.grammar.automaton.keys import Unseen
from maskd.grammar.automaton.threads import UNSURE, Threads
from maskd.grammar.cfg import JSON_TELLTALE
from maskd.grammar.regular.algebra import EMPTY, NOTHING, Ranges, Re
from maskd.tokens import key_tokens
from maskd.tokens.repeats import Repeats
from maskd.tokens.trie import Node, Tokens, Trie
from maskd.tokens.vocab import Vocab, unpack
from maskd.tokens.walk import Walker

_MAX_REMEMBERED = 4096
_MAX_VERDICTS = 256
# A terminal that allows more next bytes than this is not followed through the trie.
_WIDE = 24
# Past either limit, it is quicker to walk the whole vocabulary at once.
_MAX_SUSPECTS = 2000
_MAX_VISITS = 4000
_NONE: Tokens = np.zeros(0, np.intp)


class Readings(NamedTuple):
    loose: Threads
    exact: Threads


class Verdicts(NamedTuple):
    banned: list[int]
    # Tokens whose verdict depends on the bytes of the key that is being written.
    unsure: list[int]


class _Ways(NamedTuple):
    """How the tokens below one node of the trie match one terminal."""

    # All the tokens that begin by matching the terminal.
    tokens: Tokens
    # The nodes where the terminal may end, keyed by each byte that some token has next.
    ends: dict[int, list[Node]]


class Sieve:
    """Shared by all grammars of one vocabulary, since they have many terminals in common."""

    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        self.repeats = Repeats(vocab.tokens)
        self._begin()

    def _begin(self) -> None:
        self._trie = Trie(self._vocab.tokens)
        self._verdicts = lru_cache(_MAX_VERDICTS)(self._find_verdicts)
        self._entering = lru_cache(_MAX_VERDICTS)(self._find_entering)
        self._matching = lru_cache(_MAX_REMEMBERED)(self._find_matching)
        self._leaving = lru_cache(_MAX_REMEMBERED)(self._find_leaving)
        self._ways = lru_cache(_MAX_REMEMBERED)(self._find_ways)
        self._repeating = lru_cache(_MAX_REMEMBERED)(self._find_repeating)
        self._key_tokens = lru_cache(_MAX_VERDICTS)(key_tokens.find)
        self._matching(JSON_TELLTALE, None)

    def verdicts(self, readings: Readings, raw: bytes, telltale: bytes) -> Verdicts:
        """Finds the tokens in the library's mask that the exact reading rejects.

        `telltale` is a regex that matches any token which holds a whole loose entry and more.
        """
        if self._trie.is_full:
            self._begin()
        loose, exact = threads.fronts(readings.loose, True), threads.fronts(readings.exact)
        if loose.threads == exact.threads:
            # No loose rule has been entered, as in most steps.
            return Verdicts(self._entering(exact.threads, telltale), [])
        blank = threads.without_text(readings.exact)
        return self._verdicts(Readings(readings.loose, blank), blank != readings.exact, raw)

    def allows(self, exact: Threads, token: int) -> bool:
        return threads.are_live(reduce(threads.step, self._vocab.tokens[token], exact))

    def _find_verdicts(self, readings: Readings, in_key: bool, raw: bytes) -> Verdicts:
        allowed = unpack(raw, len(self._vocab.tokens))
        if (at_fork := self._at_fork(readings.exact, allowed)) is not None:
            return at_fork
        if (found := self._suspects(readings)) is None:
            suspects = np.flatnonzero(allowed)
        else:
            suspects = np.unique(np.concatenate(found))
            suspects = suspects[allowed.take(suspects)]
        if len(suspects) > _MAX_SUSPECTS:
            return self._walk(readings.exact, in_key, allowed)
        step = threads.guess if in_key else threads.step
        return self._judge(suspects.tolist(), readings.exact, step)

    def _at_fork(self, exact: Threads, allowed: Any) -> Verdicts | None:
        """None unless the text can only be at a point where an object's keys part."""
        if len(exact) != 1 or exact[0][0] is not EMPTY or not (fork := groups.fork_at(exact[0][1])):
            return None
        (branch, wanted), tokens = fork, np.flatnonzero(allowed).tolist()
        fitting = self._key_tokens(branch, self._trie.starts)
        if len(others := [token for token in tokens if token not in fitting]) > _MAX_SUSPECTS:
            return None
        verdicts = self._judge(others, exact, threads.step)
        verdicts.banned.extend(t for t in tokens if t in fitting and not fitting[t] & wanted)
        return verdicts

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
        states, state_indexes = walker.walk(exact)
        kinds = [2 if s is UNSURE else s is NOTHING or not threads.are_live(s) for s in states]
        kind = np.array(kinds, np.uint8).take(state_indexes[: len(allowed)]) * allowed
        banned, unsure = (np.flatnonzero(kind == n).tolist() for n in (1, 2))
        if in_key:
            return Verdicts(banned, unsure)
        return Verdicts(banned + self._judge(unsure, exact, threads.step).banned, [])

    def _suspects(self, readings: Readings) -> list[Tokens] | None:
        """Lists the suspects by walking the trie a terminal at a time.

        None if there are too many.
        """
        found, stack, met = [_NONE], [(self._trie.starts, readings)], set[object]()
        while stack and len(met) < _MAX_VISITS:
            if (visit := stack.pop()) in met:
                continue
            met.add(visit)
            node, (loose, exact) = visit
            mates = defaultdict(list)
            for rest, tail in threads.fronts(exact).threads:
                mates[rest.base if isinstance(rest, Unseen) else rest].append((rest, tail))
            for rest, tail in threads.fronts(loose, True).threads:
                alike, ways = mates.get(rest, ()), self._ways(rest, node)
                if not alike or any(threads.follows_unknown_key(after) for _, after in alike):
                    if ways is None:
                        return None
                    found.append(ways.tokens)
                    continue
                found += [self._repeating(m, node) for m, _ in alike if isinstance(m, Unseen)]
                if ends := self._ends(ways, tail):
                    following = tuple((EMPTY, after) for _, after in alike)
                    stack += [(end, Readings(threads.start(tail), following)) for end in ends]
        return None if stack else found

    def _ends(self, ways: _Ways | None, tail: Re) -> list[Node]:
        """Where a token may go on from a terminal into this tail."""
        if ways is None:
            # A terminal that matches much of the vocabulary may end anywhere inside a token.
            return [self._trie.middles]
        following = threads.fronts(threads.start(tail), True).threads if ways.ends else ()
        firsts = {byte for rest, _ in following for byte in ways.ends.keys() & _first_bytes(rest)}
        return [node for byte in firsts for node in ways.ends[byte]]

    def _find_ways(self, rest: Re, node: Node) -> _Ways | None:
        """None if the terminal matches too many tokens to list."""
        if node in (self._trie.starts, self._trie.middles) and len(_first_bytes(rest)) > _WIDE:
            return None
        found, ends, stack = [_NONE], defaultdict(list), [(node, rest)]
        while stack:
            node, state = stack.pop()
            children = node.children()
            for byte in children.keys() & _first_bytes(state):
                child, following = children[byte], state.after(byte)
                found.append(child.tokens() if following.nullable else child.finished())
                for onward in child.children() if following.nullable else ():
                    ends[onward].append(child)
                stack.append((child, following))
            if len(found) > _MAX_VISITS:
                return None
        return _Ways(np.unique(np.concatenate(found)), ends)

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

    def _find_entering(self, ways: Threads, telltale: bytes) -> list[int]:
        """The tokens that enter a loose rule from outside any, and break it."""
        tokens = {
            t for rest, tail in ways if tail is not EMPTY for t in self._leaving(rest, telltale)
        }
        banned = self._judge(list(tokens), ways, threads.step).banned
        return [t for t in banned if reduce(threads.step_loosely, self._vocab.tokens[t], ways)]

    def _find_leaving(self, rest: Re, telltale: bytes) -> list[int]:
        """Those of the telltale tokens that may run past the end of this terminal."""
        found = []
        for token in self._matching(telltale, _first_bytes(rest)):
            state = rest
            for byte in self._vocab.tokens[token][:-1]:
                if (state := state.after(byte)).nullable:
                    found.append(token)
                if state.nullable or state is NOTHING:
                    break
        return found

    def _find_matching(self, telltale: bytes, firsts: frozenset[int] | None) -> list[int]:
        if firsts is None:
            return list(map(int, self._trie.matching(telltale)))
        return [t for t in self._matching(telltale, None) if self._vocab.tokens[t][0] in firsts]


@lru_cache(_MAX_REMEMBERED)
def _first_bytes(rest: Re) -> frozenset[int]:
    return _bytes_in(tuple(bounds for ranges in rest.edges().values() for bounds in ranges))


@lru_cache(_MAX_REMEMBERED)
def _bytes_in(ranges: Ranges) -> frozenset[int]:
    return frozenset(byte for start, end in ranges for byte in range(start, min(end, 256)))


@lru_cache(4)
def sieve_of(vocab: Vocab) -> Sieve:
    """The forker calls this before it forks any worker, so that no step waits for it."""
    return Sieve(vocab)
