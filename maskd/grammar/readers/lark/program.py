"""A terminal's regex as a graph of steps, with each choice in the order that Python tries it."""

import enum
import re
from typing import Any, NamedTuple

from maskd.grammar.readers.lark import regexes
from maskd.grammar.readers.lark.dialect import UNBOUNDED
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Ranges, Re
from maskd.grammar.regular.patterns import Unsupported

_MAX_STEPS = 100_000
_ONE_CHARACTER = ("LITERAL", "NOT_LITERAL", "IN", "ANY")
_NEWLINE = a.ranges_of("\n")


class Kind(enum.Enum):
    MATCH = enum.auto()
    CHAR = enum.auto()
    CHOICE = enum.auto()
    # Its targets are the body and the way out. Its data is the loop's number, and if it is lazy.
    LOOP = enum.auto()
    # Their data is whether the test must fail, and the test's first step or its characters.
    AHEAD = enum.auto()
    BEHIND = enum.auto()


class Step(NamedTuple):
    kind: Kind
    targets: tuple[int, ...] = ()
    data: Any = None


class Program:
    """Step 0 is the match."""

    def __init__(self, pattern: str, is_loose: bool, max_count: int | None = None) -> None:
        """Raises Unsupported or TooComplex.

        If it is loose, `^` and `$` say nothing. A count above `max_count` is taken for no limit.
        """
        parsed = regexes.parse(pattern)
        self.steps, self._max_count = [Step(Kind.MATCH)], max_count
        self._is_loose, self.may_be_empty = is_loose, not parsed.getwidth()[0]
        self.is_lazy = self.looks_around = self.is_widened = False
        self.start = self._sequence(parsed, parsed.state.flags, 0)

    def _add(self, kind: Kind, targets: tuple[int, ...], data: Any = None) -> int:
        if len(self.steps) > _MAX_STEPS:
            raise a.TooComplex
        self.steps.append(Step(kind, targets, data))
        self.looks_around |= kind in (Kind.AHEAD, Kind.BEHIND)
        return len(self.steps) - 1

    def _sequence(self, items: Any, flags: int, then: int) -> int:
        for op, argument in reversed(items):
            then = self._item(op, argument, flags, then)
        return then

    def _item(self, op: Any, argument: Any, flags: int, then: int) -> int:
        match op.name:
            case name if name in _ONE_CHARACTER:
                return self._add(Kind.CHAR, (then,), _members(op, argument, flags))
            case "SUBPATTERN":
                return self._sequence(argument[3], _flags(argument, flags), then)
            case "BRANCH":
                options = [self._sequence(option, flags, then) for option in argument[1]]
                return self._add(Kind.CHOICE, tuple(options))
            case "FAILURE":
                return self._add(Kind.CHOICE, ())
            case "MAX_REPEAT" | "MIN_REPEAT":
                return self._repeat(argument, op.name == "MIN_REPEAT", flags, then)
            case "AT" if self._is_loose and "BOUNDARY" not in argument.name:
                return then
            case "AT":
                return self._anchor(argument.name, flags, then)
            case "ASSERT" | "ASSERT_NOT" if argument[0] > 0:
                test = op.name == "ASSERT_NOT", self._sequence(argument[1], flags, 0)
                return self._add(Kind.AHEAD, (then,), test)
            case "ASSERT" | "ASSERT_NOT":
                inner = Program("", False)
                inner._sequence(argument[1], flags, 0)
                if argument[1].getwidth() != (1, 1) or inner.looks_around:
                    raise Unsupported("a lookbehind at more than one character")
                before = a.merge(r for s in inner.steps if s.kind is Kind.CHAR for r in s.data)
                return self._add(Kind.BEHIND, (then,), (op.name == "ASSERT_NOT", before))
        raise Unsupported("a back-reference" if "GROUPREF" in op.name else "a possessive match")

    def _repeat(self, argument: Any, is_lazy: bool, flags: int, then: int) -> int:
        low, high = _bounds(argument)
        if self._max_count is not None and max(low, high or 0) > self._max_count:
            low, high, self.is_widened = min(low, 1), None, True
        if max(low, high or 0) > _MAX_STEPS:
            raise a.TooComplex
        self.is_lazy |= is_lazy
        body, loop = argument[2], (len(self.steps), is_lazy)
        start = self._add(Kind.LOOP, (then, then), loop)
        if high is None:
            self.steps[start] = Step(Kind.LOOP, (self._sequence(body, flags, start), then), loop)
        else:
            self.steps[start] = Step(Kind.LOOP, (self._add(Kind.CHOICE, ()), then), loop)
            for _ in range(high - low):
                start = self._add(Kind.LOOP, (self._sequence(body, flags, start), then), loop)
        for _ in range(low):
            start = self._sequence(body, flags, start)
        return start

    def _anchor(self, name: str, flags: int, then: int) -> int:
        def ahead(negated: bool, chars: Ranges, then: int, rest: int = 0) -> int:
            return self._add(Kind.AHEAD, (then,), (negated, self._add(Kind.CHAR, (rest,), chars)))

        def behind(negated: bool, chars: Ranges, then: int) -> int:
            return self._add(Kind.BEHIND, (then,), (negated, chars))

        by_line = flags & re.MULTILINE and not name.endswith("STRING")
        others = a.invert(_NEWLINE) if by_line else a.SCALARS
        if name.startswith("AT_BEGINNING"):
            return behind(True, others, then)
        if name == "AT_END" and not by_line:
            options = [
                ahead(True, others, then),
                ahead(False, _NEWLINE, then, ahead(True, others, 0)),
            ]
        elif name.startswith("AT_END"):
            return ahead(True, others, then)
        else:
            [(op, argument)] = regexes.parse(r"\w")
            word = _members(op, argument, flags & ~re.IGNORECASE)
            same = name == "AT_NON_BOUNDARY"
            options = [behind(n, word, ahead(n == same, word, then)) for n in (False, True)]
        return self._add(Kind.CHOICE, tuple(options))


def language(pattern: str) -> Re:
    """All that a regex with no lookaround could match in full, whatever Python would prefer."""

    def sequence(items: Any, flags: int) -> Re:
        return a.cat(*[item(op, argument, flags) for op, argument in items])

    def item(op: Any, argument: Any, flags: int) -> Re:
        match op.name:
            case "SUBPATTERN":
                return sequence(argument[3], _flags(argument, flags))
            case "BRANCH":
                return a.alt(*[sequence(option, flags) for option in argument[1]])
            case "MAX_REPEAT" | "MIN_REPEAT":
                return a.repeat(sequence(argument[2], flags), *_bounds(argument))
            case "FAILURE" | "AT":
                return a.EMPTY if op.name == "AT" else a.NOTHING
        return a.chars(_members(op, argument, flags))

    parsed = regexes.parse(pattern)
    return sequence(parsed, parsed.state.flags)


def _members(op: Any, argument: Any, flags: int) -> Ranges:
    return regexes.members(op, tuple(argument) if op.name == "IN" else argument, flags)


def _flags(group: Any, flags: int) -> int:
    kept = flags & ~(re.ASCII | re.UNICODE) if group[1] & (re.ASCII | re.UNICODE) else flags
    return int((kept | group[1]) & ~group[2])


def _bounds(repetition: Any) -> tuple[int, int | None]:
    return repetition[0], None if repetition[1] >= UNBOUNDED else repetition[1]
