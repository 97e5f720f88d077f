"""A context-free grammar over JSON's terminals, which either backend can be given."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from maskd._memo import MANY, remember
from maskd.grammar.regular.algebra import NOTHING, Re

# Matches a token that may hold a whole entry: an array item, or a key's colon and its value, and
# then a comma or a closing bracket.
JSON_WHOLE_ENTRY = rb"\[.+[,\]]|:.+[,}]"


class Rule:
    __slots__ = ("__weakref__", "productions")

    def __init__(self, productions: Iterable[Production] = ()) -> None:
        self.productions = list(productions)

    def fields(self) -> dict[str, Any]:
        return {"productions": self.productions}


class Repeat(NamedTuple):
    rule: Rule
    low: int
    high: int | None


class Text(NamedTuple):
    """A JSON string, quotes included, whose value is in the language."""

    language: Re
    # Within its schema, no other string can be under way beside it.
    is_alone: bool = False


# A str, Re or Text is one terminal: llguidance's lexer is greedy, and never backs out of one.
Symbol = str | Re | Text | Rule | Repeat
Production = tuple[Symbol, ...]


class Machine(Rule):
    """The start of a finite automaton, which a backend may write in the form that suits it.

    Each production is empty, or ends in the next state: a rule of the same form that nothing
    outside uses, and never the start.
    """

    __slots__ = ()


class Repeatable(Rule):
    """Members that may have the key of an earlier one, as some schemas' only outputs do."""

    __slots__ = ()


class Keyed(NamedTuple):
    """A member or an item that one terminal, its key, tells apart from the others.

    Keys are equal if their bytes are, or if both are JSON for the same value.
    """

    before: Production
    key: str | Re | Text
    after: Production

    @property
    def production(self) -> Production:
        return *self.before, self.key, *self.after


class Counts(NamedTuple):
    named: int
    # This many of the named entries, from the first on, are required.
    required: int
    # Bounds on the number of all entries. `low` is at least 1, and at least `required`.
    low: int
    high: int | None
    # Only if the named entries keep their order, with free ones last: for each required entry,
    # how many optional ones stand before it.
    gates: tuple[int, ...] | None = None
    # Only without gates: the required entries keep their order, and the others come anywhere.
    in_order: bool = False
    # It is a JSON object that never runs out of keys, so a mask depends on its earlier free keys
    # only where a token could finish one of them again.
    has_endless_keys: bool = False
    # It is a JSON object under `key_order="auto"`, and only the choice of its next key depends on
    # which optional keys it has. A *forgetful* reading lets those repeat.
    is_forgettable: bool = False

    def unused(self, used: int) -> int:
        """A bit for each named entry that is not among these, and does not wait for another."""
        if not self.in_order:
            return ~used
        return ~used & (-1 << self.required | 1 << self.required - self.missing(used))

    def missing(self, used: int) -> int:
        """How many required entries are not among these bits."""
        return self.required - (used & ((1 << self.required) - 1)).bit_count()


class Unordered(Rule):
    """Entries in any order, with a separator between: no named one twice, and no free key twice.

    Plain rules cannot say that, so `productions` are a *loose* reading, which allows any entries.
    A backend that compiles those needs `maskd.backends.no_repeats` beside it. With `counts.gates`
    it stands for a fixed order, whose plain rules would be too many.
    """

    __slots__ = ("counts", "free", "named", "separator", "supplies", "whole_entry_pattern")

    def __init__(
        self,
        counts: Counts,
        named: Sequence[Production],
        free: dict[Keyed, int],
        separator: Production,
        whole_entry_pattern: bytes,
    ) -> None:
        """`free` tells how many distinct keys each adds, as far as `counts.low` needs them.

        `whole_entry_pattern` is a regex for the tokens that may hold a whole entry, or empty if
        none is known.
        """
        self.counts, self.separator, self.whole_entry_pattern = (
            counts,
            separator,
            whole_entry_pattern,
        )
        self.named, self.free, self.supplies = list(named), list(free), list(free.values())
        entry = Helper(self, self.entries())
        super().__init__([(entry, Repeat(Helper(self, [(*separator, entry)]), 0, None))])

    def entries(self) -> list[Production]:
        return [*self.named, *[entry.production for entry in self.free]]

    def is_loose(self, max_named: int) -> bool:
        """Whether a backend that tracks this many named entries gets only the loose reading."""
        return bool(self.free) or len(self.named) > max_named or self.counts.gates is not None

    def lacks_only_repeats(self, max_named: int) -> bool:
        """Whether such a backend can enforce all of it but that endless keys do not repeat."""
        named, required, low, _, gates, _, has_endless_keys, _ = self.counts
        is_simple = gates is None and low == max(1, required)
        return has_endless_keys and is_simple and named <= max_named

    def fields(self) -> dict[str, Any]:
        return super().fields() | {name: getattr(self, name) for name in Unordered.__slots__}


class Helper(Rule):
    """A part of the loose reading of `owner`."""

    __slots__ = ("owner",)

    def __init__(self, owner: Unordered, productions: Iterable[Production]) -> None:
        super().__init__(productions)
        self.owner = owner


