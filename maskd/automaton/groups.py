"""The states inside a `cfg.Unordered`, each made when it is first reached.

A state holds the entries that have been used. While a free key is being written, the state holds
its bytes too, but only `follower.step` adds to them. `follower.steps` does
not, so that the tokens of a vocabulary lead to few states. It counts that key as *unknown*.
"""

from __future__ import annotations

import enum
import heapq
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from maskd.automaton import branches, order
from maskd.automaton.branches import Branch
from maskd.grammar import cfg, keys
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import shortest
from maskd.grammar.regular.algebra import Re
from maskd.grammar.symbols import Mark

S = TypeVar("S", bound="Inside")
TextOf = Callable[[Re], bytes | None]


class Forgets(enum.IntEnum):
    """Which keys a reading lets repeat, for a client that keeps them distinct by itself."""

    NOTHING = 0
    FREE_KEYS = 1
    OPTIONAL_KEYS_TOO = 2


class Memory(NamedTuple):
    # A bit for each named entry.
    used: int = 0
    seen: keys.Seen = keys.NONE_SEEN
    unknown: int = 0

    @property
    def free(self) -> int:
        return self.seen.count + self.unknown

    @property
    def entries(self) -> int:
        return self.used.bit_count() + self.free


class Texts(NamedTuple):
    """The shortest texts of a group's parts.

    `around` has those of free entries, without the key.
    """

    separator: bytes | None
    named: list[bytes | None]
    around: list[bytes | None]
    supply: keys.Supply

    def ending(self, counts: cfg.Counts, memory: Memory) -> bytes | None:
        """The required entries and the cheapest others, as alphabetically early as they can be."""
        needed = self._unused(range(counts.required), memory)
        if self.separator is None or len(needed) < counts.missing(memory.used):
            return None
        others: dict[int, bytes] = {}
        if (more := counts.low - memory.entries - len(needed)) > 0:
            first = 0 if counts.gates is None else order.passed(counts, memory.used, memory.free)
            others = self._unused(range(counts.required + first, counts.named), memory)
            reserves = itertools.islice(self.reserves(memory.free), more)
            others |= enumerate(reserves, counts.named)
            if len(others) < more:
                return None
        if counts.gates is None:
            cheapest = sorted(others.values(), key=lambda text: (len(text), text))[:more]
            firsts = needed.values() if counts.in_order else sorted(needed.values())
            chosen = list(heapq.merge(firsts, sorted(cheapest)))
        else:
            chosen = order.cheapest(counts, needed, others, more)
        text = shortest.joined(self.separator + entry for entry in chosen)
        text = text and text[0 if memory.entries else len(self.separator) :]
        return text and shortest.RESERVED * len(text) if more > 0 and self.around else text

    def _unused(self, among: range, memory: Memory) -> dict[int, bytes]:
        return {n: text for n in among if (text := self.named[n]) and not memory.used >> n & 1}

    def reserves(self, used: int) -> Iterator[bytes]:
        """Room for each further free entry, whichever keys the earlier ones had."""
        if self.around and None not in self.around:
            most = max(len(text or b"") for text in self.around)
            while (length := self.supply.length(used)) is not None:
                yield shortest.RESERVED * (length + most)
                used += 1


