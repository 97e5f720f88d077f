"""The shortest text of a language over bytes.

Ties go to the alphabetically first. What remains of a shortest text is then the shortest text of
what remains, so an ending that fits a budget still fits after its first token.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterable

from maskd._memo import MANY, remember
from maskd.grammar.regular import algebra
from maskd.grammar.regular.algebra import Op, Re

MAX_BYTES = 1 << 20
# Stands in an ending for a byte that is not known yet, and so takes a token. UTF-8 never has it.
RESERVED = b"\xff"

_MAX_SEARCH = 20_000
_MAX_STATES = 1000


def joined(texts: Iterable[bytes | None]) -> bytes | None:
    result = bytearray()
    for text in texts:
        if text is None or len(result) + len(text) > MAX_BYTES:
            return None
        result += text
    return bytes(result)


def repeated(text: bytes | None, times: int) -> bytes | None:
    if times == 0:
        return b""
    return None if text is None or len(text) * times > MAX_BYTES else text * times


def _least(texts: Iterable[bytes | None]) -> bytes | None:
    found = (text for text in texts if text is not None)
    return min(found, key=lambda text: (len(text), text), default=None)


class Shortest(dict[Re, bytes | None]):
    """None where there is no text, or it is too long or too hard to find."""

    def __missing__(self, language: Re) -> bytes | None:
        text = self[language] = b"" if language.nullable else self._find(language)
        return text

    def length(self, language: Re) -> float:
        text = self[language]
        return math.inf if text is None else len(text)

    def of_items(self, items: Iterable[tuple[Re, Re]]) -> bytes | None:
        """The shortest ending of a follower's state."""
        return _least(joined((self[rest], self[tail])) for rest, tail in items)

    def _find(self, language: Re) -> bytes | None:
        match language.op:
            case Op.CHARS:
                return bytes([language.data[0][0]]) if language.data else None
            case Op.CAT:
                return joined(self[item] for item in algebra.sequence(language))
            case Op.ALT:
                return _least(self[part] for part in language.parts)
            case Op.REPEAT:
                return repeated(self[language.parts[0]], language.data[0])
            case Op.TERMINAL:
                return self[language.parts[0]]
            case Op.CALL if ending := getattr(language, "ending", None):
                return ending(self.__getitem__)  # type: ignore[no-any-return]
        return self._search(language)

    def _search(self, language: Re) -> bytes | None:
        """A*, for intersections and complements, whose lengths are only bounded."""
        order, seen = itertools.count(), set[Re]()
        frontier = [(0, b"", 0, language)]
        while frontier and len(seen) < _MAX_SEARCH:
            _, text, _, state = heapq.heappop(frontier)
            if state.nullable:
                self._remember(language, text)
                return text
            if state in seen:
                continue
            seen.add(state)
            ways = [(bytes([ranges[0][0]]), to) for to, ranges in state.edges().items()]
            for byte, target in ways:
                if target.plain or target in self:
                    if (rest := self[target]) is None:
                        continue
                    byte, target = byte + rest, algebra.EMPTY
                if target not in seen and target.shortest <= target.longest:
                    length = len(text) + len(byte) + target.shortest
                    heapq.heappush(frontier, (length, text + byte, next(order), target))
        return None

    def _remember(self, state: Re, text: bytes) -> None:
        for index, byte in enumerate(text):
            if state.plain or state in self:
                return
            self[state], state = text[index:], state.after(byte)


class LongestEnding(dict[Re, float]):
    """A bound on the bytes of the shortest ending, from any point within a language."""

    def __init__(self, shortest: Shortest) -> None:
        self._least = shortest.length

    def __missing__(self, language: Re) -> float:
        bound = self[language] = self._measure(language)
        return bound

    def _measure(self, language: Re) -> float:
        match language.op:
            case Op.CAT:
                most = after = 0.0
                for item in reversed(algebra.sequence(language)):
                    most, after = max(most, self[item] + after), after + self._least(item)
                return most
            case Op.ALT | Op.TERMINAL:
                return max(self[part] for part in language.parts)
            case Op.REPEAT:
                more, [part] = language.data[0] - 1, language.parts
                return self[part] + (more * self._least(part) if more > 0 else 0)
        return language.longest


@remember(MANY)
def farthest_end(language: Re) -> float:
    """The most characters that a shortest ending has. Infinite if there are too many states."""
    try:
        states = algebra.automaton(language, _MAX_STATES)
    except algebra.TooComplex:
        return math.inf
    sources: dict[Re, list[Re]] = {state: [] for state in states}
    for state, edges in states.items():
        for target in edges:
            sources[target].append(state)
    distances = {state: 0 for state in states if state.nullable}
    queue = deque(distances)
    while queue:
        for source in sources[state := queue.popleft()]:
            if source not in distances:
                distances[source] = distances[state] + 1
                queue.append(source)
    return max(distances.values(), default=0)
