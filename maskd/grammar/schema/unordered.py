"""Members or items that come in any order, none of them twice."""

from collections.abc import Sequence

from maskd.grammar import keys
from maskd.grammar.cfg import Counts, Keyed, Production, Rule, Unordered
from maskd.grammar.regular import algebra
from maskd.grammar.schema.builder import Builder
from maskd.grammar.symbols import spell

# At most this many free keys are listed, to show that a minimum can be met.
MAX_FREE_MINIMUM = 1024
# Plain rules need one for each set of entries.
MAX_PLAIN_ENTRIES = 8


def rule(
    required: Sequence[Production],
    optional: Sequence[Production],
    free: Sequence[Keyed],
    low: int,
    high: int | None,
    builder: Builder,
    gates: tuple[int, ...] | None = None,
    has_endless_keys: bool = False,
    has_plain_names: bool = False,
) -> Rule:
    """One entry or more. `Counts` describes `gates` and `has_endless_keys`.

    `has_plain_names` is for a JSON object each of whose named keys has a letter or a digit.
    """
    if high is not None and high <= len(required):
        optional, free, gates = (), (), gates and (0,) * len(gates)
    named = (*required, *optional)
    is_auto = builder.spec.key_order == "auto" and gates is None
    in_order = is_auto and len(required) > 1
    low = max(1, low, len(required))
    has_endless_keys &= bool(free) and high is None
    counts = Counts(len(named), len(required), low, high, gates, in_order, has_endless_keys)
    is_uncounted = high is None and low == max(1, len(required))
    if is_auto and is_uncounted and has_plain_names and optional and (has_endless_keys or not free):
        counts = counts._replace(is_forgettable=True)
    if (len(named) < 2 and not free) or builder.spec.plain_rules:
        return _by_sets(counts, named, builder)
    content = counts, named, tuple(free)
    if content not in builder.unordered:
        supplies = _supplies(free, counts.low - len(required))
        builder.unordered[content] = Unordered(
            counts, named, supplies, builder.comma, builder.whole_entry_pattern()
        )
    return builder.unordered[content]


def _supplies(free: Sequence[Keyed], needed: int) -> dict[Keyed, int]:
    if needed <= 1:
        return dict.fromkeys(free, 1)
    # The keys of entries with different values are disjoint, and those of the others may not be.
    supplies, languages, counted = {}, dict[Production, algebra.Re](), dict[Production, int]()
    for entry in dict.fromkeys(free):
        language = algebra.alt(languages.get(entry.after, algebra.NOTHING), spell(entry.key))
        count = keys.supply(language).count(needed)
        supplies[entry] = count - counted.get(entry.after, 0)
        languages[entry.after], counted[entry.after] = language, count
    return supplies


def _by_sets(counts: Counts, named: Sequence[Production], builder: Builder) -> Rule:
    rules: dict[int, Rule] = {}
    required = (1 << counts.required) - 1
    for used in reversed(range(1 << len(named))):
        count = used.bit_count()
        options: list[Production] = [()] * (used & required == required and count >= counts.low)
        if counts.high is None or count < counts.high:
            lead = builder.comma if used else ()
            unused = (n for n in range(len(named)) if counts.unused(used) >> n & 1)
            options += [(*lead, *named[n], rules[used | 1 << n]) for n in unused]
        rules[used] = builder.rule(*options)
    return rules[0]