class Group:
    """`parts` are the separator, the named entries, and the three parts of each free one.

    `starts` are the bytes, if any, that were left off the front of each named entry, and `mark`
    is that of their terminals.
    """

    def __init__(
        self,
        counts: cfg.Counts,
        parts: Sequence[Re],
        forgets: Forgets,
        starts: Sequence[bytes],
        mark: Mark | None,
    ) -> None:
        self.counts, self.mark = counts, mark
        self.forgets_optional = forgets is Forgets.OPTIONAL_KEYS_TOO and counts.is_forgettable
        self.forgets = self.forgets_optional or (bool(forgets) and counts.has_endless_keys)
        self.separator, self.named = parts[0], parts[1 : 1 + counts.named]
        rest = parts[1 + counts.named :]
        self.free = [(rest[n], rest[n + 1].parts[0], rest[n + 2]) for n in range(0, len(rest), 3)]
        self._starts = starts
        self.branches = branches.tree(self.named, starts, mark)
        self._states = weakref.WeakValueDictionary[object, Any]()
        self._texts: Texts | None = None

    @cached_property
    def supply(self) -> keys.Supply:
        return keys.supply(a.alt(*[key for _, key, _ in self.free]))

    def state(self, kind: type[S], memory: Memory, *rest: object) -> S:
        """Equal states are the same object, as equal expressions are."""
        key = kind, memory, *rest
        state: S | None = self._states.get(key)
        if state is None:
            state = self._states[key] = kind(self, memory, *rest)  # type: ignore[arg-type]
        return state

    def between(self, memory: Memory) -> Between:
        return self.state(Between, memory)

    def using(self, memory: Memory, leaf: Branch) -> Memory:
        counts, used = self.counts, memory.used | leaf.bits
        if self.forgets_optional:
            # All that is left to know of the others is whether there was one, for the separator.
            used &= (1 << counts.required) - 1
            return Memory(used, unknown=int(not used))
        return memory._replace(used=used if counts.gates is None else order.canonical(counts, used))

    @cached_property
    def names(self) -> list[bytes]:
        return [text.encode("latin-1") for _, text, _ in branches.entries(self.named, self._starts)]

    def choice(self, among: list[Branch], memory: Memory) -> list[Re]:
        """The branches with an entry that may come next."""
        wanted = self.wanted(memory)
        return [a.cat(b.head, self._after_head(b, memory)) for b in among if b.bits & wanted]

    def wanted(self, memory: Memory) -> int:
        """A bit for each named entry that may come next."""
        bits = self.counts.unused(memory.used)
        if not self.has_room(memory):
            bits &= (1 << self.counts.required) - 1
        if self.counts.gates is not None:
            bits &= 0 if memory.free else order.coming(self.counts, memory.used, self._spare)
        return bits

    def takes_free_entry(self, memory: Memory) -> bool:
        if not (self.free and self.has_room(memory)) or self.supply.length(memory.free) is None:
            return False
        # In a fixed order, no named entry can follow it.
        enough = memory.used.bit_count() + self._spare >= self.counts.low
        return self.counts.gates is None or (enough and not self.missing(memory))

    @cached_property
    def _spare(self) -> int:
        """How many free entries can count towards the minimum of a fixed order."""
        lacking = self.counts.low - self.counts.required
        return (
            self.supply.count(lacking)
            if self.free and lacking and self.counts.gates is not None
            else 0
        )

    def _after_head(self, branch: Branch, memory: Memory) -> Re:
        if branch.rest is not None and branch.rest.nullable:
            return a.cat(branch.rest, self.between(self.using(memory, branch)))
        return self.state(_Named, memory, branch)

    def loosely(self) -> Re:
        """The group's loose reading: any entries, made of the same terminals."""
        named = [a.cat(branch.head, branch.any_entry) for branch in self.branches]
        entry = a.alt(*named, *[a.cat(b, a.terminal(key), after) for b, key, after in self.free])
        return a.cat(entry, a.repeat(a.cat(self.separator, entry)))

    def has_room(self, memory: Memory) -> bool:
        """Whether an entry that is not required still fits."""
        return self.counts.high is None or memory.entries + self.missing(memory) < self.counts.high

    def missing(self, memory: Memory) -> int:
        """How many required entries are missing."""
        return self.counts.missing(memory.used)

    def texts(self, text_of: TextOf) -> Texts:
        if self._texts is None:
            around = [text_of(a.cat(before, after)) for before, _, after in self.free]
            whole = zip(self._starts, map(text_of, self.named), strict=True)
            named = list(map(shortest.joined, whole))
            self._texts = Texts(text_of(self.separator), named, around, self.supply)
        return self._texts


class Inside(a.Deferred):
    __slots__ = ("group", "memory")

    def __init__(self, group: Group, memory: Memory, nullable: bool = False) -> None:
        super().__init__(nullable)
        self.group, self.memory = group, memory

    def having(self, memory: Memory) -> Re:
        return self.group.state(type(self), memory)


