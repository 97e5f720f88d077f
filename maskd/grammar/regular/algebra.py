"""Regular languages over Unicode scalar values, closed under intersection and complement.

Expressions are interned, so that equal ones are the same object. Their derivatives (what may
follow a given character) are then the states of a finite automaton.
"""

from __future__ import annotations

import bisect
import functools
import heapq
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from maskd._memo import MOST, remember

# Sorted, disjoint, half-open ranges of code points.
Ranges = tuple[tuple[int, int], ...]
# From each code point up to the next entry's, what remains to be matched.
Steps = tuple[tuple[int, "Re"], ...]

END = 0x110000
SCALARS: Ranges = ((0, 0xD800), (0xE000, END))

_MAX_SEARCH = 20_000
_START = operator.itemgetter(0)


class TooComplex(Exception):
    pass


class Op:
    """Not an Enum, whose members take Python 3.11 five times as long to look up."""

    EMPTY, CHARS, CAT, ALT, REPEAT, AND, NOT, CALL, TERMINAL = range(9)


class Re:
    """`data` holds the ranges of CHARS, the bounds of REPEAT, or the mark of TERMINAL."""

    __slots__ = (
        "__weakref__",
        "_steps",
        "data",
        "longest",
        "nullable",
        "op",
        "parts",
        "plain",
        "shortest",
    )
    nullable: bool
    # Free of AND and NOT. The lengths are then exact; otherwise they are outer bounds.
    plain: bool
    shortest: int
    longest: float

    def __init__(self, op: int, parts: tuple[Re, ...], data: Any) -> None:
        self.op, self.parts, self.data = op, parts, data
        self._steps: Steps | None = None
        if op == Op.CAT:
            # Nearly every expression that is made while a text is followed.
            head, tail = parts
            self.plain, self.nullable = head.plain and tail.plain, head.nullable and tail.nullable
            self.shortest, self.longest = head.shortest + tail.shortest, head.longest + tail.longest
            return
        self.plain = op not in (Op.AND, Op.NOT) and all(part.plain for part in parts)
        self.nullable, self.shortest, self.longest = all(part.nullable for part in parts), 0, 0
        shortest, longest = [p.shortest for p in parts], [p.longest for p in parts]
        if op == Op.CHARS:
            self.nullable, self.shortest, self.longest = False, 1, 1
        elif op == Op.TERMINAL:
            self.shortest, self.longest = sum(shortest), sum(longest)
        elif op == Op.ALT:
            self.nullable = any(part.nullable for part in parts)
            self.shortest, self.longest = min(shortest), max(longest)
        elif op == Op.AND:
            self.shortest, self.longest = max(shortest), min(longest)
        elif op == Op.NOT:
            self.nullable, self.longest = not self.nullable, math.inf
        elif op == Op.REPEAT:
            self.nullable |= data[0] == 0
            self.shortest = data[0] * shortest[0]
            self.longest = math.inf if data[1] is None else data[1] * longest[0]

    @property
    def steps(self) -> Steps:
        if self._steps is None:
            self._steps = _derive(self)
        return self._steps

    def after(self, code: int) -> Re:
        steps = self._steps or self.steps
        return steps[bisect.bisect_right(steps, code, key=_START) - 1][1]

    def matches(self, text: str) -> bool:
        return functools.reduce(Re.after, map(ord, text), self).nullable

    def edges(self) -> dict[Re, Ranges]:
        """The characters that lead to each next state."""
        ends = [start for start, _ in self.steps[1:]] + [END]
        result: dict[Re, list[tuple[int, int]]] = {}
        for (start, state), end in zip(self.steps, ends, strict=True):
            if state is not NOTHING:
                result.setdefault(state, []).append((start, end))
        return {state: tuple(ranges) for state, ranges in result.items()}


class Call(Re):
    """Stands for a rule of a grammar, whose body may call it again, but not at its start."""

    __slots__ = ("body",)
    body: Re

    def __init__(self, nullable: bool) -> None:
        self.op, self.parts, self.data, self._steps = Op.CALL, (), None, None
        self.nullable, self.plain, self.shortest, self.longest = nullable, True, 0, math.inf

    def expand(self) -> Re:
        return self.body


class Deferred(Call):
    """A call whose body is written when it is first needed."""

    __slots__ = ()

    def expand(self) -> Re:
        try:
            return self.body
        except AttributeError:
            self.body = self.write()
            return self.body

    def write(self) -> Re:
        raise NotImplementedError


class Lazy(Deferred):
    __slots__ = ("write",)

    def __init__(self, nullable: bool, write: Callable[[], Re]) -> None:
        super().__init__(nullable)
        self.write = write  # type: ignore[method-assign]


_interned: weakref.WeakValueDictionary[object, Re] = weakref.WeakValueDictionary()


