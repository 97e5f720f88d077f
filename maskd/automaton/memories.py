"""Finding and changing what a state remembers of the groups that it has entered."""

from collections.abc import Iterable

from maskd._memo import MANY, remember
from maskd.automaton.calls import Callers
from maskd.automaton.groups import Inside, KeyEnd, Memory
from maskd.grammar import keys
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re

Items = Iterable[tuple[Re, Re]]


def key_end(tail: Re) -> KeyEnd | None:
    """The KeyEnd of this tail, if the terminal before it is a free key."""
    head = tail.parts[0] if tail.op == Op.CAT else tail
    return head if type(head) is KeyEnd else None


def with_head(head: Re, tail: Re) -> Re:
    return a.cat(head, tail.parts[1]) if tail.op == Op.CAT else head


def open_groups(items: Items) -> list[Inside]:
    """Where these items stand in each group that they have entered."""
    return list({place: None for _, tail in items for place in _groups_in(tail)})


@remember(MANY)
def _groups_in(tail: Re) -> list[Inside]:
    found, stack, met = [], [tail], set()
    while stack:
        if (node := stack.pop()) not in met:
            met.add(node)
            if isinstance(node, Inside):
                found.append(node)
            elif isinstance(node, Callers):
                stack += node.tails
            elif node.op == Op.CAT or node.op == Op.ALT:
                stack += node.parts
    return found


def without_keys(items: Items) -> Items:
    """Items that allow all that these do, and that few lists of keys lead to."""
    done: dict[Re, Re] = {}

    def general(node: Re) -> Re:
        if isinstance(node, Inside) and (node.memory.free or type(node) is KeyEnd):
            unknown = min(node.memory.free, node.group.counts.low)
            return node.having(Memory(node.memory.used, unknown=unknown))
        if isinstance(node, keys.Unseen):
            return node.base
        if node not in done and (node.op == Op.ALT or node.op == Op.CAT):
            done[node] = a.build(node.op, list(map(general, node.parts)), None)
        return done.get(node, node)

    return [(general(rest), general(tail)) for rest, tail in items]


def cost_of_keys(items: Items) -> int:
    """About the most bytes that keeping clear of their keys adds to the ending after a token."""
    cost = 0
    for place in open_groups(items):
        group, memory = place.group, place.memory
        if group.free:
            longest = max(memory.seen.longest, len(getattr(place, "text", b"")))
            coming = max(1, group.counts.low - memory.entries)
            cost += 2 * longest + coming * (group.supply.length(memory.free + coming) or longest)
    return cost
