"""A grammar as an automaton over bytes, built only as far as it is walked."""

from collections.abc import Sequence

from maskd.grammar.automaton.build import Table
from maskd.grammar.automaton.shortest import Shortest
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re


class Automaton:
    """A state is the language of what may still follow."""

    def __init__(self, table: Table) -> None:
        self.endings = Shortest()
        self._table = table
        self._nodes: dict[int, Re] = {}
        self._bodies: dict[Re, int] = {}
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
        for byte in text:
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

    def _firsts(self, node: Re) -> Sequence[Re]:
        if isinstance(node, a.Call):
            node.body = self._node(self._bodies[node])
            return (node.body,)
        return node.parts[:1] if node.op is Op.CAT and not node.parts[0].nullable else node.parts

    def _node(self, number: int) -> Re:
        if number not in self._nodes:
            op, parts, data = self._table.nodes[number]
            if Op(op) is Op.CALL:
                node: Re = a.Call(data[1])
                self._bodies[node], _, self.endings[node] = data
            else:
                node = a.build(Op(op), [self._node(part) for part in parts], data)
            self._nodes[number] = node
        return self._nodes[number]