def _make(op: int, parts: tuple[Re, ...] = (), data: Any = None) -> Re:
    # Keyed by id: a key that held the parts would keep every loop of derivatives alive for ever.
    key = op, (frozenset if op in (Op.ALT, Op.AND) else tuple)(map(id, parts)), data
    found = _interned.get(key)
    if found is None:
        found = _interned[key] = Re(op, parts, data)
    return found


EMPTY = _make(Op.EMPTY)
NOTHING = _make(Op.CHARS, data=())
ANY_CHAR = _make(Op.CHARS, data=SCALARS)
ANYTHING = _make(Op.REPEAT, (ANY_CHAR,), (0, None))


def merge(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        elif start < end:
            result.append((start, end))
    return tuple(result)


def invert(ranges: Iterable[tuple[int, int]]) -> Ranges:
    bounds = [0, *itertools.chain.from_iterable(merge([*ranges, (0xD800, 0xE000)])), END]
    return merge(zip(bounds[::2], bounds[1::2], strict=True))


def overlap(a: Ranges, b: Ranges) -> Ranges:
    return invert(invert(a) + invert(b))


def ranges_of(text: str) -> Ranges:
    return merge((ord(char), ord(char) + 1) for char in text)


def chars(ranges: Ranges) -> Re:
    if any(start < 0xE000 and end > 0xD800 for start, end in ranges):
        ranges = overlap(ranges, SCALARS)
    return _make(Op.CHARS, data=ranges)


def literal(text: str) -> Re:
    return cat(*map(_character, text))


@remember(MOST)
def _character(char: str) -> Re:
    return chars(((ord(char), ord(char) + 1),))


def cat(*parts: Re) -> Re:
    """Nested to the right, so that a derivative shares the tail."""
    if NOTHING in parts:
        return NOTHING
    result = EMPTY
    for part in reversed(parts):
        if result is EMPTY:
            result = part
        elif part is not EMPTY:
            for item in reversed(sequence(part)) if part.op == Op.CAT else (part,):
                if (found := _interned.get(key := (id(item), id(result)))) is None:
                    found = _interned[key] = Re(Op.CAT, (item, result), None)
                result = found
    return result


def sequence(expression: Re) -> list[Re]:
    items = []
    while expression.op == Op.CAT:
        head, expression = expression.parts
        items.append(head)
    return [*items, expression]


def alt(*parts: Re) -> Re:
    flat = _flatten(Op.ALT, parts, without=NOTHING)
    if ANYTHING in flat:
        return ANYTHING
    return _make(Op.ALT, flat) if len(flat) > 1 else flat[0] if flat else NOTHING


def both(*parts: Re) -> Re:
    flat = _flatten(Op.AND, parts, without=ANYTHING)
    if NOTHING in flat or any(part.op == Op.NOT and part.parts[0] in flat for part in flat):
        return NOTHING
    if EMPTY in flat:
        return EMPTY if all(part.nullable for part in flat) else NOTHING
    return _make(Op.AND, flat) if len(flat) > 1 else flat[0] if flat else ANYTHING


def other_than(part: Re) -> Re:
    if part is NOTHING or part is ANYTHING:
        return ANYTHING if part is NOTHING else NOTHING
    return part.parts[0] if part.op == Op.NOT else _make(Op.NOT, (part,))


def repeat(part: Re, low: int = 0, high: int | None = None) -> Re:
    if high is not None and high < low:
        return NOTHING
    if high == 0 or part is EMPTY or part is NOTHING:
        return NOTHING if low and part is NOTHING else EMPTY
    return part if low == high == 1 else _make(Op.REPEAT, (part,), (low, high))


def not_empty(part: Re) -> Re:
    if not part.nullable:
        return part
    call = Call(nullable=False)
    call.body = part
    return call


def after_first(repetition: Re) -> Re:
    """What remains of a repetition once its first item has matched."""
    (low, high), [part] = repetition.data, repetition.parts
    return repeat(part, 0 if part.nullable else max(0, low - 1), high and high - 1)


def optional(part: Re) -> Re:
    return repeat(part, 0, 1)


def terminal(part: Re, mark: object = None) -> Re:
    """The same texts, as one terminal of a grammar. Its derivatives keep the mark."""
    return part if part is EMPTY or part is NOTHING else _make(Op.TERMINAL, (part,), mark)


def build(op: int, parts: list[Re], data: Any) -> Re:
    match op:
        case Op.CHARS:
            return chars(data)
        case Op.REPEAT:
            return repeat(parts[0], *data)
        case Op.NOT:
            return other_than(parts[0])
        case Op.TERMINAL:
            return terminal(parts[0], data)
    return (alt if op == Op.ALT else both if op == Op.AND else cat)(*parts)


def substitute(language: Re, spell: Callable[[Ranges], Re], done: dict[Re, Re]) -> Re:
    """The same texts, with each character written as `spell` says. `done` holds earlier results."""
    if language not in done:
        if language.op == Op.CHARS:
            result = spell(language.data)
        else:
            inner = sequence(language) if language.op == Op.CAT else language.parts
            result = build(language.op, [substitute(p, spell, done) for p in inner], language.data)
            if language.op == Op.NOT:
                result = both(substitute(ANYTHING, spell, done), result)
        done[language] = result
    return done[language]


def with_length(language: Re, low: int, high: int | None) -> Re:
    if low <= language.shortest and (high is None or language.longest <= high):
        return language
    if language.op == Op.REPEAT and language.parts[0].op == Op.CHARS:
        least, most = language.data
        highs = [bound for bound in (high, most) if bound is not None]
        return repeat(language.parts[0], max(low, least), min(highs, default=None))
    return both(language, repeat(ANY_CHAR, low, high))


def is_empty(language: Re) -> bool:
    """Searches the automaton, nearest to an end first. Raises TooComplex."""
    if language.plain:
        return language is NOTHING
    order = itertools.count()
    seen, frontier = {language}, [(0, 0, language)]
    while frontier:
        state = heapq.heappop(frontier)[2]
        if state.nullable or (state.plain and state is not NOTHING):
            return False
        for _, following in state.steps:
            if following not in seen and following.shortest <= following.longest:
                seen.add(following)
                heapq.heappush(frontier, (following.shortest, -next(order), following))
        if len(seen) > _MAX_SEARCH:
            raise TooComplex
    return True


def automaton(language: Re, max_states: int) -> dict[Re, dict[Re, Ranges]]:
    """The states from which an end can be reached, with their edges. Raises TooComplex."""
    states: dict[Re, dict[Re, Ranges]] = {}
    sources: dict[Re, list[Re]] = {}
    stack = [language]
    while stack:
        state = stack.pop()
        if state not in states:
            states[state] = state.edges()
            for target in states[state]:
                sources.setdefault(target, []).append(state)
                stack.append(target)
            if len(states) > max_states:
                raise TooComplex
    stack = [state for state in states if state.nullable]
    live = set(stack)
    while stack:
        new = set(sources.get(stack.pop(), ())) - live
        live |= new
        stack += new
    return {
        state: {target: ranges for target, ranges in edges.items() if target in live}
        for state, edges in states.items()
        if state in live
    }


def _flatten(op: int, parts: Iterable[Re], without: Re) -> tuple[Re, ...]:
    flat = (item for part in parts for item in (part.parts if part.op == op else (part,)))
    return tuple(dict.fromkeys(item for item in flat if item is not without))


def _derive(expression: Re) -> Steps:
    if isinstance(expression, Call):
        return expression.expand().steps
    parts = expression.parts
    match expression.op:
        case Op.EMPTY:
            return ((0, NOTHING),)
        case Op.CHARS:
            steps = {0: NOTHING}
            for start, end in expression.data:
                steps |= {start: EMPTY, end: NOTHING}
            return tuple(step for step in steps.items() if step[0] < END)
        case Op.CAT if parts[0].nullable:
            return _combine(lambda head, tail: alt(cat(head, parts[1]), tail), parts)
        case Op.CAT if parts[0].op == Op.CHARS:
            return tuple([(code, parts[1] if s is EMPTY else s) for code, s in parts[0].steps])
        case Op.CAT:
            return _combine(lambda head: cat(head, parts[1]), parts[:1])
        case Op.REPEAT:
            rest = after_first(expression)
            return _combine(lambda head: cat(head, rest), parts)
        case Op.TERMINAL:
            return _combine(lambda inner: terminal(inner, expression.data), parts)
        case Op.NOT:
            return _combine(
                lambda inner, char: NOTHING if char is NOTHING else other_than(inner),
                (parts[0], ANY_CHAR),
            )
    return _combine(alt if expression.op == Op.ALT else both, parts)


def _combine(join: Callable[..., Re], parts: tuple[Re, ...]) -> Steps:
    changes: dict[int, list[tuple[int, Re]]] = {}
    for index, part in enumerate(parts):
        for start, state in part.steps:
            changes.setdefault(start, []).append((index, state))
    current = [NOTHING] * len(parts)
    joined: dict[tuple[Re, ...], Re] = {}
    steps: list[tuple[int, Re]] = []
    for start in sorted(changes):
        for index, state in changes[start]:
            current[index] = state
        key = tuple(current)
        if key not in joined:
            joined[key] = join(*key)
        if not steps or steps[-1][1] is not joined[key]:
            steps.append((start, joined[key]))
    return tuple(steps)
