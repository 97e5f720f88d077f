"""Following a grammar without building its automaton, as the terminals that are being read.

A step costs only the derivatives of terminals, which all grammars share. Rules need not know
whether they are nullable, and may start with themselves.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from maskd.grammar.automaton import keys
from maskd.grammar.automaton.groups import Group, Memory
from maskd.grammar.automaton.memories import key_end, with_head
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re

# What is left of a terminal, and what follows it.
Thread = tuple[Re, Re]
Threads = tuple[Thread, ...]

# What `guess` gives where the answer depends on a key that it does not know.
UNSURE: Threads = ((a.NOTHING, a.NOTHING),)

_MAX_REMEMBERED = 4096
# Fewer are kept of those that are as large as an object, since each garbage collection walks them.
_MAX_EXPANDED = 512
_MAX_FORCED_BYTES = 1 << 14
# The spellings of one key cannot go on with this many different bytes.
_ROOMY = 8


class Loosened(a.Call):
    """A group that the grammar library reads more loosely than it is meant."""

    __slots__ = ("exact", "loose")

    def __init__(self, group: Callable[[], Group]) -> None:
        super().__init__(nullable=False)
        self.exact = a.Lazy(False, lambda: group().between(Memory()))
        self.loose = a.Lazy(False, lambda: group().loosely())


class _Callers(a.Call):
    """What follows a rule that was called from several places at one point of the text."""

    __slots__ = ("tails",)

    def __init__(self) -> None:
        super().__init__(nullable=False)
        self.tails: list[Re] = []


class Fronts(NamedTuple):
    # Those that may take the next byte.
    threads: Threads
    can_end: bool


def start(root: Re) -> Threads:
    return ((a.EMPTY, root),)


def fronts(threads: Threads, loose: bool = False) -> Fronts:
    if len(threads) == 1:
        rest, tail = threads[0]
        if not rest.nullable:
            return Fronts(threads, False)
        if rest is a.EMPTY:
            return _expand(tail, loose)
    found, can_end = [thread for thread in threads if thread[0] is not a.EMPTY], False
    for rest, tail in threads:
        if rest.nullable:
            more = _expand(tail, loose)
            found += more.threads
            can_end |= more.can_end
    return Fronts(tuple(found), can_end)


def step(threads: Threads, byte: int) -> Threads:
    found = []
    for rest, tail in fronts(threads).threads:
        if (left := rest.after(byte)) is not a.NOTHING:
            end = key_end(tail)
            found.append((left, with_head(end.noting(byte), tail) if end else tail))
    return _merged(found)


def step_loosely(threads: Threads, byte: int) -> Threads:
    moved = ((rest.after(byte), tail) for rest, tail in fronts(threads, True).threads)
    return _merged([thread for thread in moved if thread[0] is not a.NOTHING])


def guess(threads: Threads, byte: int) -> Threads:
    """As `step`, for threads that have forgotten the bytes of the key being written."""
    if threads is UNSURE:
        return UNSURE
    found = []
    for rest, tail in fronts(threads).threads:
        if (left := rest.after(byte)) is not a.NOTHING:
            if follows_unknown_key(tail) and not _is_roomy(left):
                return UNSURE
            found.append((left, tail))
    return _merged(found)


def without_text(threads: Threads) -> Threads:
    return tuple(
        (rest, with_head(end.blank, tail) if (end := key_end(tail)) else tail)
        for rest, tail in threads
    )


def are_live(threads: Threads) -> bool:
    return any(keys.is_live(rest) for rest, _ in threads)


def forced(threads: Threads) -> bytes:
    """Bytes that every continuation starts with, whatever the key being written is."""
    text, threads = bytearray(), without_text(threads)
    while len(text) < _MAX_FORCED_BYTES:
        ways, can_end = fronts(threads)
        following = set[int]()
        for rest, tail in ways:
            following.update(_next_bytes(rest))
            if len(following) > 1 or follows_unknown_key(tail):
                return bytes(text)
        if can_end or not following:
            break
        text.append(byte := following.pop())
        threads = guess(threads, byte)
    return bytes(text)


def follows_unknown_key(tail: Re) -> bool:
    """Whether the terminal before it is a free key, and must differ from one that is not known."""
    return bool((end := key_end(tail)) and end.memory.unknown)


@lru_cache(_MAX_REMEMBERED)
def _next_bytes(rest: Re) -> list[int]:
    """Enough of them to tell whether there are none, one, a few or many."""
    edges = (rest.base if isinstance(rest, keys.Unseen) else rest).edges().values()
    tried = (byte for ranges in edges for bounds in ranges for byte in range(*bounds))
    return list(itertools.islice((b for b in tried if keys.is_live(rest.after(b))), _ROOMY))


def _is_roomy(rest: Re) -> bool:
    return len(_next_bytes(rest)) >= _ROOMY


def _expand(state: Re, loose: bool) -> Fronts:
    exact, meets_loose_rule = _explore(state, False)
    return _explore(state, True)[0] if loose and meets_loose_rule else exact


@lru_cache(_MAX_EXPANDED)
def _explore(state: Re, loose: bool) -> tuple[Fronts, bool]:
    found, stack, met, meets_loose_rule = [], [state], set(), False
    called, shared, returned = set[Re](), dict[Re, _Callers](), set[Re]()
    while stack:
        if (state := stack.pop()) in met:
            continue
        met.add(state)
        head, tail = _split(state)
        if head.op is Op.TERMINAL:
            found.append((head.parts[0], tail))
            stack += [tail] * head.nullable
        elif head.op is Op.ALT:
            stack += [a.cat(option, tail) for option in _factored(head.parts)]
        elif head.op is Op.REPEAT:
            stack += [tail] * (not head.data[0])
            stack.append(a.cat(head.parts[0], a.after_first(head), tail))
        elif isinstance(head, Loosened):
            meets_loose_rule = True
            stack.append(a.cat(head.loose if loose else head.exact, tail))
        elif isinstance(head, _Callers):
            returned.add(head)
            stack += head.tails
        elif isinstance(head, a.Call) and head not in called:
            called.add(head)
            stack.append(a.cat(head.expand(), tail))
        elif isinstance(head, a.Call):
            # All later calls share one expansion, which is what ends left recursion.
            callers = shared.setdefault(head, _Callers())
            callers.tails.append(tail)
            stack += [a.cat(head.expand(), callers), *[tail] * (callers in returned)]
    return Fronts(_merged(found), a.EMPTY in met), meets_loose_rule


def _factored(options: Iterable[Re]) -> list[Re]:
    """Options that call the same rule share the call. Nested ones would otherwise multiply."""
    kept, tails = [], defaultdict(list)
    for option in options:
        head, tail = _split(option)
        if head.op is Op.CALL:
            tails[head].append(tail)
        else:
            kept.append(option)
    return kept + [a.cat(head, a.alt(*alike)) for head, alike in tails.items()]


def _merged(threads: list[Thread]) -> Threads:
    """One thread for each terminal, but a free key keeps the tail that records its bytes."""
    if len(threads) < 2 or len({rest for rest, _ in threads}) == len(threads):
        return tuple(threads)
    kept, tails = {}, defaultdict(list)
    for rest, tail in threads:
        if key_end(tail):
            kept[rest, tail] = True
        else:
            tails[rest].append(tail)
    return (*kept, *[(rest, a.alt(*alike)) for rest, alike in tails.items()])


def _split(state: Re) -> Thread:
    return (state.parts[0], state.parts[1]) if state.op is Op.CAT else (state, a.EMPTY)
