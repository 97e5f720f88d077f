"""Cases: sets of JSON values of one type, and their intersections."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

from maskd.grammar.regular import algebra, numbers, patterns
from maskd.grammar.regular.algebra import Re
from maskd.grammar.regular.numbers import Bound

# What a member of an array or object must satisfy: each formula holds (True) or fails (False).
# It is solved only when needed, which is what lets a schema be recursive.
Goal = tuple[tuple["Formula", bool], ...]

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Place:
    """A keyword of one schema object in the document."""

    schema: Any
    keyword: str


class Formula:
    place: Place


class Gap(NamedTuple):
    """A keyword that the rules do not enforce. A case with a gap may hold invalid values."""

    place: Place
    reason: str
    # Not even a validator could check it.
    fatal: bool = False


@dataclass(frozen=True)
class Case:
    kind: str
    gaps: tuple[Gap, ...] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class Values(Case):
    """A list of scalar values."""

    values: tuple[Any, ...]


@dataclass(frozen=True)
class Number(Case):
    kind: str = "number"
    low: Bound | None = None
    high: Bound | None = None
    integer: bool = False
    divisor: Fraction | None = None
    non_divisors: frozenset[Fraction] = frozenset()
    # The multipleOf to blame if a divisor is too large.
    place: Place | None = field(default=None, compare=False)

    def holds(self, value: Fraction) -> bool:
        low, high = self.low, self.high
        return (
            (low is None or value > low.value or (value == low.value and not low.strict))
            and (high is None or value < high.value or (value == high.value and not high.strict))
            and not (self.integer and value % 1)
            and not (self.divisor and value % self.divisor)
            and all(value % step for step in self.non_divisors)
        )

    def is_empty(self) -> bool:
        step = _lcm(self.divisor, Fraction(1) if self.integer else None)
        if step and any(step % other == 0 for other in self.non_divisors):
            return True
        if self.low is None or self.high is None:
            return False
        if step is None:
            return self.low.value >= self.high.value and not self.holds(self.low.value)
        first = math.ceil(self.low.value / step) * step
        nearby = [first + count * step for count in range(4)]
        return nearby[-1] >= self.high.value and not any(map(self.holds, nearby))


@dataclass(frozen=True)
class String(Case):
    kind: str = "string"
    language: Re = algebra.ANYTHING
    low: int = 0
    high: int | None = None
    place: Place | None = field(default=None, compare=False)

    def holds(self, value: str) -> bool:
        fits = self.low <= len(value) and (self.high is None or len(value) <= self.high)
        return fits and (self.language is algebra.ANYTHING or self.language.matches(value))

    def texts(self) -> Re:
        return algebra.with_length(self.language, self.low, self.high)

    def is_empty(self) -> bool:
        try:
            return algebra.is_empty(self.texts())
        except algebra.TooComplex:
            return False


class Contains(NamedTuple):
    """From index `start` on, between `low` and `high` items meet `goal`."""

    place: Place
    start: int
    goal: tuple[Formula, bool]
    low: int
    high: int | None


@dataclass(frozen=True)
class Array(Case):
    kind: str = "array"
    prefix: tuple[Goal, ...] = ()
    rest: Goal = ()
    low: int = 0
    high: int | None = None
    contains: tuple[Contains, ...] = ()
    unique: Place | None = None

    def item(self, index: int) -> Goal:
        return self.prefix[index] if index < len(self.prefix) else self.rest


class KeyRule(NamedTuple):
    """A goal for the keys that match `pattern`, if given, and none of the exceptions."""

    place: Place
    pattern: str | None
    except_names: frozenset[str]
    except_patterns: tuple[str, ...]
    goal: Goal

    def applies(self, name: str, surely: bool) -> bool:
        return (
            name not in self.except_names
            and (self.pattern is None or patterns.search(self.pattern, not surely).matches(name))
            and not any(patterns.search(p, surely).matches(name) for p in self.except_patterns)
        )


@dataclass(frozen=True)
class Object(Case):
    kind: str = "object"
    # Every name that is required, or an exception to a rule, has an entry.
    properties: tuple[tuple[str, Goal], ...] = ()
    required: frozenset[str] = frozenset()
    # Each rule holds for every key that it applies to; each needed rule for at least one.
    rules: tuple[KeyRule, ...] = ()
    needed_rules: tuple[KeyRule, ...] = ()
    names: Goal = ()
    low: int = 0
    high: int | None = None
    # The names that the author gave, in order, as opposed to those that a negation brought in.
    declared: tuple[str, ...] = ()
    lists_properties: bool = False
    speaks_of_others: bool = False
    place: Place | None = field(default=None, compare=False)

    def goals(self, names: frozenset[str] | None, surely: bool) -> dict[str, Goal]:
        """For these names or all, with the rules that surely, or possibly, apply to each."""
        return {
            name: join(goal, *[rule.goal for rule in self.rules if rule.applies(name, surely)])
            for name, goal in self.properties
            if names is None or name in names
        }


EVERYTHING: tuple[Case, ...] = (
    Object(),
    Array(),
    String(),
    Number(),
    Values("boolean", (True, False)),
    Values("null", (None,)),
)
_WHOLE_KINDS = frozenset(map(id, EVERYTHING))


def kind_of(value: Any) -> str:
    kinds = {bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
    return "null" if value is None else kinds.get(type(value), "object")


def join(*parts: tuple[T, ...]) -> tuple[T, ...]:
    items = sum(parts, ()) if len(parts) < 3 else tuple(itertools.chain(*parts))
    return items if len(items) < 2 else tuple(dict.fromkeys(items))


def meet(a: Case, b: Case) -> Case | None:
    """The intersection of two cases of one kind, or None if it is plainly empty."""
    if id(b) in _WHOLE_KINDS:
        return a
    result: Case
    if isinstance(a, Values) or isinstance(b, Values):
        values, other = (a, b) if isinstance(a, Values) else (b, a)
        assert isinstance(values, Values)
        result = Values(a.kind, _filter(values.values, other))
        if not result.values:
            return None
    else:
        result = _MEET[a.kind](a, b)
        if isinstance(result, Number | String) and result.is_empty():
            return None
        counted = isinstance(result, String | Array | Object) and result
        if counted and counted.high is not None and counted.high < counted.low:
            return None
    return replace(result, gaps=join(a.gaps, b.gaps)) if a.gaps or b.gaps else result


def _filter(values: tuple[Any, ...], other: Case) -> tuple[Any, ...]:
    if isinstance(other, Values):
        allowed = set(other.values)
        return tuple(value for value in values if value in allowed)
    if isinstance(other, String):
        return tuple(filter(other.holds, values))
    assert isinstance(other, Number)
    kept = (value for value in values if other.holds(numbers.exact(value)))
    return tuple(map(int, kept) if other.integer else kept)


def _meet_numbers(a: Number, b: Number) -> Number:
    lows, highs = filter(None, (a.low, b.low)), filter(None, (a.high, b.high))
    return Number(
        low=max(lows, default=None),
        high=min(highs, key=lambda bound: (bound.value, not bound.strict), default=None),
        integer=a.integer or b.integer,
        divisor=_lcm(a.divisor, b.divisor),
        non_divisors=a.non_divisors | b.non_divisors,
        place=a.place or b.place,
    )


def _meet_strings(a: String, b: String) -> String:
    return String(
        language=algebra.both(a.language, b.language),
        low=max(a.low, b.low),
        high=_least(a.high, b.high),
        place=b.place or a.place,
    )


def _meet_arrays(a: Array, b: Array) -> Array:
    length = max(len(a.prefix), len(b.prefix))
    return Array(
        prefix=tuple(join(a.item(index), b.item(index)) for index in range(length)),
        rest=join(a.rest, b.rest),
        low=max(a.low, b.low),
        high=_least(a.high, b.high),
        contains=join(a.contains, b.contains),
        unique=a.unique or b.unique,
    )


def _meet_objects(a: Object, b: Object) -> Object:
    properties = dict(a.properties)
    for name, goal in b.properties:
        properties[name] = join(properties[name], goal) if name in properties else goal
    required = a.required | b.required
    return Object(
        properties=tuple(properties.items()),
        required=required,
        rules=join(a.rules, b.rules),
        needed_rules=join(a.needed_rules, b.needed_rules),
        names=join(a.names, b.names),
        low=max(a.low, b.low, len(required)),
        high=_least(a.high, b.high),
        declared=join(a.declared, b.declared),
        lists_properties=a.lists_properties or b.lists_properties,
        speaks_of_others=a.speaks_of_others or b.speaks_of_others,
        place=b.place or a.place,
    )


_MEET: dict[str, Any] = {
    "number": _meet_numbers,
    "string": _meet_strings,
    "array": _meet_arrays,
    "object": _meet_objects,
}


def _least(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)


def _lcm(a: Fraction | None, b: Fraction | None) -> Fraction | None:
    if a is None or b is None:
        return a or b
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))
