"""Bounding the ending after any one token, without a look at the vocabulary.

What a token may enter is counted in bytes. What lies beyond is counted in tokens, which keeps the
bound close where a long document is still to be written.
"""

import math
from collections.abc import Iterable

from maskd.automaton import memories
from maskd.automaton.calls import Callers, RuleCall
from maskd.automaton.groups import Group, Inside
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re
from maskd.grammar.regular.shortest import LongestEnding, Shortest
from maskd.tokens.spelling import Speller


class Reaches(dict[Re, float]):
    """For each tail, the most tokens that end it from any point that a token may reach in it."""

    def __init__(self, endings: Shortest, terminal_reach: float, speller: Speller) -> None:
        self._endings, self._longest = endings, LongestEnding(endings)
        self._terminal_reach, self._speller = terminal_reach, speller
        self._groups: dict[Group, tuple[float, list[float]]] = {}
        self._counts: dict[Re, float] = {}

    def of_items(self, items: Iterable[tuple[Re, Re]]) -> float:
        reach = 0.0
        for rest, tail in items:
            # A group's own reach covers the rest of a free key.
            if rest is not a.EMPTY and not memories.key_end(tail):
                reach = max(reach, self._of_terminal(rest) + self._count(tail))
            reach = max(reach, self[tail])
        return reach

    def __missing__(self, node: Re) -> float:
        # A tail that leads back to itself has no bound.
        self[node] = math.inf
        reach = self[node] = self._measure(node)
        return reach

    def _measure(self, node: Re) -> float:
        if isinstance(node, RuleCall):
            return node.measure.reach if node.measure else math.inf
        if isinstance(node, Inside):
            return self._in_group(node)
        if isinstance(node, Callers):
            return max(self[tail] for tail in node.tails)
        match node.op:
            case Op.CAT:
                reach = following = 0.0
                for item in reversed(a.sequence(node)):
                    reach = max(reach, self[item] + following)
                    following += self._count(item)
                return reach
            case Op.ALT:
                return max(self[part] for part in node.parts)
            case Op.REPEAT:
                more, [part] = node.data[0] - 1, node.parts
                return self[part] + (more * self._count(part) if more > 0 else 0)
            case Op.TERMINAL:
                return self._of_terminal(node.parts[0])
        return 0

    def _of_terminal(self, language: Re) -> float:
        return self._longest[language] if language.plain else self._terminal_reach

    def _count(self, node: Re) -> float:
        """At least the tokens of its shortest text."""
        if isinstance(node, Inside):
            return self[node]
        if node not in self._counts:
            if node.op == Op.CAT:
                count = sum(self._count(item) + 1 for item in a.sequence(node))
            elif node.op == Op.ALT:
                count = max(map(self._count, node.parts))
            else:
                count = self._tokens(self._endings[node])
            self._counts[node] = count
        return self._counts[node]

    def _in_group(self, place: Inside) -> float:
        """The rest of any one entry, and then the required ones that are missing."""
        group, memory = place.group, place.memory
        if group.counts.low > max(1, group.counts.required) and memory.entries < group.counts.low:
            return math.inf
        if group not in self._groups:
            self._groups[group] = self._measure_group(group)
        entry, required = self._groups[group]
        return entry + sum(n for bit, n in enumerate(required) if not memory.used >> bit & 1)

    def _measure_group(self, group: Group) -> tuple[float, list[float]]:
        texts = group.texts(self._endings.__getitem__)
        separator = texts.separator or b""
        # A named entry's key is counted apart from the rest of it.
        key = max(map(len, group.names), default=0)
        entries = [key + self[entry] for entry in group.named]
        entries += [self[a.cat(before, a.terminal(k), after)] for before, k, after in group.free]
        required = [text and separator + text for text in texts.named[: group.counts.required]]
        longest = max(map(len, filter(None, required)), default=0)
        return self[group.separator] + max(entries) + longest, list(map(self._tokens, required))

    def _tokens(self, text: bytes | None) -> float:
        return math.inf if text is None else self._speller.count(text)
