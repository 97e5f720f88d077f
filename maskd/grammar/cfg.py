"""A context-free grammar over JSON's tokens, which either backend can be given."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from maskd.grammar.regular.algebra import NOTHING, Re


class Rule:
    __slots__ = ("productions",)

    def __init__(self, productions: Iterable[Production] = ()) -> None:
        self.productions = list(productions)


class Repeat(NamedTuple):
    rule: Rule
    low: int
    high: int | None


class Text(NamedTuple):
    """A JSON string, quotes included, whose value is in the language."""

    language: Re


# A str, Re or Text is one whole token: llguidance's lexer is greedy, and never backs out of one.
Symbol = str | Re | Text | Rule | Repeat
Production = tuple[Symbol, ...]


class Keyed(NamedTuple):
    """A member or an item that one token, its key, tells apart from the others.

    Keys are equal if their bytes are, or if both are JSON for the same value.
    """

    before: Production
    key: str | Re | Text
    after: Production

    @property
    def production(self) -> Production:
        return *self.before, self.key, *self.after


def times(low: int, high: int | None) -> str:
    """A repetition's bounds, as EBNF and Lark both write them."""
    return f"{{{low},{'' if high is None else high}}}"


def rules_in(production: Production) -> Iterator[Rule]:
    for symbol in production:
        if isinstance(symbol, Rule | Repeat):
            yield symbol if isinstance(symbol, Rule) else symbol.rule


def needs(production: Production) -> list[Rule]:
    return list(rules_in(tuple(s for s in production if not isinstance(s, Repeat) or s.low)))


def reachable(root: Rule) -> list[Rule]:
    order, seen = [root], {root}
    for rule in order:
        for production in rule.productions:
            for other in rules_in(production):
                if other not in seen:
                    seen.add(other)
                    order.append(other)
    return order


def finite_rules(root: Rule) -> set[Rule]:
    """The rules that match some text."""
    waiting: dict[Rule, list[tuple[Rule, set[Rule]]]] = defaultdict(list)
    ready = []
    for rule in reachable(root):
        for production in rule.productions:
            if NOTHING not in production:
                missing = set(needs(production))
                for other in missing:
                    waiting[other].append((rule, missing))
                if not missing:
                    ready.append(rule)
    finite = set()
    while ready:
        finite.add(done := ready.pop())
        for rule, missing in waiting.pop(done, ()):
            missing.remove(done)
            if not missing:
                ready.append(rule)
    return finite


def prune(finite: set[Rule]) -> None:
    """Drops every way into a dead end, so that no mask can be empty."""
    for rule in finite:
        rule.productions = [
            tuple(s for s in production if not isinstance(s, Repeat) or s.rule in finite)
            for production in rule.productions
            if NOTHING not in production and finite.issuperset(needs(production))
        ]