class Between(Inside):
    """Before the first entry, or after one."""

    __slots__ = ()

    def __init__(self, group: Group, memory: Memory) -> None:
        can_end = memory.entries >= group.counts.low and not group.missing(memory)
        super().__init__(group, memory, can_end)

    def expand(self) -> Re:
        """Not kept, or a grammar's start would hold on to every state that was ever reached."""
        group, memory = self.group, self.memory
        entries = group.choice(group.branches, memory)
        if group.takes_free_entry(memory):
            entries.append(group.state(_FreeEntry, memory))
        following = a.cat(group.separator if memory.entries else a.EMPTY, a.alt(*entries))
        return a.alt(following, a.EMPTY) if self.nullable else following

    def ending(self, text_of: TextOf) -> bytes | None:
        return self.group.texts(text_of).ending(self.group.counts, self.memory)


class _Named(Inside):
    """After a branch's head. Most entries are never taken, and this is all that they cost."""

    __slots__ = ("branch",)

    def __init__(self, group: Group, memory: Memory, branch: Branch) -> None:
        super().__init__(group, memory)
        self.branch = branch

    def write(self) -> Re:
        branch = self.branch
        if branch.rest is None:
            return a.alt(*self.group.choice(branch.branches, self.memory))
        return a.cat(branch.rest, self.group.between(self.group.using(self.memory, branch)))

    def ending(self, text_of: TextOf) -> bytes | None:
        return text_of(self.expand())

    def having(self, memory: Memory) -> Re:
        return self.group.state(_Named, memory, self.branch)


def fork_at(state: Re) -> tuple[Branch, int] | None:
    """If the state is where named entries part: their branch, and those that may come next."""
    head = state.parts[0] if state.op == a.Op.CAT else state
    if isinstance(head, _Named) and head.branch.rest is None:
        return head.branch, head.group.wanted(head.memory)
    return None


def forgotten_names(tail: Re) -> list[bytes] | None:
    """The keys that the terminal before this tail may be part of, if all may have been written."""
    head = tail.parts[0] if tail.op == a.Op.CAT else tail
    if not isinstance(head, _Named) or not head.group.forgets_optional or head.group.free:
        return None
    bits = head.branch.bits & head.group.wanted(head.memory)
    if bits & (1 << head.group.counts.required) - 1:
        return None
    return [name for number, name in enumerate(head.group.names) if bits >> number & 1]


class _FreeEntry(Inside):
    __slots__ = ()

    def write(self) -> Re:
        group, memory = self.group, self.memory
        if group.forgets:
            entries = [a.cat(before, a.terminal(key), after) for before, key, after in group.free]
            return a.cat(a.alt(*entries), self._following())
        seen = memory.seen.spellings()
        entries = [
            a.cat(before, a.terminal(keys.unseen(key, seen)), group.state(KeyEnd, memory, after))
            for before, key, after in group.free
        ]
        return a.alt(*entries)

    def ending(self, text_of: TextOf) -> bytes | None:
        entry = next(self.group.texts(text_of).reserves(self.memory.free), None)
        return shortest.joined([entry, text_of(self._following())])

    def _following(self) -> Between:
        if self.group.forgets_optional:
            return self.group.between(self.memory._replace(unknown=int(not self.memory.used)))
        count = self.memory.unknown + 1
        count = min(count, self.group.counts.low) if self.group.forgets else count
        return self.group.between(self.memory._replace(unknown=count))


class KeyEnd(Inside):
    """Stands right after the terminal of a free key, and holds the bytes written of that."""

    __slots__ = ("_blank", "_rest", "text")

    def __init__(self, group: Group, memory: Memory, rest: Re) -> None:
        super().__init__(group, memory)
        self._rest, self.text = rest, b""
        self._blank: KeyEnd | None = None
        self.nullable = rest.nullable and self._following(b"").nullable

    @property
    def blank(self) -> KeyEnd:
        return self._blank or self

    def having(self, memory: Memory) -> Re:
        return self.group.state(KeyEnd, memory, self._rest)

    def noting(self, byte: int) -> KeyEnd:
        twin = KeyEnd(self.group, self.memory, self._rest)
        twin.text, twin._blank = self.text + bytes([byte]), self.blank
        return twin

    def write(self) -> Re:
        return a.cat(self._rest, self._following(self.text))

    def ending(self, text_of: TextOf) -> bytes | None:
        return text_of(self.blank.expand())

    def _following(self, key: bytes) -> Between:
        used, seen, unknown = self.memory
        if key:
            return self.group.between(Memory(used, seen.adding(key, self.group.supply), unknown))
        return self.group.between(Memory(used, seen, unknown + 1))
