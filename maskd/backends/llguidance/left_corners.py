"""Rewriting rules so that an Earley parser predicts few productions at a time.

A mask makes a parser's row for each of some thousand tokens, and a row's cost is quadratic in its
productions. Where an expression may start, those are all the levels of a language's operators. So a
rule that predicts many is joined with the rules that it may begin with, its *left corners*, into
one automaton. That reads the first terminal, and only then predicts what may follow it.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable

from maskd.grammar import cfg
from maskd.grammar.regular import machines
from maskd.grammar.regular.algebra import TooComplex

_FEW_PRODUCTIONS = 16
# In productions visited or written, for a whole grammar. The remaining rules stay as they are.
_MAX_WORK = 300_000
_MAX_STATES = 1000

# A rule, and what is left of one of its productions.
_Item = tuple[cfg.Rule, cfg.Production]
# For each state, the symbol that leads to each next state.
_Ways = dict[cfg.Rule, dict[cfg.Rule, cfg.Symbol]]


def rewrite(root: cfg.Rule, kept: Collection[cfg.Rule], phrases: Collection[cfg.Rule]) -> None:
    """Changes the rules in place, except those in and under `kept`. Each keeps its texts.

    The rules that are not among `phrases` each stand for a terminal, and are joined to no phrase.
    """
    rewriter = _Rewriter(cfg.reachable(root, kept), kept, phrases)
    order, seen = [root], {root, *kept}
    for rule in order:
        for called in rewriter.rewrite(rule):
            if called not in seen:
                seen.add(called)
                order.append(called)


class _Rewriter:
    def __init__(
        self, rules: list[cfg.Rule], kept: Collection[cfg.Rule], phrases: Collection[cfg.Rule]
    ) -> None:
        self._bodies = {rule: rule.productions for rule in rules if rule not in kept}
        self._phrases, self._work = set(phrases), 0
        self._choices: dict[tuple[frozenset[cfg.Symbol], bool], cfg.Rule] = {}

    def rewrite(self, rule: cfg.Rule) -> list[cfg.Rule]:
        """Returns the rules that it calls, apart from its own states."""
        with contextlib.suppress(TooComplex):
            if rule in self._bodies:
                first, onward = self._left_corners(rule)
                if len(first) + sum(map(len, onward.values())) > _FEW_PRODUCTIONS:
                    return self._write(rule, *self._automaton(rule, first, onward))
        return cfg.calls(rule)

    def _automaton(
        self, rule: cfg.Rule, first: list[_Item], onward: dict[cfg.Rule, list[_Item]]
    ) -> tuple[machines.Minimal, list[cfg.Symbol]]:
        """Also returns the symbol that each of its letters stands for."""
        letters: dict[cfg.Symbol, int] = {}

        def closed(items: list[_Item]) -> frozenset[_Item]:
            ended = set[cfg.Rule]()
            for owner, rest in items:
                if not rest and owner not in ended:
                    ended.add(owner)
                    items += onward.get(owner, ())
            self._spend(len(items))
            return frozenset(item for item in items if item[1] or item[0] is rule)

        def moves(items: frozenset[_Item]) -> dict[int, frozenset[_Item]]:
            targets = defaultdict(list)
            for owner, rest in items:
                if rest:
                    letter = letters.setdefault(self._plain(rest[0]), len(letters))
                    targets[letter].append((owner, rest[1:]))
            return {letter: closed(target) for letter, target in targets.items()}

        states, edges = machines.explore(closed(first), moves, _MAX_STATES)
        final = (number for number, items in enumerate(states) if (rule, ()) in items)
        machine = machines.minimal(edges, final)
        assert machine, "dead ends have been dropped"
        return machine, list(letters)

    def _left_corners(self, rule: cfg.Rule) -> tuple[list[_Item], dict[cfg.Rule, list[_Item]]]:
        """The items that begin with no left corner, and those that each one's end moves on."""
        corners, first, onward = [rule], list[_Item](), {rule: list[_Item]()}
        for owner in corners:
            self._spend(len(self._bodies[owner]))
            for body in self._bodies[owner]:
                head = body[0] if body else None
                if not isinstance(head, cfg.Rule) or not self._may_join(rule, head):
                    first.append((owner, body))
                    continue
                if head not in onward:
                    corners.append(head)
                onward.setdefault(head, []).append((owner, body[1:]))
        return first, onward

    def _may_join(self, rule: cfg.Rule, other: cfg.Rule) -> bool:
        return other in self._bodies and (rule in self._phrases) == (other in self._phrases)

    def _plain(self, symbol: cfg.Symbol) -> cfg.Symbol:
        """What it stands for, if it is only another name. No rule is a name for itself."""
        while isinstance(symbol, cfg.Rule):
            match self._bodies.get(symbol):
                case [(inner,)]:
                    symbol = inner
                case _:
                    break
        return symbol

    def _write(
        self, rule: cfg.Rule, machine: machines.Minimal, symbols: list[cfg.Symbol]
    ) -> list[cfg.Rule]:
        """Each state gets a rule for the text from there on."""
        states, ways = [cfg.Rule() for _ in machine.edges], _Ways()
        last = {state for state, row in zip(states, machine.edges, strict=True) if not row}
        for number, (state, row) in enumerate(zip(states, machine.edges, strict=True)):
            options = defaultdict(list)
            for letter, target in row:
                options[states[target]].append(symbols[letter])
            ways[state] = {to: self._one_of(found, number == 0) for to, found in options.items()}
            state.productions = [(s,) if to in last else (s, to) for to, s in ways[state].items()]
            state.productions += [()] * (number in machine.final)
        calls = cfg.rules_in(symbol for row in ways.values() for symbol in row.values())
        start, entries = states[0].productions, set(ways[states[0]])
        cycles = list(cfg.cycles(states[0], calls))
        for cycle in cycles:
            entries.update({target for state in cycle for target in ways[state]} - set(cycle))
        for cycle in cycles:
            if len(cycle) > 1 or cycle[0] in ways[cycle[0]]:
                self._write_cycle(cycle, entries.intersection(cycle), ways)
        rule.productions = start
        return calls

    def _write_cycle(self, cycle: list[cfg.Rule], entries: Iterable[cfg.Rule], ways: _Ways) -> None:
        """Its rules recurse to the left. To the right, each round would slow all later ones."""
        inside, exits = set(cycle), dict[cfg.Rule, cfg.Production]()
        for state in cycle:
            if found := [body for body in state.productions if inside.isdisjoint(body[1:])]:
                exits[state] = found[0] if len(found) == 1 else (cfg.Rule(found),)
        for entry in entries:
            up_to = {state: cfg.Rule([()] * (state is entry)) for state in cycle}
            for state in cycle:
                self._spend(len(ways[state]))
                for target in inside.intersection(ways[state]):
                    up_to[target].productions.append((up_to[state], ways[state][target]))
            entry.productions = [(up_to[state], *rest) for state, rest in exits.items()]

    def _one_of(self, symbols: list[cfg.Symbol], is_first: bool) -> cfg.Symbol:
        """Shared, so that a row predicts it once.

        It is rewritten in turn, which joins alternatives that begin alike. Not if it comes first in
        a rule, since it could then become a name for itself.
        """
        if len(symbols) == 1:
            return symbols[0]
        if (key := (frozenset(symbols), is_first)) not in self._choices:
            choice = self._choices[key] = cfg.Rule((symbol,) for symbol in symbols)
            if not is_first:
                self._bodies[choice] = choice.productions
            if not self._phrases.isdisjoint(symbols):
                self._phrases.add(choice)
        return self._choices[key]

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise TooComplex
