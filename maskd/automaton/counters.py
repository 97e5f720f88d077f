"""Keeping a length limit from multiplying states.

Far from its limit, a string behaves as if it had none. So the limit is dropped from the state,
which gets a *slack* instead: the bytes that may still be written before the limit can matter.
"""

import math

from maskd.automaton import follower
from maskd.automaton.follower import State
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import strings, utf8
from maskd.grammar.regular.algebra import Op, Re
from maskd.grammar.regular.shortest import LongestEnding, Shortest, farthest_end
from maskd.grammar.symbols import marked, unmarked

_MIN_SLACK = 32
_MAX_SLACK = 1 << 30
# Slacks are rounded down to this many binary digits, so that near counts share a state.
_SLACK_DIGITS = 3
_ANY_CHARACTER = {utf8.encode(c, {}) for c in (a.ANY_CHAR, a.alt(*strings.spellings(a.SCALARS)))}


class Counters:
    def __init__(self, longest_token: int) -> None:
        self._longest_token = longest_token
        self._endings = LongestEnding(Shortest())
        self._relaxed: dict[Re, Re] = {}

    def relax(self, state: State) -> State:
        """The state without those limits of its current terminals that no token can reach."""
        return follower.state_of((self._relax(rest), tail) for rest, tail in state)

    def _relax(self, rest: Re) -> Re:
        if rest not in self._relaxed:
            self._relaxed[rest] = self._relax_terminal(rest)
        return self._relaxed[rest]

    def _relax_terminal(self, rest: Re) -> Re:
        language, mark = unmarked(rest)
        relaxed, room = self._without_limit(language)
        if (room := min(room - self._longest_token, _MAX_SLACK)) < _MIN_SLACK:
            return rest
        dropped = int(room).bit_length() - _SLACK_DIGITS
        slack = min(int(room) >> dropped << dropped, mark.slack or _MAX_SLACK)
        return marked(relaxed, mark._replace(slack=slack))

    def _without_limit(self, language: Re) -> tuple[Re, float]:
        """Drops the limit.

        Also returns for how many bytes the two languages allow the same texts.
        """
        if language.plain:
            return _without_repeat_limit(language)[:2]
        if language.op == Op.CAT and language.parts[0].op == Op.AND:
            head, room = self._without_limit(language.parts[0])
            return a.cat(head, language.parts[1]), room
        for counter in language.parts if language.op == Op.AND else ():
            relaxed, limit, item = _without_repeat_limit(counter)
            if item in _ANY_CHARACTER:
                # Whatever has been begun, the pattern must be able to end within the limit.
                pattern = a.both(*[part for part in language.parts if part is not counter])
                ending = self._endings[pattern] if pattern.plain else farthest_end(pattern)
                return a.both(pattern, relaxed), limit - ending
        return language, 0


def slack_of(state: State) -> float:
    """Infinite for a state that was not relaxed."""
    return min((unmarked(rest)[1].slack or math.inf for rest, _ in state), default=math.inf)


def _without_repeat_limit(language: Re) -> tuple[Re, float, Re]:
    """Drops the highest limit of a sequence. Also returns that limit, and what it counted."""
    items = a.sequence(language)
    limits = [(i.data[1] or 0) if i.op == Op.REPEAT and not i.data[0] else 0 for i in items]
    if not (limit := max(limits)):
        return language, 0, a.NOTHING
    place = limits.index(limit)
    [counted] = items[place].parts
    return a.cat(*items[:place], a.repeat(counted), *items[place + 1 :]), limit, counted
