"""Turning the rules that need no stack into terminals, whose masks cost far less."""

import contextlib
import itertools
from collections.abc import Iterable

from maskd.grammar import cfg
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import machines
from maskd.grammar.regular.algebra import Re, TooComplex

_MAX_CYCLE = 64


def collapse(root: cfg.Rule, kept: Iterable[cfg.Rule]) -> None:
    """Rewrites the rules in place, except those in `kept`. They match the same texts as before."""
    leaves = set(kept)
    writer = _Writer()
    cycles = list(cfg.cycles(root, leaves))
    users: dict[cfg.Rule, set[int]] = {root: {-1}}
    for number, cycle in enumerate(cycles):
        for other in (other for rule in cycle for other in cfg.calls(rule)):
            users.setdefault(other, set()).add(number)
    for number, cycle in enumerate(cycles):
        for rule in cycle:
            rule.productions = writer.productions(rule)
        with contextlib.suppress(TooComplex):
            writer.solve(cycle, [rule for rule in cycle if users[rule] != {number}])
    for rule in cfg.reachable(root, leaves):
        if rule not in leaves:
            rule.productions = [sum((_runs(s, leaves) for s in p), ()) for p in rule.productions]


def language_of(rule: cfg.Rule) -> Re | None:
    """The rule's language, if the rule is one terminal."""
    match rule.productions:
        case [(Re() as language,)]:
            return language
    return None


class _Writer:
    def __init__(self) -> None:
        self._sizes = machines.Sizes()
        self._regular: dict[cfg.Rule, Re] = {}

    def productions(self, rule: cfg.Rule) -> list[cfg.Production]:
        bodies = list(map(self._production, rule.productions))
        whole = [body[0] for body in bodies if len(body) == 1 and isinstance(body[0], Re)]
        others = [body for body in bodies if len(body) > 1 or not isinstance(body[0], Re)]
        with contextlib.suppress(TooComplex):
            return [(self._sizes.checked(machines.either(*whole)),), *others] if whole else others
        return bodies

    def solve(self, cycle: list[cfg.Rule], entries: list[cfg.Rule]) -> None:
        """Rules that call each other only last, or only first, are a graph. Raises TooComplex."""
        if len(cycle) == 1 and (language := language_of(cycle[0])):
            self._regular[cycle[0]] = language
            return
        numbers = {rule: number for number, rule in enumerate(cycle)}
        for is_right in (True, False) if len(cycle) <= _MAX_CYCLE else ():
            if (graph := _graph(numbers, is_right)) is not None:
                rows, exits = graph
                for rule in entries:
                    own = {numbers[rule]: a.EMPTY}
                    starts, ends = (own, exits) if is_right else (exits, own)
                    self._regular[rule] = machines.solve(rows, starts, ends, self._sizes)
                    rule.productions = [(self._regular[rule],)]
                return

    def _production(self, production: cfg.Production) -> cfg.Production:
        """Never empty, and with its neighbouring terminals joined."""
        result: list[cfg.Symbol] = []
        symbols = filter(lambda symbol: symbol is not a.EMPTY, map(self._symbol, production))
        for _, group in itertools.groupby(symbols, lambda symbol: isinstance(symbol, Re)):
            run = list(group)
            if languages := [symbol for symbol in run if isinstance(symbol, Re)]:
                with contextlib.suppress(TooComplex):
                    run = [self._sizes.checked(a.cat(*languages))]
            result += run
        return tuple(result) or (a.EMPTY,)

    def _symbol(self, symbol: cfg.Symbol) -> cfg.Symbol:
        if isinstance(symbol, cfg.Repeat) and symbol.rule in self._regular:
            with contextlib.suppress(TooComplex):
                item = self._regular[symbol.rule]
                return self._sizes.checked(a.repeat(item, symbol.low, symbol.high))
        if isinstance(symbol, str):
            return a.literal(symbol)
        return self._regular.get(symbol, symbol) if isinstance(symbol, cfg.Rule) else symbol


def _graph(
    numbers: dict[cfg.Rule, int], is_right: bool
) -> tuple[list[dict[int, Re]], dict[int, Re]] | None:
    """Its edges, and the texts by which each rule leaves it. None if the rules need a stack."""
    rows: list[dict[int, Re]] = [{} for _ in numbers]
    exits: dict[int, Re] = {}
    for rule, number in numbers.items():
        for production in rule.productions:
            *rest, call = production if is_right else reversed(production)
            if isinstance(call, Re):
                rest.append(call)
            texts = [symbol for symbol in rest if isinstance(symbol, Re)]
            if len(texts) < len(rest) or len(texts) > 1:
                return None
            text = a.cat(*texts)
            if isinstance(call, Re) or (isinstance(call, cfg.Repeat) and call[1:] == (0, 1)):
                exits[number] = machines.either(exits.get(number, a.NOTHING), text)
                call = call.rule if isinstance(call, cfg.Repeat) else call
            if isinstance(call, cfg.Rule) and call in numbers:
                start, end = (number, numbers[call]) if is_right else (numbers[call], number)
                rows[start][end] = machines.either(rows[start].get(end, a.NOTHING), text)
            elif not isinstance(call, Re):
                return None
    return rows, exits


def _runs(symbol: cfg.Symbol, leaves: set[cfg.Rule]) -> cfg.Production:
    """`(x | rule)*` is `x* (rule x*)*`, in which a run of `x` is one terminal."""
    if not isinstance(symbol, cfg.Repeat) or symbol.high is not None or symbol.low > 1:
        return (symbol,)
    match symbol.rule.productions:
        case [(Re() as item,), *others] if others and symbol.rule not in leaves:
            step = cfg.Rule([(cfg.Rule(others), a.repeat(item))])
            more = cfg.Repeat(step, 0, None)
            if symbol.low:
                return cfg.Rule([(a.repeat(item, 1),), (step,)]), more
            return a.repeat(item), more
    return (symbol,)
