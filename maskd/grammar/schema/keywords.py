"""What each keyword demands of a value, and what it takes to fail it."""

import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from maskd.grammar.regular import algebra, formats, numbers, patterns, strings
from maskd.grammar.regular.numbers import Bound
from maskd.grammar.schema import formulas as f
from maskd.grammar.schema.cases import (
    EVERYTHING,
    Array,
    Case,
    Formula,
    Gap,
    KeyRule,
    Number,
    Object,
    Place,
    String,
    Values,
    kind_of,
)

# No output is this long, and a grammar library would choke on the count.
_MAX_COUNT = 1 << 20
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_COUNTED: dict[str, Any] = {"Length": String, "Items": Array, "Properties": Object}


class Malformed(Exception):
    """The keyword's value is not what the specification allows. The message says what is."""


def of_type(place: Place, value: Any) -> Formula:
    names = value if isinstance(value, list) else [value]
    if not all(name in _TYPES for name in names):
        raise Malformed(f"one of {', '.join(_TYPES)}, or a list of them")
    holds = [case for case in EVERYTHING if case.kind in names]
    fails = [case for case in EVERYTHING if case.kind not in names]
    if "integer" in names and "number" not in names:
        holds.append(Number(integer=True))
        fails[fails.index(Number())] = Number(non_divisors=frozenset([Fraction(1)]), place=place)
    return f.test(place, None, holds, fails)


def one_of_values(place: Place, values: Any) -> Formula:
    if not isinstance(values, list):
        raise Malformed("a list")
    scalars: dict[str, dict[Any, None]] = {}
    containers = []
    for value in values:
        if isinstance(value, dict | list):
            containers.append(_container(place, value))
        elif strings.is_text(value):
            scalars.setdefault(kind_of(value), {})[value] = None

    def cases(holds: bool, _: bool) -> Sequence[Case]:
        if holds:
            return [Values(kind, tuple(items)) for kind, items in scalars.items()]
        return [rest for case in EVERYTHING for rest in _without(case, scalars.get(case.kind, {}))]

    test = f.Test(place, None, cases)
    return f.AnyOf(place, [test, *containers]) if containers else test


def _container(place: Place, value: dict[str, Any] | list[Any]) -> Formula:
    if isinstance(value, list):
        items = tuple(((one_of_values(place, [item]), True),) for item in value)
        exactly = Array(prefix=items, low=len(value), high=len(value))
        differs: list[Case] = [Array(low=len(value) + 1), Array(high=len(value) - 1)]
        for index, ((item, _),) in enumerate(items):
            differs.append(Array(prefix=((),) * index + (((item, False),),), low=index + 1))
        kind = of_type(place, "array")
        return f.all_of(place, kind, f.test(place, "array", [exactly], differs))
    members = {name: one_of_values(place, [item]) for name, item in value.items()}
    return f.all_of(
        place,
        of_type(place, "object"),
        properties(place, members),
        required(place, list(value)),
        keys_rule(place, None, list(value), [], f.never(place)),
    )


def _without(case: Case, values: dict[Any, None]) -> list[Case]:
    if not values:
        return [case]
    if isinstance(case, Values):
        return [Values(case.kind, tuple(value for value in case.values if value not in values))]
    if isinstance(case, String):
        return [String(language=algebra.other_than(strings.one_of(values)))]
    holes = [Bound(value, True) for value in sorted(map(numbers.exact, values))]
    return [Number(low=low, high=high) for low, high in itertools.pairwise([None, *holes, None])]


def bound(place: Place, value: Any, is_minimum: bool, strict: bool) -> Formula:
    inside = Bound(_number(value), strict, isinstance(value, float))
    outside = inside._replace(strict=not strict)
    if is_minimum:
        return f.test(place, "number", [Number(low=inside)], [Number(high=outside)])
    return f.test(place, "number", [Number(high=inside)], [Number(low=outside)])


def multiple_of(place: Place, value: Any) -> Formula:
    step = _number(value)
    if step <= 0:
        raise Malformed("a positive number")
    fails = Number(non_divisors=frozenset([step]), place=place)
    return f.test(place, "number", [Number(divisor=step, place=place)], [fails])


