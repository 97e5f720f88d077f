"""Following a text through a grammar, as the terminals that are being read.

State ids, token budgets and distinct items all use this one follower. A step costs only the
derivatives of terminals, which all grammars share. Rules are read when they are first reached. They
need not know whether they are nullable, and may start with themselves.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from maskd._memo import MOST, SOME, remember
from maskd.automaton.calls import Callers, Loosened
from maskd.automaton.memories import key_end, with_head
from maskd.grammar import keys
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re

# What is left of a terminal, and what follows it. A terminal with a `Mark` keeps its wrapper.
Item = tuple[Re, Re]
# Equal states are equal tuples. The empty one is that of a rejected text.
State = tuple[Item, ...]

# What `step_without_key` gives where the answer depends on a key that it does not know.
UNSURE: State = ((a.NOTHING, a.NOTHING),)

_MAX_FORCED_BYTES = 1 << 14
# The spellings of one key cannot go on with this many different bytes.
_MANY_BYTES = 8


class Fronts(NamedTuple):
    # Those that may take the next byte.
    items: State
    can_end: bool


def start(root: Re) -> State:
    return ((a.EMPTY, root),)


def state_of(items: Iterable[Item]) -> State:
    """One item for each terminal, but a free key keeps the tail that records its bytes."""
    live = [item for item in items if item[0] is not a.NOTHING]
    if len(live) < 2:
        return tuple(live)
    if len({rest for rest, _ in live}) < len(live):
        kept, tails = {}, defaultdict(list)
        for rest, tail in live:
            if key_end(tail):
                kept[rest, tail] = True
            else:
                tails[rest].append(tail)
        live = [*kept, *[(rest, a.alt(*alike)) for rest, alike in tails.items()]]
    return tuple(sorted(live, key=_place))


def fronts(state: State, loose: bool = False) -> Fronts:
    if len(state) == 1:
        rest, tail = state[0]
        if not rest.nullable:
            return Fronts(state, False)
        if rest is a.EMPTY:
            return _expand(tail, loose)
    found, can_end = [item for item in state if item[0] is not a.EMPTY], False
    for rest, tail in state:
        if rest.nullable:
            more = _expand(tail, loose)
            found += more.items
            can_end |= more.can_end
    return Fronts(tuple(found), can_end)


def step(state: State, byte: int) -> State:
    found = []
    for rest, tail in fronts(state).items:
        if (left := rest.after(byte)) is not a.NOTHING:
            end = key_end(tail)
            found.append((left, with_head(end.noting(byte), tail) if end else tail))
    return state_of(found)


def after(state: State, text: bytes) -> State:
    return reduce(step, text, state)


def step_loosely(state: State, byte: int) -> State:
    return state_of([(rest.after(byte), tail) for rest, tail in fronts(state, True).items])


def step_without_key(state: State, byte: int) -> State:
    """As `step`, for a state that has forgotten the bytes of the key being written."""
    if state is UNSURE:
        return UNSURE
    found = []
    for rest, tail in fronts(state).items:
        if (left := rest.after(byte)) is not a.NOTHING:
            if follows_unknown_key(tail) and len(_next_bytes(left)) < _MANY_BYTES:
                return UNSURE
            found.append((left, tail))
    return state_of(found)


def steps(state: State) -> list[tuple[int, State]]:
    """From each byte up to the next entry's, the state after it. No key's bytes are recorded."""
    items, changes = fronts(state).items, defaultdict[int, list[tuple[int, Re]]](list)
    for index, (rest, _) in enumerate(items):
        for byte, left in rest.steps:
            changes[byte].append((index, left))
    live, found = dict[int, Item](), []
    for byte in sorted(byte for byte in changes if byte < 256):
        for index, left in changes[byte]:
            if left is a.NOTHING:
                live.pop(index, None)
            else:
                live[index] = left, items[index][1]
        found.append((byte, state_of(live.values())))
    return found


def without_text(state: State) -> State:
    """The state, but for the bytes of any key that is being written."""
    if not any(key_end(tail) for _, tail in state):
        return state
    return state_of(
        (rest, with_head(end.blank, tail) if (end := key_end(tail)) else tail)
        for rest, tail in state
    )


def is_live(state: State) -> bool:
    return any(keys.is_live(rest) for rest, _ in state)


def forced(state: State) -> bytes:
    """Bytes that every continuation starts with, whatever the key being written is."""
    text, state = bytearray(), without_text(state)
    while len(text) < _MAX_FORCED_BYTES:
        items, can_end = fronts(state)
        following = set[int]()
        for rest, tail in items:
            following.update(_next_bytes(rest))
            if len(following) > 1 or follows_unknown_key(tail):
                return bytes(text)
        if can_end or not following:
            break
        text.append(byte := following.pop())
        state = step_without_key(state, byte)
    return bytes(text)


def follows_unknown_key(tail: Re) -> bool:
    """Whether the terminal before it is a free key, and must differ from one that is not known."""
    return bool((end := key_end(tail)) and end.memory.unknown)


@remember(MOST)
def first_bytes(rest: Re) -> frozenset[int]:
    return _bytes_in(tuple(bounds for ranges in rest.edges().values() for bounds in ranges))


@remember(SOME)
def first_bytes_of(tail: Re, loose: bool = False) -> frozenset[int]:
    return frozenset().union(*[first_bytes(rest) for rest, _ in _expand(tail, loose).items])


@remember(MOST)
def _bytes_in(ranges: a.Ranges) -> frozenset[int]:
    return frozenset(byte for start, end in ranges for byte in range(start, min(end, 256)))


@remember(MOST)
def _next_bytes(rest: Re) -> list[int]:
    """Enough of them to tell whether there are none, one, a few or many."""
    tried = first_bytes(rest.base if isinstance(rest, keys.Unseen) else rest)
    return list(itertools.islice((b for b in tried if keys.is_live(rest.after(b))), _MANY_BYTES))


def _expand(state: Re, loose: bool) -> Fronts:
    exact, meets_loose_rule = _explore(state, False)
    return _explore(state, True)[0] if loose and meets_loose_rule else exact


# Each result is as large as an object, and every garbage collection walks them.
@remember(2 * SOME)
def _explore(state: Re, loose: bool) -> tuple[Fronts, bool]:
    found, stack, met, meets_loose_rule = [], [state], set(), False
    called, shared, returned = set[Re](), dict[Re, Callers](), set[Re]()
    while stack:
        if (state := stack.pop()) in met:
            continue
        met.add(state)
        head, tail = _split(state)
        if head.op == Op.TERMINAL:
            found.append((head if head.data else head.parts[0], tail))
            stack += [tail] * head.nullable
        elif head.op == Op.ALT:
            stack += [a.cat(option, tail) for option in _factored(head.parts)]
        elif head.op == Op.REPEAT:
            stack += [tail] * (not head.data[0])
            stack.append(a.cat(head.parts[0], a.after_first(head), tail))
        elif isinstance(head, Loosened):
            meets_loose_rule = True
            stack.append(a.cat(head.loose if loose else head.exact, tail))
        elif isinstance(head, Callers):
            returned.add(head)
            stack += head.tails
        elif isinstance(head, a.Call) and head not in called:
            called.add(head)
            stack.append(a.cat(head.expand(), tail))
        elif isinstance(head, a.Call):
            # All later calls share one expansion, which is what ends left recursion.
            callers = shared.setdefault(head, Callers())
            callers.tails.append(tail)
            stack += [a.cat(head.expand(), callers), *[tail] * (callers in returned)]
    return Fronts(state_of(found), a.EMPTY in met), meets_loose_rule


def _factored(options: Iterable[Re]) -> list[Re]:
    """Options that call the same rule share the call. Nested ones would otherwise multiply."""
    kept, tails = [], defaultdict(list)
    for option in options:
        head, tail = _split(option)
        if head.op == Op.CALL:
            tails[head].append(tail)
        else:
            kept.append(option)
    return kept + [a.cat(head, a.alt(*alike)) for head, alike in tails.items()]


def _split(state: Re) -> Item:
    return (state.parts[0], state.parts[1]) if state.op == Op.CAT else (state, a.EMPTY)


def _place(item: Item) -> tuple[int, int]:
    return id(item[0]), id(item[1])
