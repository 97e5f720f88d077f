"""A group's named entries as a tree, so that a step among thousands looks at a few."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re
from maskd.grammar.symbols import Mark

_MAX_FLAT = 8

# An entry's index, the fixed bytes that it begins with, and the rest of it.
_Entry = tuple[int, str, Re]


class Branch:
    """The entries that go on with `head`. A leaf is one entry, which then goes on with `rest`."""

    def __init__(self, entries: list[_Entry], length: int, mark: Mark | None) -> None:
        self.bits = sum(1 << index for index, _, _ in entries)
        _, text, rest = entries[0]
        # A character for each byte.
        self.text = text[:length]
        self.head = a.terminal(a.literal(self.text), mark)
        self._mark = mark
        self.rest = rest if len(entries) == 1 and length == len(text) else None
        self._entries = [(index, text[length:], rest) for index, text, rest in entries]

    @cached_property
    def branches(self) -> list[Branch]:
        alone, alike = [], defaultdict(list)
        for entry in self._entries:
            if len(self._entries) <= _MAX_FLAT or len(entry[1]) < 2:
                alone.append(entry)
            else:
                alike[entry[1][0]].append(entry)
        alone += [entries[0] for entries in alike.values() if len(entries) == 1]
        found = [Branch([entry], len(entry[1]), self._mark) for entry in alone]
        for entries in alike.values():
            if len(entries) > 1:
                # Each keeps a byte, so that no branch may be empty.
                columns = zip(*[text[:-1] for _, text, _ in entries], strict=False)
                shared = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
                found.append(Branch(entries, shared, self._mark))
        return found

    @cached_property
    def any_entry(self) -> Re:
        """What follows `head` if no entry counts as used."""
        if self.rest is not None:
            return self.rest
        return a.Lazy(False, lambda: a.alt(*[a.cat(b.head, b.any_entry) for b in self.branches]))


def tree(named: Sequence[Re], starts: Sequence[bytes], mark: Mark | None) -> list[Branch]:
    return Branch(entries(named, starts), 0, mark).branches if named else []


def entries(named: Sequence[Re], starts: Sequence[bytes]) -> list[_Entry]:
    return [
        (index, start.decode("latin-1"), entry) if start else (index, *_fixed_start(entry))
        for index, (start, entry) in enumerate(zip(starts, named, strict=True))
    ]


def _fixed_start(entry: Re) -> tuple[str, Re]:
    head, rest = entry.parts if entry.op == Op.CAT else (entry, a.EMPTY)
    items = a.sequence(head.parts[0]) if head.op == Op.TERMINAL else [head]
    ranges: list[a.Ranges] = [item.data if item.op == Op.CHARS else () for item in items]
    if all(len(each) == 1 and each[0][1] - each[0][0] == 1 for each in ranges):
        return "".join(chr(each[0][0]) for each in ranges), rest
    return "", entry
