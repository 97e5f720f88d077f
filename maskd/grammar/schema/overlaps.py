"""Finding the branches that a case may share a value with, without trying every pair."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

from maskd.grammar.schema.cases import Array, Case, Goal, Number, Object, String, Values

# A branch's number, and one of its cases.
Entry = tuple[int, Case]
# Must give every value that meets the goal, and may give more.
Solve = Callable[[Goal], Sequence[Case]]
# None marks work that found nothing, so that searches can take turns.
_Search = Iterator[int | None]

# How far into a value to look for what tells the branches apart.
_MAX_DEPTH = 3
_MAX_PREFIX = 256


class Index:
    """An index of branches. It may report one that does not overlap, but never misses one."""

    def __init__(self, entries: Iterable[Entry], solve: Solve) -> None:
        self._solve, self._by_kind = solve, defaultdict[str, list[Entry]](list)
        for entry in entries:
            self._by_kind[entry[1].kind].append(entry)
        self._scalars: dict[str, _Intervals] = {}
        self._members: dict[str | int, Index] = {}
        self._silent: dict[str, list[int]] = {}

    def near(self, case: Case) -> list[int]:
        return sorted({branch for branch in self._search(case, _MAX_DEPTH) if branch is not None})

    def _search(self, case: Case, depth: int) -> _Search:
        entries = self._by_kind[case.kind]
        if not isinstance(case, Object | Array):
            if case.kind not in self._scalars:
                self._scalars[case.kind] = _Intervals(entries)
            for low, high in _intervals(case):
                yield from self._scalars[case.kind].meeting(low, high)
            return
        searches: list[_Search] = [(branch for branch, _ in entries)]
        if depth and isinstance(case, Object):
            goals = case.goals(case.required, surely=True).items()
            searches += [self._by_member(name, goal, depth) for name, goal in goals]
        elif depth and isinstance(case, Array):
            places = range(min(case.low, len(case.prefix) + 1))
            searches += [self._by_member(n, case.item(n), depth) for n in places]
        yield from _first_to_end(searches)

    def _by_member(self, key: str | int, goal: Goal, depth: int) -> _Search:
        """The branches that allow a member which the case must have."""
        if isinstance(key, str):
            yield from self._open_to(key)
        if key not in self._members:
            found = ((n, case) for n, goal in self._goals(key) for case in self._solve(goal))
            self._members[key] = Index(found, self._solve)
        for case in self._solve(goal):
            yield from self._members[key]._search(case, depth - 1)

    def _goals(self, key: str | int) -> Iterable[tuple[int, Goal]]:
        if isinstance(key, str):
            return self._named.get(key, ())
        arrays = self._by_kind["array"]
        return ((n, case.item(key)) for n, case in arrays if isinstance(case, Array))

    def _open_to(self, name: str) -> Iterable[int]:
        """The branches that do not list this name, and may take it all the same."""
        silent = (branch for branch, names in self._open if name not in names)
        # Where most list it, passing over them again for each case would be quadratic.
        if name not in self._silent and 2 * len(self._named.get(name, ())) > len(self._open):
            self._silent[name] = list(silent)
        return self._silent.get(name, silent)

    @cached_property
    def _objects(self) -> list[tuple[int, Object]]:
        return [(n, case) for n, case in self._by_kind["object"] if isinstance(case, Object)]

    @cached_property
    def _named(self) -> dict[str, list[tuple[int, Goal]]]:
        named = defaultdict(list)
        for branch, case in self._objects:
            for name, goal in case.properties:
                named[name].append((branch, goal))
        return named

    @cached_property
    def _open(self) -> list[tuple[int, set[str]]]:
        return [
            (branch, {name for name, _ in case.properties})
            for branch, case in self._objects
            if all(
                r.pattern is not None or r.except_patterns or self._solve(r.goal)
                for r in case.rules
            )
        ]


def _first_to_end(searches: list[_Search]) -> _Search:
    """Any one search is enough, so they take turns, and the first to end gives the answer."""
    found: list[list[int | None]] = [[] for _ in searches]
    while True:
        for search, so_far in zip(searches, found, strict=True):
            if (branch := next(search, -1)) == -1:
                yield from so_far
                return
            so_far.append(branch)
        yield None


class _Intervals:
    """Sorted by their low ends, as a tree in which each node knows the highest end below it."""

    def __init__(self, entries: list[Entry]) -> None:
        self._items = sorted((*ends, n) for n, case in entries for ends in _intervals(case))
        self._levels = [[high for _, high, _ in self._items]]
        while len(below := self._levels[-1]) > 1:
            self._levels.append([max(below[n : n + 2]) for n in range(0, len(below), 2)])

    def meeting(self, low: Any, high: Any) -> Iterator[int]:
        begun = bisect.bisect_right(self._items, high, key=lambda item: item[0])
        stack = [(len(self._levels) - 1, 0)]
        while stack:
            level, place = stack.pop()
            if place << level < begun and self._levels[level][place] >= low:
                if level:
                    stack += [(level - 1, 2 * place), (level - 1, 2 * place + 1)]
                else:
                    yield self._items[place][2]


def _intervals(case: Case) -> Iterator[tuple[Any, Any]]:
    """Closed ones that cover a case of scalars. Strings are ordered by their bytes."""
    if isinstance(case, Values):
        points = (_utf8(v) if isinstance(v, str) else _double(v or 0) for v in case.values)
        yield from ((point, point) for point in points)
    elif isinstance(case, Number):
        low, high = case.low, case.high
        yield _double(low.value) if low else -math.inf, _double(high.value) if high else math.inf
    else:
        assert isinstance(case, String)
        yield (prefix := _utf8(_prefix(case))), prefix + b"\xff"


def _prefix(case: String) -> str:
    """What all of its strings begin with."""
    state, prefix = case.language, ""
    while not state.nullable and len(prefix) < _MAX_PREFIX and len(edges := state.edges()) == 1:
        [(state, ranges)] = edges.items()
        if len(ranges) > 1 or ranges[0][1] - ranges[0][0] > 1:
            break
        prefix += chr(ranges[0][0])
    return prefix


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _double(number: float | Fraction) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf
