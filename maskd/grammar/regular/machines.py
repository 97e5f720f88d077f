"""Explicit automata over classes of characters, and the way back from one to an expression."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Ranges, Re

S = TypeVar("S", bound=Hashable)
# For each state, where each class of characters leads. State 0 is the start.
Edges = Sequence[Mapping[int, int]]

# Whatever reads an expression recurses into it, and a library may write out its shared parts.
_MAX_DEPTH = 100
_MAX_ATOMS = 1_000_000
_MAX_SEQUENCE = 4096


class Alphabet:
    """The fewest classes of characters such that each given set is a union of classes."""

    def __init__(self, sets: Iterable[Ranges]) -> None:
        toggles: dict[int, int] = defaultdict(int)
        for bit, ranges in enumerate({a.SCALARS: None, **dict.fromkeys(sets)}):
            for bound in (bound for pair in ranges for bound in pair):
                toggles[bound] ^= 1 << bit
        by_sets: dict[int, list[tuple[int, int]]] = defaultdict(list)
        bounds, inside = sorted(toggles), 0
        for start, end in itertools.pairwise(bounds):
            if (inside := inside ^ toggles[start]) & 1:
                by_sets[inside].append((start, end))
        self.classes = list(by_sets.values())
        self._firsts = [ranges[0][0] for ranges in self.classes]
        self._moves: dict[Re, dict[int, Re]] = {}
        self._chars: dict[frozenset[int], Re] = {}

    def within(self, ranges: Ranges) -> list[int]:
        spans = ([bisect.bisect_left(self._firsts, bound) for bound in pair] for pair in ranges)
        return [number for span in spans for number in range(*span)]

    def chars(self, classes: Iterable[int]) -> Re:
        if (key := frozenset(classes)) not in self._chars:
            self._chars[key] = a.chars(a.merge(r for number in key for r in self.classes[number]))
        return self._chars[key]

    def moves(self, language: Re) -> dict[int, Re]:
        """What may follow each class. The language's sets must be among the given ones."""
        if language not in self._moves:
            edges = language.edges().items()
            self._moves[language] = {n: to for to, ranges in edges for n in self.within(ranges)}
        return self._moves[language]


def sets_in(languages: Iterable[Re]) -> list[Ranges]:
    return [node.data for node in parts_in(languages) if node.op == Op.CHARS]


def parts_in(languages: Iterable[Re]) -> list[Re]:
    order = list(dict.fromkeys(languages))
    seen = set(order)
    for node in order:
        order += [part for part in dict.fromkeys(node.parts) if part not in seen]
        seen.update(node.parts)
    return order


def explore(start: S, moves: Callable[[S], Mapping[int, S]], limit: int) -> tuple[list[S], Edges]:
    """Numbers the states in the order in which they are found. Raises TooComplex."""
    states, numbers, edges = [start], {start: 0}, []
    for state in states:
        row = {}
        for letter, target in moves(state).items():
            row[letter] = number = numbers.setdefault(target, len(states))
            if number == len(states):
                states.append(target)
        edges.append(row)
        if len(states) > limit:
            raise a.TooComplex
    return states, edges


class Minimal(NamedTuple):
    """A minimal automaton with no dead state. Those of one language are equal."""

    edges: tuple[tuple[tuple[int, int], ...], ...]
    final: frozenset[int]


def minimal(edges: Edges, final: Iterable[int]) -> Minimal | None:
    """By Hopcroft's algorithm. None if it takes no text."""
    ends = set(final)
    sources: list[list[tuple[int, int]]] = [[] for _ in edges]
    for state, row in enumerate(edges):
        for letter, target in row.items():
            sources[target].append((letter, state))
    live, stack = set(ends), list(ends)
    while stack:
        new = {state for _, state in sources[stack.pop()]} - live
        live |= new
        stack += new
    if 0 not in live:
        return None
    blocks = [block for block in (set(ends), live - ends) if block]
    block_of = {state: number for number, block in enumerate(blocks) for state in block}
    waiting = list(range(len(blocks)))
    while waiting:
        letters: dict[int, list[int]] = defaultdict(list)
        for target in blocks[waiting.pop()]:
            for letter, state in sources[target]:
                letters[state].append(letter)
        alike: dict[tuple[int, frozenset[int]], set[int]] = defaultdict(set)
        for state, found in letters.items():
            alike[block_of[state], frozenset(found)].add(state)
        parts_of: dict[int, list[set[int]]] = defaultdict(list)
        for (number, _), part in alike.items():
            blocks[number] -= part
            parts_of[number].append(part)
        for number, parts in parts_of.items():
            *smaller, blocks[number] = sorted(filter(None, [*parts, blocks[number]]), key=len)
            for part in smaller:
                block_of |= dict.fromkeys(part, len(blocks))
                waiting.append(len(blocks))
                blocks.append(part)

    def moves(block: int) -> dict[int, int]:
        row = edges[next(iter(blocks[block]))]
        return {letter: block_of[row[letter]] for letter in sorted(row) if row[letter] in live}

    order, rows = explore(block_of[0], moves, len(blocks))
    final_blocks = (n for n, block in enumerate(order) if not ends.isdisjoint(blocks[block]))
    return Minimal(tuple(tuple(row.items()) for row in rows), frozenset(final_blocks))


def expression(machine: Minimal, alphabet: Alphabet) -> Re:
    """Raises TooComplex."""
    rows = []
    for row in machine.edges:
        letters: dict[int, list[int]] = defaultdict(list)
        for letter, target in row:
            letters[target].append(letter)
        rows.append({target: alphabet.chars(found) for target, found in letters.items()})
    return solve(rows, {0: a.EMPTY}, dict.fromkeys(machine.final, a.EMPTY), Sizes())


def solve(
    rows: Sequence[Mapping[int, Re]], starts: Mapping[int, Re], ends: Mapping[int, Re], sizes: Sizes
) -> Re:
    """The texts along the paths of a graph, found by removing its nodes. Raises TooComplex."""
    source, sink = len(rows), len(rows) + 1
    out = [*map(dict, rows), dict(starts), {}]
    for node, text in ends.items():
        out[node][sink] = text
    into: list[dict[int, None]] = [{} for _ in out]
    for node, row in enumerate(out):
        for target in row:
            into[target][node] = None

    def rank(node: int) -> tuple[int, int]:
        """The cheapest first, and then the farthest, so that texts share their beginnings."""
        loops = node in out[node]
        return (len(into[node]) - loops) * (len(out[node]) - loops), -node

    queue, removed = sorted(map(rank, range(source))), set[int]()
    while queue:
        entry = heapq.heappop(queue)
        if (node := -entry[1]) in removed or entry != rank(node):
            continue
        removed.add(node)
        loop = a.repeat(out[node].pop(node, a.NOTHING))
        into[node].pop(node, None)
        for before in into[node]:
            head = then(out[before].pop(node), loop)
            for after, tail in out[node].items():
                text = either(out[before].get(after, a.NOTHING), then(head, tail))
                out[before][after], into[after][before] = sizes.checked(text), None
        for after in out[node]:
            del into[after][node]
        for other in {*into[node], *out[node]} - {source, sink}:
            heapq.heappush(queue, rank(other))
    return out[source].get(sink, a.NOTHING)


def then(first: Re, second: Re) -> Re:
    """Like `cat`, but `x x{m,n}` becomes one count, so that a chain of states does not nest."""
    if first is a.EMPTY or second is a.EMPTY or a.NOTHING in (first, second):
        return a.cat(first, second)
    *before, last = a.sequence(first)
    head, rest = second.parts if second.op == Op.CAT else (second, a.EMPTY)
    (item, low, high), (other, more_low, more_high) = _counted(last), _counted(head)
    is_literal = item.op == Op.CHARS and item.data[-1][1] - item.data[0][0] == 1
    if item is not other or (is_literal and Op.REPEAT not in (last.op, head.op)):
        return a.cat(first, second)
    most = None if high is None or more_high is None else high + more_high
    return a.cat(*before, a.repeat(item, low + more_low, most), rest)


def either(*options: Re) -> Re:
    """Like `alt`, but sets of characters become one, and an empty option becomes a count."""
    whole = a.alt(*options)
    if whole.op != Op.ALT:
        return whole
    sets = [part.data for part in whole.parts if part.op == Op.CHARS]
    others = [part for part in whole.parts if part.op != Op.CHARS and part is not a.EMPTY]
    rest = a.alt(a.chars(a.merge(pair for ranges in sets for pair in ranges)), *others)
    if a.EMPTY not in whole.parts or rest.nullable:
        return rest
    item, low, high = _counted(rest)
    return a.repeat(item, 0, high) if low == 1 else a.optional(rest)


def _counted(node: Re) -> tuple[Re, int, int | None]:
    if node.op != Op.REPEAT:
        return node, 1, 1
    return node.parts[0], node.data[0], node.data[1]


class Sizes(dict[Re, tuple[int, int, int]]):
    """An expression's depth, its atoms with shared parts written out, and its items in a row."""

    def __missing__(self, node: Re) -> tuple[int, int, int]:
        if node.op != Op.CAT:
            depths, atoms, _ = zip((0, 1, 0), *map(self.__getitem__, node.parts), strict=True)
            size = self[node] = max(depths) + 1, sum(atoms), 1
            return size
        chain = []
        while node.op == Op.CAT and node not in self:
            chain.append(node)
            node = node.parts[1]
        size = self[node]
        for link in reversed(chain):
            depth, count, _ = self[link.parts[0]]
            size = self[link] = max(size[0], depth + 1), size[1] + count, size[2] + 1
        return size

    def checked(self, language: Re) -> Re:
        """Raises TooComplex."""
        depth, atoms, items = self[language]
        if depth > _MAX_DEPTH or atoms > _MAX_ATOMS or items > _MAX_SEQUENCE:
            raise a.TooComplex
        return language
