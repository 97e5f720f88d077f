"""The kinds of call that a state's tails hold, besides those inside a group."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable
from typing import NamedTuple

from maskd.automaton.groups import Group, Memory, TextOf
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import shortest
from maskd.grammar.regular.algebra import Re


class Measure(NamedTuple):
    """What a token budget needs to know of a rule."""

    shortest: bytes | None
    # The most bytes that the rule's shortest ending has, once a token has begun it.
    reach: float


class RuleCall(a.Lazy):
    __slots__ = ("measure",)

    def __init__(self, write: Callable[[], Re], measure: Measure | None) -> None:
        super().__init__(False, write)
        self.measure = measure

    def ending(self, _: TextOf) -> bytes | None:
        assert self.measure is not None
        return self.measure.shortest


class Loosened(a.Call):
    """A group that the grammar library reads more loosely than it is meant."""

    __slots__ = ("exact", "loose")

    def __init__(self, group: Callable[[], Group]) -> None:
        super().__init__(nullable=False)
        self.exact = a.Lazy(False, lambda: group().between(Memory()))
        self.loose = a.Lazy(False, lambda: group().loosely())


class Callers(a.Call):
    """What follows a rule that was called from several places at one point of the text."""

    __slots__ = ("tails",)

    def __init__(self) -> None:
        super().__init__(nullable=False)
        self.tails: list[Re] = []

    def ending(self, text_of: TextOf) -> bytes | None:
        """Under left recursion the tails lead back here, so this searches them, nearest first."""
        order, met = itertools.count(1), set[Re]()
        queue: list[tuple[int, bytes, int, Re]] = [(0, b"", 0, self)]
        while queue:
            _, text, _, place = heapq.heappop(queue)
            if not isinstance(place, Callers):
                return text
            if place not in met:
                met.add(place)
                for tail in place.tails:
                    items = a.sequence(tail)
                    last = items.pop() if isinstance(items[-1], Callers) else a.EMPTY
                    if (longer := shortest.joined([text, *map(text_of, items)])) is not None:
                        heapq.heappush(queue, (len(longer), longer, next(order), last))
        return None
