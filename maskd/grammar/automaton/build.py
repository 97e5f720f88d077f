"""Writing rules as a flat list of expressions over bytes, which may call each other."""

import contextlib
import graphlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from maskd.grammar import cfg
from maskd.grammar.automaton import shortest
from maskd.grammar.automaton.rule_texts import shortest_texts
from maskd.grammar.automaton.symbols import Symbols
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re
from maskd.grammar.spec import Refused

_MAX_LEFT_RECURSIVE = 300


class FlatRules(NamedTuple):
    # (op, the numbers of its parts, data), the root first. A call's data is its body's number,
    # whether it is nullable, and its shortest text. For a cfg.Unordered, the parts are those of
    # its Group, and its counts stand in place of the body.
    nodes: list[tuple[int, tuple[int, ...], Any]]
    # The most bytes that a shortest ending has, from any point. Infinite if no bound is known.
    longest_ending: float


def write(root: cfg.Rule) -> FlatRules:
    """Raises Refused."""
    return _Writer(root).flat()


class _Writer:
    def __init__(self, root: cfg.Rule) -> None:
        self._root, self._rules = root, cfg.reachable(root)
        self._shortest, self._calls = shortest.Shortest(), dict[cfg.Rule, a.Call]()
        self._symbols = Symbols(self._calls.__getitem__)
        texts = shortest_texts(self._rules, lambda s: self._shortest[self._symbols.symbol(s)])
        self._calls |= {rule: a.Call(texts.get(rule) == b"") for rule in self._rules}
        self._shortest.update({self._calls[rule]: texts.get(rule) for rule in self._rules})
        self._bodies: dict[Re, Re] = {}
        self._groups: dict[Re, cfg.Unordered] = {}
        for rule, call in self._calls.items():
            if isinstance(rule, cfg.Unordered):
                self._groups[call] = rule
            else:
                self._bodies[call] = self._symbols.body(rule)

    def flat(self) -> FlatRules:
        root: Re = self._calls[self._root]
        longest = self._longest_ending()
        self._remove_left_recursion()
        order, numbers = [root], {root: 0}

        def number(node: Re) -> int:
            if node not in numbers:
                numbers[node] = len(order)
                order.append(node)
            return numbers[node]

        nodes = []
        for node in order:
            data, parts = node.data, a.sequence(node) if node.op is Op.CAT else node.parts
            if group := self._groups.get(node):
                data, parts = (
                    (group.counts, False, self._shortest[node]),
                    self._symbols.parts(group),
                )
            elif node.op is Op.CALL:
                data = number(self._bodies[node]), node.nullable, self._shortest[node]
            nodes.append((node.op.value, tuple(map(number, parts)), data))
        return FlatRules(nodes, longest)

    def _longest_ending(self) -> float:
        longest = shortest.LongestEnding(self._shortest)
        needs = {r: {o for p in r.productions for o in cfg.rules_in(p)} for r in self._rules}
        for rule in _without_cycles(needs):
            call = self._calls[rule]
            if not isinstance(rule, cfg.Unordered):
                longest[call] = longest[self._bodies[call]]
            elif not rule.free:
                # Any one entry, and then at most as much as a shortest whole.
                separator, *entries = self._symbols.parts(rule)
                entry = longest[a.cat(separator, a.alt(*entries))]
                longest[call] = entry + self._shortest.length(a.cat(separator, call))
                if rule.counts.gates is not None:
                    # In a fixed order, the cheap entries may have been passed over.
                    longest[call] += sum([entry] * (rule.counts.low - rule.counts.required))
        return longest[self._calls[self._root]]

    def _remove_left_recursion(self) -> None:
        """By Arden's rule: A = A x | y is y x*. Other rules are eliminated as in algebra."""
        starts = {
            call: {first for first, _ in _starts(body, rests=False) if first.op is Op.CALL}
            for call, body in self._bodies.items()
        }
        starts |= {call: set() for call in self._groups}
        settled = set(_without_cycles(starts))
        cyclic = [call for call in starts if call not in settled]
        if len(cyclic) > _MAX_LEFT_RECURSIVE:
            raise Refused(f"a token budget allows {_MAX_LEFT_RECURSIVE} left-recursive rules")
        # For each rule and each rule that it may start with, what follows. EMPTY stands for none.
        follows: dict[Re, dict[Re, Re]] = {call: defaultdict(lambda: a.NOTHING) for call in cyclic}
        for call, row in follows.items():
            for first, rest in _starts(self._bodies[call], rests=True):
                if first not in follows:
                    first, rest = a.EMPTY, a.cat(self._not_empty(first), rest)
                row[first] = a.alt(row[first], rest)
        for call, row in follows.items():
            loop = a.repeat(row.pop(call, a.NOTHING))
            row.update({first: a.cat(rest, loop) for first, rest in row.items()})
            for other in follows.values():
                if (after := other.pop(call, None)) is not None:
                    for first, rest in row.items():
                        other[first] = a.alt(other[first], a.cat(rest, after))
        self._bodies |= {call: row[a.EMPTY] for call, row in follows.items()}

    def _not_empty(self, node: Re) -> Re:
        if (call := a.not_empty(node)) is not node:
            # It only ever starts a body, so nobody asks for its text.
            self._bodies[call], self._shortest[call] = node, None
        return call


def _starts(body: Re, rests: bool) -> Iterator[tuple[Re, Re]]:
    """Each symbol that may match the first byte, and if asked for, what follows it."""
    for option in body.parts if body.op is Op.ALT else (body,):
        while option is not a.EMPTY:
            first, option = option.parts if option.op is Op.CAT else (option, a.EMPTY)
            if first.op is Op.REPEAT and first.parts[0].op is Op.CALL:
                yield first.parts[0], a.cat(a.after_first(first), option) if rests else a.EMPTY
            else:
                yield first, option
            if not first.nullable:
                break


def _without_cycles(needs: dict[Any, set[Any]]) -> list[Any]:
    """The items that lead to no cycle, each after those that it needs."""
    sorter, order = graphlib.TopologicalSorter(needs), list[Any]()
    # After this error, the sorter still gives all that no cycle blocks.
    with contextlib.suppress(graphlib.CycleError):
        sorter.prepare()
    while ready := sorter.get_ready():
        order += ready
        sorter.done(*ready)
    return order
