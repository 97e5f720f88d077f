"""What may be learned from a log, so that one user's text never shows to another.

A named tenant has graphs of its own, and its drafts learn structure and listed values. Many users
may share the unnamed tenant, so its drafts learn structure alone. No draft learns a number or
a free string, only the punctuation after one.
"""

from collections.abc import Callable

from maskd._memo import MANY, MOST, remember, remember_method
from maskd.automaton import follower, memories
from maskd.automaton.follower import State
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re
from maskd.grammar.symbols import unmarked
from maskd.tokens.prefixes import Prefixes

_WHITESPACE = frozenset(b" \t\r\n")
_BEFORE_A_VALUE = _WHITESPACE | set(b'"')
_DIGITS = frozenset(b"0123456789")
_QUOTE, _ANY_TEXT = ord('"'), b"aZ0 ."
_MAX_PREFIXES = 2048


class Learnable:
    def __init__(self, prefixes: Prefixes, is_shared: bool, has_structure: bool) -> None:
        self.is_shared, self.has_structure, self._prefixes = is_shared, has_structure, prefixes
        self._steps: dict[State, dict[int, State]] = {}
        self.is_telling = remember_method(self._is_telling, MANY)

    def tokens(
        self, state: State, is_wanted: Callable[[bytes], bool], may_recur: bool
    ) -> list[int]:
        """Those that drafts may learn to follow this state. `may_recur` is about its state id."""
        found: list[int] = []
        reached = [] if self.is_telling(state) else [(b"", state)]
        for text, rest in reached:
            steps = self._steps_from(rest)
            if not text and may_recur and (closed := _after_free_string(state)):
                steps = steps | {_QUOTE: closed}
            for byte, following in steps.items():
                longer = text + bytes([byte])
                if (tokens := self._prefixes.spelling(longer)) is not None and is_wanted(longer):
                    found += tokens
                    reached += [(longer, following)] * (len(reached) < _MAX_PREFIXES)
        return found

    def _is_telling(self, state: State | bytes) -> bool:
        """Whether caching this state alone would tell other users which value was written."""
        if not self.is_shared or isinstance(state, bytes):
            return False
        if not self.has_structure:
            return True
        if any(place.memory.used and not place.group.mark for place in memories.open_groups(state)):
            # It holds which of some listed items a set has.
            return True
        return any(
            not mark.is_structure and _fixed_bytes(language) - _WHITESPACE
            for language, mark in (unmarked(rest) for rest, _ in state)
        )

    def _steps_from(self, state: State) -> dict[int, State]:
        if state not in self._steps:
            options: dict[int, list[follower.Item]] = {}
            begun = {rest for rest, _ in state}
            for rest, tail in follower.fronts(state).items:
                language, mark = unmarked(rest)
                allowed = _fixed_bytes(language)
                if self.is_shared and not mark.is_structure:
                    allowed &= _WHITESPACE if rest in begun else _BEFORE_A_VALUE
                for byte in allowed:
                    options.setdefault(byte, []).append((rest.after(byte), tail))
            self._steps[state] = {byte: follower.state_of(items) for byte, items in options.items()}
        return self._steps[state]


@remember(MOST)
def _fixed_bytes(language: Re) -> frozenset[int]:
    """Its first bytes, if it allows only one or is a list of fixed texts."""
    first = follower.first_bytes(language)
    if (len(first) == 1 and not language.nullable) or first <= _WHITESPACE:
        return first
    # Digits never count, since the rest of a bounded number or a date can look like a list too.
    return first - _DIGITS if _is_listed(language) else frozenset()


def _after_free_string(state: State) -> State:
    """The state after the closing quote, if any text before that leads back to this state.

    In any other state, that a string ends there would tell something of what it held.
    """
    if not any(unmarked(rest)[0].after(_QUOTE) is a.EMPTY for rest, _ in state):
        return ()
    is_free = all(follower.step(state, byte) == state for byte in _ANY_TEXT)
    return follower.step(state, _QUOTE) if is_free else ()


def _is_listed(language: Re) -> bool:
    if language.op == Op.CHARS:
        return sum(end - start for start, end in language.data) == 1
    if language.op == Op.REPEAT and (item := language.parts[0]).op == Op.CHARS:
        return all(_WHITESPACE.issuperset(range(*bounds)) for bounds in item.data)
    parts = a.sequence(language) if language.op == Op.CAT else language.parts
    return language.op in (Op.EMPTY, Op.CAT, Op.ALT) and all(map(_is_listed, parts))
