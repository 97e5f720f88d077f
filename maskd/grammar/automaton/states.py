"""A grammar as an automaton over bytes, built only as far as it is walked."""

from collections.abc import Sequence
from functools import partial

from maskd.grammar import cfg
from maskd.grammar.automaton import groups, memories
from maskd.grammar.automaton.build import FlatRules
from maskd.grammar.automaton.groups import Forgets
from maskd.grammar.automaton.shortest import Shortest
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re


class Automaton:
    """A state is the language of what may still follow."""

    def __init__(self, flat: FlatRules, forgets: Forgets = Forgets.NOTHING) -> None:
        self.endings = Shortest()
        self._flat, self.forgets = flat, forgets
        self._nodes: dict[int, Re] = {}
        counted = (n for n in flat.nodes if n[0] == Op.CALL.value and n[1])
        self.has_free_keys = any(len(parts) > 1 + data[0].named for _, parts, data in counted)
        self.start = self._node(0)

    def steps(self, state: Re) -> a.Steps:
        # Innermost first and without recursion, since a thousand rules may start each other.
        stack = [state]
        while stack:
            node = stack[-1]
            if not node.derived and (missing := [p for p in self._firsts(node) if not p.derived]):
                stack += missing
            else:
                steps = stack.pop().steps
        return steps

    def after(self, state: Re, text: bytes) -> Re:
        """The state after this byte. Unlike `steps`, it records the bytes of a free key."""
        for byte in text:
            if self.has_free_keys and (noted := self._noting(state, byte)):
                state = noted
                continue
            if not state.derived:
                self.steps(state)
            state = state.after(byte)
        return state

    def terminals(self, state: Re) -> list[tuple[Re, Re]]:
        """Each terminal that may match the next byte, and what follows that terminal."""
        found, stack, seen = [], [(state, a.EMPTY)], set()
        while stack:
            if (item := stack.pop()) in seen:
                continue
            seen.add(item)
            node, tail = item
            if node.op is Op.TERMINAL:
                found.append(item)
            elif node.op is Op.CAT:
                stack += [(node.parts[1], tail)] * node.parts[0].nullable
                stack.append((node.parts[0], a.cat(node.parts[1], tail)))
            elif node.op is Op.REPEAT:
                stack.append((node.parts[0], a.cat(a.after_first(node), tail)))
            else:
                stack += [(part, tail) for part in self._firsts(node)]
        return found

    def _noting(self, state: Re, byte: int) -> Re | None:
        """None unless the byte belongs to a free key."""
        moved = [(t.parts[0].after(byte), t.data, tail) for t, tail in self.terminals(state)]
        options, is_key = [], False
        for rest, slack, tail in moved:
            if rest is not a.NOTHING:
                if end := memories.key_end(tail):
                    tail, is_key = memories.with_head(end.noting(byte), tail), True
                options.append((a.terminal(rest, slack), tail))
        return a.alt(*[a.cat(*option) for option in options]) if is_key else None

    def _firsts(self, node: Re) -> Sequence[Re]:
        if isinstance(node, a.Call):
            return (node.expand(),)
        return node.parts[:1] if node.op is Op.CAT and not node.parts[0].nullable else node.parts

    def _node(self, number: int) -> Re:
        if number not in self._nodes:
            op, parts, data = self._flat.nodes[number]
            if Op(op) is Op.CALL:
                body, nullable, ending = data
                write = partial(self._group, body, parts) if parts else partial(self._node, body)
                node: Re = a.Lazy(nullable, write)
                self.endings[node] = ending
            else:
                node = a.build(Op(op), [self._node(part) for part in parts], data)
            self._nodes[number] = node
        return self._nodes[number]

    def _group(self, counts: cfg.Counts, parts: tuple[int, ...]) -> Re:
        group = groups.Group(counts, list(map(self._node, parts)), self.forgets)
        return group.between(groups.Memory())
