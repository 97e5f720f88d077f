"""Merging the copies of rules that turned out alike. A mask's cost grows with the rules."""

from collections.abc import Callable, Collection

from maskd.grammar import cfg
from maskd.grammar.regular.algebra import EMPTY

# Only a long chain of rules takes more, and it has nothing to merge.
_MAX_ROUNDS = 100


def merge(root: cfg.Rule, leaves: Collection[cfg.Rule]) -> None:
    """Rewrites the rules in place. They must hold no dead end."""
    rules = [rule for rule in cfg.reachable(root, leaves) if rule not in leaves]
    same: dict[cfg.Rule, cfg.Rule] = {}
    for rule in rules:
        rule.productions = [tuple(s for s in p if s is not EMPTY) for p in rule.productions]
        match rule.productions:
            case [(cfg.Rule() as other,)]:
                same[rule] = other

    def innermost(rule: cfg.Rule) -> cfg.Rule:
        while rule in same:
            rule = same[rule]
        return rule

    for rule in rules:
        rule.productions = _renamed(rule, innermost)
    rules = [rule for rule in cfg.reachable(root, leaves) if rule not in leaves]
    # All start as alike, and are told apart until nothing changes.
    leaders, count = dict.fromkeys(rules, root), 1
    for _ in range(_MAX_ROUNDS):
        by_body: dict[object, cfg.Rule] = {}
        bodies = [(leaders[r], frozenset(_renamed(r, lambda o: leaders.get(o, o)))) for r in rules]
        leaders.update((r, by_body.setdefault(b, r)) for r, b in zip(rules, bodies, strict=True))
        if len(by_body) == count:
            for rule in by_body.values():
                rule.productions = _renamed(rule, lambda other: leaders.get(other, other))
            return
        count = len(by_body)


def _renamed(rule: cfg.Rule, rename: Callable[[cfg.Rule], cfg.Rule]) -> list[cfg.Production]:
    def renamed(symbol: cfg.Symbol) -> cfg.Symbol:
        if isinstance(symbol, cfg.Repeat):
            return symbol._replace(rule=rename(symbol.rule))
        return rename(symbol) if isinstance(symbol, cfg.Rule) else symbol

    return list(dict.fromkeys(tuple(map(renamed, body)) for body in rule.productions))
