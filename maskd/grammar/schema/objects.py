"""The rules for an object: its named members in a fixed order and then any others, or in any."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from maskd.grammar.cfg import Keyed, Production, Repeat, Repeatable, Rule
from maskd.grammar.keys import is_odd
from maskd.grammar.regular import algebra, patterns, strings
from maskd.grammar.regular.algebra import Re
from maskd.grammar.schema import unordered
from maskd.grammar.schema.builder import Builder
from maskd.grammar.schema.cases import Gap, KeyRule, Object, Place, String, Values, join, meet

_MAX_REGIONS = 64
_MAX_VARIANTS = 64
_MAX_KEY_STATES = 200
# In a chain of rules, a step costs the square of the members that may be skipped.
_MAX_PLAIN_OPTIONAL = 128
# Counting takes a rule for each place and count.
_MAX_PLAIN_COUNTING = 128


class _Member(NamedTuple):
    body: Production
    required: bool


def productions(case: Object, builder: Builder) -> Iterator[Production]:
    names, gaps = _allowed_names(case, builder)
    variants = list(itertools.islice(_place_needed_rules(case, (), builder), _MAX_VARIANTS + 1))
    if len(variants) > _MAX_VARIANTS:
        reason = "too many keys could be the one that fails it; simplify the negation"
        gaps.append(Gap(case.needed_rules[-1].place, reason))
        variants = [replace(case, needed_rules=())]
    for variant in dict.fromkeys(variants):
        yield from _variant(variant, names, gaps, builder)


def _allowed_names(case: Object, builder: Builder) -> tuple[Re, list[Gap]]:
    languages: list[Re] = []
    gaps: list[Gap] = []
    for name in builder.solver.solve(case.names):
        if isinstance(name, String):
            languages.append(name.texts())
        elif isinstance(name, Values) and name.kind == "string":
            languages.append(strings.one_of(name.values))
        gaps += name.gaps if name.kind == "string" else ()
    return algebra.alt(*languages), gaps


def _place_needed_rules(
    case: Object, unnamed: tuple[KeyRule, ...], builder: Builder
) -> Iterator[Object]:
    """Gives each needed rule to a named key, or leaves it for an unnamed one."""
    if not case.needed_rules:
        yield replace(case, needed_rules=unnamed)
        return
    needed, case = case.needed_rules[0], replace(case, needed_rules=case.needed_rules[1:])
    goals, solve = case.goals(None, surely=False), builder.solver.solve
    holders = [name for name in goals if needed.applies(name, surely=True)]
    if any(
        solve(goals[n]) == solve(join(goals[n], needed.goal))
        for n in case.required.intersection(holders)
    ):
        yield from _place_needed_rules(case, unnamed, builder)
        return
    for name in holders:
        holder = Object(properties=((name, needed.goal),), required=frozenset([name]))
        variant = meet(case, holder)
        if isinstance(variant, Object) and solve(join(goals[name], needed.goal)):
            yield from _place_needed_rules(variant, unnamed, builder)
    yield from _place_needed_rules(case, (*unnamed, needed), builder)


def _variant(case: Object, names: Re, gaps: list[Gap], builder: Builder) -> Iterator[Production]:
    goals = case.goals(None, surely=False)
    members = []
    for name in join(case.declared, tuple(goals)):
        allowed = names is algebra.ANYTHING or names.matches(name)
        if name in case.required or (allowed and builder.solver.solve(goals[name])):
            body = builder.member(name, goals[name]) if allowed else (algebra.NOTHING,)
            members.append(_Member(body, name in case.required))
    others = _other_members(case, names, (), builder)
    # It comes last, since a parser keeps the last of two members with the same key.
    last = _other_members(case, names, case.needed_rules, builder) if case.needed_rules else []
    if case.needed_rules and not last:
        return

    low = case.low if case.low > len(case.required) else 0
    is_distinct = not (last or builder.spec.plain_rules or low > unordered.MAX_FREE_MINIMUM)
    if others and not is_distinct and low > len(members) + 1:
        reason = "a mask cannot keep these undeclared keys distinct; declare them, or lower it to 1"
        gaps = [*gaps, Gap(case.place or Place(None, "minProperties"), reason)]
        low = 1
    marks = tuple(map(builder.gap, gaps))
    if not case.required and not low and not last:
        yield *marks, *builder.enclose("{", ())
    high = case.high
    if high is not None and not others and high >= len(members):
        high = None
    fits = not builder.spec.plain_rules or len(members) <= unordered.MAX_PLAIN_ENTRIES
    required = [member.body for member in members if member.required]
    optional = [member.body for member in members if not member.required]
    order = builder.spec.key_order
    is_fixed = order == "schema" or (order == "auto" and not optional and not others)
    is_fixed &= bool(members)
    endless = bool(others) and builder.writes_json and _has_endless_keys(case, names)
    if not is_fixed and (is_distinct if others else fits and members):
        # No token holds the whole of such a key, so a client sees each one being written.
        plain = builder.writes_json and all(_has_plain_name(member) for member in members)
        inside = unordered.rule(
            required, optional, others, low, high, builder, None, endless, plain
        )
    elif is_distinct if others else _is_large(members, low, high) and not builder.spec.plain_rules:
        places = (place for place, member in enumerate(members) if member.required)
        gates = tuple(place - before for before, place in enumerate(places))
        inside = unordered.rule(required, optional, others, low, high, builder, gates, endless)
    else:
        inside = _in_order(members, others, last, low, high, builder)
    yield *marks, *builder.enclose("{", (inside,))


def _has_plain_name(member: _Member) -> bool:
    key = member.body[0]
    return isinstance(key, str) and "\\" not in key and not is_odd(key)


def _has_endless_keys(case: Object, names: Re) -> bool:
    """Whether every key can go on in two ways. Leaving out the named ones does not change that."""
    try:
        regions = _regions(names, case.rules)
        automata = [algebra.automaton(keys, _MAX_KEY_STATES) for keys, _ in regions]
    except algebra.TooComplex:
        return False
    return all(
        sum(end - start for ranges in edges.values() for start, end in ranges) > 1
        for states in automata
        for state, edges in states.items()
        if state.nullable
    )


def _is_large(members: list[_Member], low: int, high: int | None) -> bool:
    """Whether plain rules for a fixed order would cost more than following it outside a library."""
    optional = sum(not member.required for member in members)
    counts = min(len(members), low if high is None else high)
    return optional > _MAX_PLAIN_OPTIONAL or len(members) * (counts - 1) > _MAX_PLAIN_COUNTING


def _in_order(
    members: list[_Member],
    others: list[Keyed],
    lasts: list[Keyed],
    low: int,
    high: int | None,
    builder: Builder,
) -> Rule:
    """One member or more. There is a rule for what may follow each place and count so far."""
    other, last = (
        Repeatable(entry.production for entry in entries) if entries else None
        for entries in (others, lasts)
    )
    comma = builder.comma
    top = max(1, low) if high is None else high
    builder.reserve(len(members) * min(top, len(members)) // 2)

    def unnamed(count: int) -> Rule:
        lead = comma if count else ()
        options: list[Production] = [()] if count >= max(1, low) and last is None else []
        room = None if high is None else high - count
        # Plain rules let unnamed keys repeat, so together they count as one towards the minimum.
        if other is not None and room != 0 and count + 1 >= low:
            if last is None:
                more = Repeat(builder.rule((*comma, other)), 0, room and room - 1)
                options.append((*lead, other, *([more] if more.high != 0 else [])))
            else:
                more = Repeat(builder.rule((other, *comma)), 0, room and room - 1)
                options.append((*lead, *([more] if more.high != 0 else []), last))
        return builder.rule(*options)

    following = [unnamed(count) for count in range(min(top, len(members)) + 1)]
    for index, member in reversed(list(enumerate(members))):
        current = []
        for count in range(min(top, index) + 1):
            options: list[Production] = [] if member.required else [(following[count],)]
            if high is None or count < high:
                lead = comma if count else ()
                options.append((*lead, *member.body, following[min(count + 1, top)]))
            current.append(builder.rule(*options))
        following = current
    return following[0]


def _other_members(
    case: Object, names: Re, needed_rules: tuple[KeyRule, ...], builder: Builder
) -> list[Keyed]:
    """Each kind of member whose key is none of the named ones."""
    rules = (*case.rules, *needed_rules)
    general = [rule.goal for rule in rules if rule.pattern is None and not rule.except_patterns]
    if not builder.solver.solve(join(*general)):
        return []
    named = strings.one_of(name for name, _ in case.properties)
    keys = algebra.both(names, algebra.other_than(named))
    place = rules[0].place if rules else None
    try:
        regions = _regions(keys, rules)
    except algebra.TooComplex:
        assert place is not None
        gap = builder.gap(Gap(place, "its patterns overlap in too many ways; make them disjoint"))
        member = builder.other_member(keys, place, ())
        return [member._replace(before=(gap, *member.before))]
    options = []
    for language, matched in regions:
        applying = [
            rule
            for rule in rules
            if (rule.pattern is None or rule.pattern in matched)
            and matched.isdisjoint(rule.except_patterns)
        ]
        goal = join(*[rule.goal for rule in applying])
        if all(needed in applying for needed in needed_rules) and builder.solver.solve(goal):
            options.append(builder.other_member(language, place, goal))
    return options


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