class Tally:
    """Tells when the entries that match some text are enough for an Unordered."""

    def __init__(self, rule: Unordered) -> None:
        self._rule, self._required, self._all = rule, 0, 0

    def add(self, index: int) -> bool:
        named, required, low, high, *_ = self._rule.counts
        self._required += index < required
        self._all += 1 if index < named else self._rule.supplies[index - named]
        return self._required == required and low <= min(self._all, low if high is None else high)


def times(low: int, high: int | None) -> str:
    """A repetition's bounds, as EBNF and Lark both write them."""
    return f"{{{low},{'' if high is None else high}}}"


def rules_in(production: Iterable[Symbol], if_optional: bool = True) -> list[Rule]:
    found = []
    for symbol in production:
        if isinstance(symbol, Rule):
            found.append(symbol)
        elif type(symbol) is Repeat and (if_optional or symbol.low):
            found.append(symbol.rule)
    return found


def needs(production: Production) -> list[Rule]:
    return rules_in(production, if_optional=False)


def reachable(root: Rule, leaves: Iterable[Rule] = ()) -> list[Rule]:
    order, seen, closed = [root], {root}, set(leaves)
    for rule in order:
        for production in () if rule in closed else rule.productions:
            # Without `rules_in`, whose calls would take half of the time.
            for symbol in production:
                other = symbol.rule if type(symbol) is Repeat else symbol
                if isinstance(other, Rule) and other not in seen:
                    seen.add(other)
                    order.append(other)
    return order


def calls(rule: Rule) -> list[Rule]:
    return [other for production in rule.productions for other in rules_in(production)]


def cycles(root: Rule, leaves: Iterable[Rule]) -> Iterator[list[Rule]]:
    """The strongly connected components, each after those that it calls, as Tarjan finds them."""
    low, pending, done = {root: 0}, [root], set(leaves)
    stack = [(root, 0, iter(calls(root)))]
    while stack:
        rule, place, called = stack[-1]
        if (other := next(called, None)) is None:
            stack.pop()
            if low[rule] == place:
                done.update(cycle := pending[place:])
                del pending[place:]
                yield cycle
            else:
                low[stack[-1][0]] = min(low[stack[-1][0]], low[rule])
        elif other in done:
            pass
        elif other in low:
            low[rule] = min(low[rule], low[other])
        else:
            low[other] = len(pending)
            stack.append((other, len(pending), iter(calls(other))))
            pending.append(other)


@remember(MANY)
def unordered_in(root: Rule) -> list[Unordered]:
    """The Unordered rules under a root. The answer is cached, so the rules must be final."""
    return [rule for rule in reachable(root) if isinstance(rule, Unordered)]


def may_need_repeats(root: Rule) -> bool:
    return any(type(rule) is Repeatable for rule in reachable(root))


def finite_rules(root: Rule) -> set[Rule]:
    """The rules that match some text."""
    waiting: dict[Rule, list[tuple[Rule, int, set[Rule]]]] = defaultdict(list)
    ready, tallies = [], {}
    for rule in reachable(root):
        productions = rule.productions
        if isinstance(rule, Unordered):
            productions, tallies[rule] = rule.entries(), Tally(rule)
        for index, production in enumerate(productions):
            if NOTHING not in production:
                missing = set(needs(production))
                for other in missing:
                    waiting[other].append((rule, index, missing))
                if not missing:
                    ready.append((rule, index))
    finite = set[Rule]()
    while ready:
        done, index = ready.pop()
        if isinstance(done, Unordered) and not tallies[done].add(index):
            continue
        finite.add(done)
        for rule, index, missing in waiting.pop(done, ()):
            missing.remove(done)
            if not missing:
                ready.append((rule, index))
    return finite


def prune(finite: set[Rule]) -> None:
    """Drops every way into a dead end, so that no mask can be empty."""

    def is_finite(production: Production) -> bool:
        return NOTHING not in production and finite.issuperset(needs(production))

    def pruned(production: Production) -> Production:
        return tuple(s for s in production if not isinstance(s, Repeat) or s.rule in finite)

    for rule in finite:
        # An Unordered's entries are the productions of its helper, and not its own.
        bodies = rule.entries() if isinstance(rule, Unordered) else rule.productions
        symbols = [symbol for body in bodies for symbol in body]
        if NOTHING not in symbols and finite.issuperset(rules_in(symbols)):
            continue
        rule.productions = list(map(pruned, filter(is_finite, rule.productions)))
        if isinstance(rule, Unordered):
            before = [0, *accumulate(map(is_finite, rule.named[rule.counts.required :]))]
            gates = rule.counts.gates and tuple(before[gate] for gate in rule.counts.gates)
            rule.named = list(map(pruned, filter(is_finite, rule.named)))
            rule.counts = rule.counts._replace(named=len(rule.named), gates=gates)
            kept = [n for n, entry in enumerate(rule.free) if is_finite(entry.production)]
            rule.free = [rule.free[n]._replace(after=pruned(rule.free[n].after)) for n in kept]
            rule.supplies = [rule.supplies[n] for n in kept]
