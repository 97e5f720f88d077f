"""The rules for an object: its named members in a fixed order, then any others."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from maskd.grammar.cfg import Production, Repeat, Rule
from maskd.grammar.regular import algebra, patterns
from maskd.grammar.regular.algebra import Re
from maskd.grammar.schema.cases import Gap, KeyRule, Object, Place, String, Values, join, meet

if TYPE_CHECKING:
    from maskd.grammar.schema.layout import Layout

_MAX_REGIONS = 64
_MAX_VARIANTS = 64


class _Member(NamedTuple):
    body: Production
    required: bool


def productions(case: Object, layout: Layout) -> Iterator[Production]:
    names, gaps = _allowed_names(case, layout)
    variants = list(itertools.islice(_place_witnesses(case, (), layout), _MAX_VARIANTS + 1))
    if len(variants) > _MAX_VARIANTS:
        reason = "too many keys could be the one that fails it; simplify the negation"
        gaps.append(Gap(case.witnesses[-1].place, reason))
        variants = [replace(case, witnesses=())]
    for variant in dict.fromkeys(variants):
        yield from _variant(variant, names, gaps, layout)


def _allowed_names(case: Object, layout: Layout) -> tuple[Re, list[Gap]]:
    languages: list[Re] = []
    gaps: list[Gap] = []
    for name in layout.solver.solve(case.names):
        if isinstance(name, String):
            languages.append(name.texts())
        elif isinstance(name, Values) and name.kind == "string":
            languages += map(algebra.literal, name.values)
        gaps += name.gaps if name.kind == "string" else ()
    return algebra.alt(*languages), gaps


def _place_witnesses(
    case: Object, unnamed: tuple[KeyRule, ...], layout: Layout
) -> Iterator[Object]:
    """Gives each witness to a named key, or leaves it for an unnamed one."""
    if not case.witnesses:
        yield replace(case, witnesses=unnamed)
        return
    witness, case = case.witnesses[0], replace(case, witnesses=case.witnesses[1:])
    goals, solve = case.goals(None, surely=False), layout.solver.solve
    holders = [name for name in goals if witness.applies(name, surely=True)]
    if any(
        solve(goals[n]) == solve(join(goals[n], witness.goal))
        for n in case.required.intersection(holders)
    ):
        yield from _place_witnesses(case, unnamed, layout)
        return
    for name in holders:
        holder = Object(properties=((name, witness.goal),), required=frozenset([name]))
        variant = meet(case, holder)
        if isinstance(variant, Object) and solve(join(goals[name], witness.goal)):
            yield from _place_witnesses(variant, unnamed, layout)
    yield from _place_witnesses(case, (*unnamed, witness), layout)


def _variant(case: Object, names: Re, gaps: list[Gap], layout: Layout) -> Iterator[Production]:
    goals = case.goals(None, surely=False)
    members = []
    for name in join(case.declared, tuple(goals)):
        allowed = names is algebra.ANYTHING or names.matches(name)
        if name in case.required or (allowed and layout.solver.solve(goals[name])):
            key = layout.scalar(name) if allowed else algebra.NOTHING
            body = key, layout.mark(":"), layout.value(goals[name])
            members.append(_Member(body, name in case.required))
    other = _other_member(case, names, (), layout)
    last = None
    if case.witnesses:
        # It comes last, since a parser keeps the last of two members with the same key.
        last = _other_member(case, names, case.witnesses, layout)
        if last is None:
            return

    low = case.low if case.low > len(case.required) else 0
    if other is not None and low > len(members) + 1:
        reason = "a mask cannot keep undeclared keys distinct; declare them, or lower it to 1"
        gaps = [*gaps, Gap(case.place or Place(None, "minProperties"), reason)]
        low = 1
    marks = tuple(map(layout.gap, gaps))
    if not case.required and not low and last is None:
        yield *marks, layout.mark("{"), "}"
    high = case.high
    if high is not None and other is None and high >= len(members):
        high = None
    inside = _members(members, other, last, low, high, layout)
    yield *marks, layout.mark("{"), inside, layout.mark("}")


def _members(
    members: list[_Member],
    other: Rule | None,
    last: Rule | None,
    low: int,
    high: int | None,
    layout: Layout,
) -> Rule:
    """One member or more. There is a rule for what may follow each place and count so far."""
    comma = layout.mark(",")
    top = max(1, low) if high is None else high

    def unnamed(count: int) -> Rule:
        lead = (comma,) if count else ()
        options: list[Production] = [()] if count >= max(1, low) and last is None else []
        room = None if high is None else high - count
        # Unnamed keys may repeat, so together they count as one towards the minimum.
        if other is not None and room != 0 and count + 1 >= low:
            if last is None:
                more = Repeat(layout.rule((comma, other)), 0, room and room - 1)
                options.append((*lead, other, *([more] if more.high != 0 else [])))
            else:
                more = Repeat(layout.rule((other, comma)), 0, room and room - 1)
                options.append((*lead, *([more] if more.high != 0 else []), last))
        return layout.rule(*options)

    following = [unnamed(count) for count in range(min(top, len(members)) + 1)]
    for index, member in reversed(list(enumerate(members))):
        current = []
        for count in range(min(top, index) + 1):
            options: list[Production] = [] if member.required else [(following[count],)]
            if high is None or count < high:
                lead = (comma,) if count else ()
                options.append((*lead, *member.body, following[min(count + 1, top)]))
            current.append(layout.rule(*options))
        following = current
    return following[0]


def _other_member(
    case: Object, names: Re, witnesses: tuple[KeyRule, ...], layout: Layout
) -> Rule | None:
    """A member whose key is none of the named ones. None if there can be no such."""
    rules = (*case.rules, *witnesses)
    general = [rule.goal for rule in rules if rule.pattern is None and not rule.except_patterns]
    if not layout.solver.solve(join(*general)):
        return None
    named = algebra.alt(*[algebra.literal(name) for name, _ in case.properties])
    keys = algebra.both(names, algebra.other_than(named))
    place = rules[0].place if rules else None
    try:
        regions = _regions(keys, rules)
    except algebra.TooComplex:
        assert place is not None
        gap = layout.gap(Gap(place, "its patterns overlap in too many ways; make them disjoint"))
        return layout.rule((gap, *layout.text(keys, place), layout.mark(":"), layout.value(())))
    options = []
    for language, matched in regions:
        applying = [
            rule
            for rule in rules
            if (rule.pattern is None or rule.pattern in matched)
            and matched.isdisjoint(rule.except_patterns)
        ]
        goal = join(*[rule.goal for rule in applying])
        if all(witness in applying for witness in witnesses) and layout.solver.solve(goal):
            options.append((*layout.text(language, place), layout.mark(":"), layout.value(goal)))
    return layout.rule(*options) if options else None


def _regions(keys: Re, rules: tuple[KeyRule, ...]) -> list[tuple[Re, frozenset[str]]]:
    """Splits keys by the patterns that they match. Keys that validators dispute are left out."""
    regions = [(keys, frozenset[str]())]
    mentioned = [(rule.pattern, *rule.except_patterns) for rule in rules]
    for pattern in join(*mentioned):
        if pattern is not None:
            inside, outside = (
                patterns.search(pattern),
                algebra.other_than(patterns.search(pattern, True)),
            )
            regions = [
                region
                for language, matched in regions
                for region in (
                    (algebra.both(language, inside), matched | {pattern}),
                    (algebra.both(language, outside), matched),
                )
                if not algebra.is_empty(region[0])
            ]
            if len(regions) > _MAX_REGIONS:
                raise algebra.TooComplex
    return regions
