"""The rules for an array."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from maskd.grammar.cfg import Machine, Production, Repeat, Rule, Symbol
from maskd.grammar.regular import algebra, numbers, strings
from maskd.grammar.schema import counting, unordered
from maskd.grammar.schema.builder import Builder
from maskd.grammar.schema.cases import Array, Case, Gap, Goal, Number, String, Values, join

MAX_STATES = 4096

_MAX_LISTED = 64
_MAX_CHAIN = 16
_NOT_SCALARS = "a mask cannot keep objects or arrays distinct; give the items another type"
_NOT_FEW = (
    "in this array a mask can keep items distinct only among a few listed values (12, or more "
    "with a small maxItems); remove it and drop duplicates afterwards"
)


class _TooMany(Exception):
    pass


class _State(NamedTuple):
    length: int
    counts: tuple[int, ...]
    used: frozenset[tuple[str, Any]]


def productions(case: Array, builder: Builder) -> Iterator[Production]:
    # An item that cannot exist ends the array, as after a closed tuple.
    for index in range(len(case.prefix) + 1):
        if index >= case.low and not builder.solver.solve(case.item(index)):
            case = replace(case, high=index if case.high is None else min(index, case.high))
            break
    if case.high is not None and case.high <= 1:
        case = replace(case, unique=None)
    if not case.low and not any(need.low for need in case.contains):
        yield builder.enclose("[", ())
    if case.high == 0:
        return
    marks: list[Symbol] = []
    if case.unique and not (case.prefix or case.contains or builder.spec.plain_rules):
        if any(item.kind in ("object", "array") for item in builder.cases(case.rest)):
            marks.append(builder.gap(Gap(case.unique, _NOT_SCALARS)))
            case = replace(case, unique=None)
        elif case.low <= unordered.MAX_FREE_MINIMUM:
            yield builder.enclose("[", (_distinct(case, builder),))
            return
    if counted := counting.in_few_rules(case, builder):
        yield *marks, *builder.enclose("[", (counted,))
        return
    while case.unique or case.contains:
        try:
            yield *marks, *builder.enclose("[", (_with_memory(case, builder),))
            return
        except _TooMany:
            if case.unique:
                marks.append(builder.gap(Gap(case.unique, _NOT_FEW)))
                case = replace(case, unique=None)
            else:
                reason = "counting these items takes too many states; lower or drop the counts"
                marks += [builder.gap(Gap(need.place, reason)) for need in case.contains]
                case = replace(case, contains=())
    yield *marks, *builder.enclose("[", (_by_position(case, builder),))


def _by_position(case: Array, builder: Builder) -> Rule:
    """Rules for one item or more, by position."""
    comma = builder.comma
    fixed = max(1, len(case.prefix))
    tail: Production = ()
    if case.high is None or case.high > fixed:
        more = builder.rule((*comma, *builder.item(case.rest)))
        tail = (Repeat(more, max(0, case.low - fixed), case.high and case.high - fixed),)
    later = range(1, min(fixed, case.high or fixed))
    items = [(*comma, *builder.item(case.item(index))) for index in later]
    needed = max(0, case.low - 1)
    rest = _some_of(items[needed:], tail, builder)
    return builder.rule((*builder.item(case.item(0)), *itertools.chain(*items[:needed]), *rest))


def _some_of(items: list[Production], after_all: Production, builder: Builder) -> Production:
    """Any number of the first items. Halves keep it shallow, since each step closes every level."""
    if len(items) <= _MAX_CHAIN:
        for item in reversed(items):
            after_all = (builder.rule((), (*item, *after_all)),)
        return after_all
    half = len(items) // 2
    early, late = (
        _some_of(items[: half - 1], (), builder),
        _some_of(items[half:], after_all, builder),
    )
    return (builder.rule(early, (*itertools.chain(*items[:half]), *late)),)


def _distinct(case: Array, builder: Builder) -> Rule:
    """One scalar or more. A few listed ones are named entries, which cost less than free ones."""
    try:
        values = list(dict.fromkeys(_listed(case.rest, builder)))
    except _TooMany:
        values = None
    if values is not None and len(values) <= _MAX_LISTED:
        named = [builder.listed_item(value) for _, value in values]
        return unordered.rule((), named, (), case.low, case.high, builder)
    free = [
        builder.distinct_item((*map(builder.gap, item.gaps), *terminal))
        for item in builder.cases(case.rest)
        for terminal in _terminals(item, builder)
    ]
    return unordered.rule((), (), free, case.low, case.high, builder)


def _terminals(case: Case, builder: Builder) -> Iterator[Production]:
    if isinstance(case, String):
        yield builder.text(case.texts(), case.place)
    elif isinstance(case, Number):
        *gaps, language = builder.number(case)
        assert isinstance(language, algebra.Re)
        language = language if case.integer else algebra.both(numbers.comparable(), language)
        if not algebra.is_empty(language):
            yield *gaps, language
    elif isinstance(case, Values) and case.kind == "string":
        yield builder.text(strings.one_of(case.values), None)
    elif isinstance(case, Values) and case.kind == "number":
        yield (strings.one_of(map(builder.scalar, case.values)),)
    else:
        assert isinstance(case, Values)
        yield from ((builder.scalar(value),) for value in case.values)


def _with_memory(case: Array, builder: Builder) -> Rule:
    """One item or more, with a rule for each set of counts and of values used so far."""
    low = max(1, counting.least_items(case))
    last = case.high or max(low, len(case.prefix), *[need.start for need in case.contains])
    strict = [counting.is_strict(case, need, builder) for need in case.contains]
    start = _State(0, (0,) * len(case.contains), frozenset())
    # Distinct items are few, and have too many ways between their states for a Machine.
    rules, queue = {start: Rule() if case.unique else Machine()}, [start]
    for state in queue:
        enough = all(n >= need.low for n, need in zip(state.counts, case.contains, strict=True))
        if enough and state.length >= low:
            rules[state].productions.append(())
        if state.length == case.high:
            continue
        comma = builder.comma if state.length else ()
        for item, counts, used in _moves(case, strict, state, builder):
            following = _State(min(state.length + 1, last), counts, used)
            if following not in rules:
                rules[following] = Rule()
                queue.append(following)
            rules[state].productions.append((*comma, *item, rules[following]))
        if len(rules) > MAX_STATES:
            raise _TooMany
    return rules[start]


def _moves(
    case: Array, strict: list[bool], state: _State, builder: Builder
) -> Iterator[tuple[Production, tuple[int, ...], frozenset[tuple[str, Any]]]]:
    options: list[list[tuple[Goal, int]]] = []
    for need, is_strict, count in zip(case.contains, strict, state.counts, strict=True):
        options.append([((), count)])
        if state.length >= need.start:
            if is_strict and (need.high is not None or count < need.low):
                options[-1] = [(counting.missing(need), count)]
            if count < (need.low if need.high is None else need.high):
                options[-1].append(((need.goal,), count + 1))
    if math.prod(map(len, options)) > MAX_STATES:
        raise _TooMany
    for choice in itertools.product(*options):
        goal = join(case.item(state.length), *[extra for extra, _ in choice])
        counts = tuple(count for _, count in choice)
        if not case.unique:
            yield builder.item(goal), counts, state.used
            continue
        for value in _listed(goal, builder):
            if value not in state.used:
                yield (builder.rule(builder.listed_item(value[1])),), counts, state.used | {value}


def _listed(goal: Goal, builder: Builder) -> Iterator[tuple[str, Any]]:
    for case in builder.solver.solve(goal):
        if case.gaps:
            raise _TooMany
        if isinstance(case, Values):
            yield from ((case.kind, value) for value in case.values)
        elif isinstance(case, Number) and case.integer and case.low and case.high:
            low, high = math.ceil(case.low.value), math.floor(case.high.value)
            if high - low > _MAX_LISTED:
                raise _TooMany
            yield from (("number", n) for n in range(low, high + 1) if case.holds(Fraction(n)))
        else:
            raise _TooMany