def size(place: Place, value: Any) -> Formula:
    """minLength, maxItems and the like."""
    make, limit = _COUNTED[place.keyword[3:]], count(value)
    extra = {} if make is Array else {"place": place}
    if place.keyword.startswith("min"):
        holds, fails = make(low=limit, **extra), make(high=limit - 1, **extra)
    else:
        holds, fails = make(high=limit, **extra), make(low=limit + 1, **extra)

    def cases(wanted: bool, wide: bool) -> Sequence[Case]:
        case = holds if wanted else fails
        if limit <= _MAX_COUNT or wide:
            return [case]
        return [] if case.low else [make(high=_MAX_COUNT, **extra)]

    return f.Test(place, holds.kind, cases)


def count(value: Any) -> int:
    if kind_of(value) != "number" or value < 0 or value != math.floor(value):
        raise Malformed("a whole number, 0 or more")
    return int(value)


def pattern(place: Place, value: Any, is_coarse: bool) -> Formula:
    if reason := why_unsupported(value):
        return f.unenforced(place, "string", reason)
    return _text_test(place, lambda wide: (patterns.search(value, wide, is_coarse), None))


def why_unsupported(pattern: Any) -> str | None:
    if not isinstance(pattern, str):
        raise Malformed("a string")
    try:
        patterns.search(pattern, False, False)
    except patterns.BadPattern as error:
        raise Malformed(f"a regular expression ({error})") from None
    except patterns.Unsupported as error:
        return f"{error} cannot be enforced by a mask; rewrite the pattern without it"
    return None


def text_format(place: Place, value: Any, is_coarse: bool) -> Formula | None:
    if not formats.is_known(value):
        return None

    def read(wide: bool) -> tuple[algebra.Re, int | None]:
        return (formats.wide(value), None) if wide else formats.narrow(value, is_coarse)

    return _text_test(place, read)


def _text_test(place: Place, read: Callable[[bool], tuple[algebra.Re, int | None]]) -> Formula:
    """`read` gives the wide or the narrow reading, with its limit on length."""

    def cases(holds: bool, wide: bool) -> Sequence[Case]:
        texts, high = read(wide == holds)
        if holds:
            return [String(language=texts, high=high, place=place)]
        others = algebra.other_than(algebra.with_length(texts, 0, high))
        return [String(language=others, place=place)]

    return f.Test(place, "string", cases)


def unique_items(place: Place, value: Any) -> Formula | None:
    if not isinstance(value, bool):
        raise Malformed("true or false")
    gap = Gap(place, "a mask cannot force an array to hold duplicates; remove the negation")
    fails = Array(low=2, gaps=(gap,))
    return f.test(place, "array", [Array(unique=place)], [fails]) if value else None


def required(place: Place, names: Any) -> Formula:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise Malformed("a list of names")
    unique = tuple(dict.fromkeys(names))
    absent = ((f.never(place), True),)
    members = tuple((name, () if strings.is_text(name) else absent) for name in unique)
    present = Object(properties=members, required=frozenset(unique))
    return f.test(place, "object", [present], [Object(properties=((n, absent),)) for n in unique])


def properties(place: Place, members: dict[str, Formula], closes: bool = True) -> Formula:
    """With `closes`, other keys are left out by default."""
    members = {name: member for name, member in members.items() if strings.is_text(name)}

    def cases(holds: bool, _: bool) -> Sequence[Case]:
        if holds:
            goals = tuple((name, ((member, True),)) for name, member in members.items())
            return [Object(properties=goals, declared=tuple(members), lists_properties=closes)]
        return [
            Object(properties=((name, ((member, False),)),), required=frozenset([name]))
            for name, member in members.items()
        ]

    return f.Test(place, "object", cases)


def keeps_unknown_fields(place: Place, value: Any) -> Formula | None:
    return f.test(place, "object", [Object(speaks_of_others=True)], []) if value is True else None


def keys_rule(
    place: Place, pattern: str | None, names: list[str], others: list[str], value: Formula
) -> Formula:
    """For the keys that match `pattern`, or else are none of `names` and match no `others`."""

    def cases(holds: bool, _: bool) -> Sequence[Case]:
        rule = (KeyRule(place, pattern, frozenset(names), tuple(others), ((value, holds),)),)
        named = tuple((name, ()) for name in names if strings.is_text(name))
        if holds:
            return [Object(properties=named, rules=rule, speaks_of_others=True)]
        return [Object(properties=named, needed_rules=rule)]

    return f.Test(place, "object", cases)


def _number(value: Any) -> Fraction:
    if kind_of(value) != "number":
        raise Malformed("a number")
    return numbers.exact(value)
