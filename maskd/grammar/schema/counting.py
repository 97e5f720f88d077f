"""Counting the items of an array that match a `contains`."""

from functools import cache

from maskd.grammar.cfg import Machine, Production, Repeat, Rule
from maskd.grammar.schema.builder import Builder
from maskd.grammar.schema.cases import Array, Contains, Goal, Number, Object, String, join

# Up to this minimum a match may go uncounted. A parser then holds a reading for each count.
_MAX_READINGS = 4
# Up to this many items, a rule for each length gives the fewest states.
_MAX_SHORT = 16
_MAX_INSPECTED = 256


def missing(need: Contains) -> Goal:
    formula, holds = need.goal
    return ((formula, not holds),)


def least_items(case: Array) -> int:
    """The array's minimum length, or 0 if counting the matches ensures it."""
    return case.low if case.low > max((need.low for need in case.contains), default=0) else 0


def is_strict(case: Array, need: Contains, builder: Builder) -> bool:
    """Whether every match is counted. Other items must then fail, which not all keywords can."""
    if need.high is not None:
        return True
    goals = [join(goal, missing(need)) for goal in (*case.prefix, case.rest)]
    return need.low > _MAX_READINGS and _is_exact(goals, builder)


def in_few_rules(case: Array, builder: Builder) -> Rule | None:
    """One item or more, whatever the counts. None unless only one of them can be large."""
    if len(case.contains) != 1 or case.unique or case.prefix or case.contains[0].start:
        return None
    [need] = case.contains
    if case.high is None and least_items(case) <= 1:
        return _by_matches(case, need, builder) if is_strict(case, need, builder) else None
    if (need.low, need.high) == (1, None) and (case.high or case.low) > _MAX_SHORT:
        return _by_halves(case, need, builder)
    return None


def _by_matches(case: Array, need: Contains, builder: Builder) -> Rule:
    comma, other = builder.comma, builder.item(join(case.rest, missing(need)))
    others = _repeat(builder, (*comma, *other))
    options: list[Production] = [] if need.low else [(*other, *others)]
    if need.high != 0:
        match = *_repeat(builder, (*other, *comma)), *builder.item(join(case.rest, (need.goal,)))
        more = _repeat(builder, (*comma, *match), max(0, need.low - 1), (need.high or need.low) - 1)
        rest = others if need.high else _repeat(builder, (*comma, *builder.item(case.rest)))
        options.append((*match, *more, *rest))
    return builder.rule(*options)


def _by_halves(case: Array, need: Contains, builder: Builder) -> Rule:
    """A match is in one half of the items or the other."""
    comma, item = builder.comma, builder.item(case.rest)
    match = builder.rule(builder.item(join(case.rest, (need.goal,))))

    @cache
    def run(count: int) -> Rule:
        half = count // 2
        return builder.rule((run(half), *comma, run(count - half)) if half else item)

    @cache
    def up_to(count: int) -> Rule:
        if not (half := count // 2):
            return run(1)
        return builder.rule((up_to(half),), (run(half), *comma, up_to(count - half)))

    @cache
    def matching(count: int, is_full: bool) -> Rule:
        """Exactly this many items, or else at most this many, with a match among them."""
        if not (half := count // 2):
            return match
        return split(half, count - half, is_full, [] if is_full else [(matching(half, False),)])

    def split(first: int, second: int, is_full: bool, shorter: list[Production]) -> Rule:
        return builder.rule(
            *shorter,
            (matching(first, True), *comma, (run if is_full else up_to)(second)),
            (run(first), *comma, matching(second, is_full)),
        )

    least = matching(case.low, True)
    if case.high is not None:
        more = case.high - case.low
        return split(case.low, more, False, [(least,)]) if more else least
    unbounded = Machine([(least, found := Rule()), (run(case.low), lacking := Rule())])
    found.productions = [(), (*comma, *item, found)]
    lacking.productions = [(*comma, *item, lacking), (*comma, match, found)]
    return unbounded


def _repeat(
    builder: Builder, body: Production, low: int = 0, high: int | None = None
) -> Production:
    return () if high == 0 else (Repeat(builder.rule(body), low, high),)


def _is_exact(goals: list[Goal], builder: Builder) -> bool:
    """True only if the rules for these goals will have no gap."""
    goals, seen = list(dict.fromkeys(goals)), set(goals)
    for goal in goals:
        for case in builder.solver.solve(goal):
            inner: list[Goal] = []
            is_plain = not case.gaps and len(goals) <= _MAX_INSPECTED
            if isinstance(case, Object):
                is_plain &= not case.needed_rules and case.low <= len(case.required)
                inner += [*case.goals(None, surely=False).values(), *[r.goal for r in case.rules]]
            elif isinstance(case, Array):
                is_plain &= not (case.contains or case.unique)
                inner += [*case.prefix, case.rest]
            elif isinstance(case, Number):
                is_plain &= len(builder.number(case)) == 1
            elif isinstance(case, String):
                is_plain &= len(builder.text(case.texts(), case.place)) == 1
            if not is_plain:
                return False
            goals += [each for each in dict.fromkeys(inner) if each not in seen]
            seen.update(inner)
    return True
