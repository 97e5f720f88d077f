"""Finding and changing what a state remembers of the groups that it has entered."""

from maskd.grammar.automaton import keys
from maskd.grammar.automaton.groups import Inside, KeyEnd, Memory
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re


def key_end(tail: Re) -> KeyEnd | None:
    """The KeyEnd of this tail, if the terminal before it is a free key."""
    head = tail.parts[0] if tail.op is Op.CAT else tail
    return head if type(head) is KeyEnd else None


def with_head(head: Re, tail: Re) -> Re:
    return a.cat(head, tail.parts[1]) if tail.op is Op.CAT else head


def open_groups(state: Re) -> list[Inside]:
    """Where the state stands in each group that it has entered."""
    found, stack, met = [], [state], set()
    while stack:
        if (node := stack.pop()) not in met:
            met.add(node)
            if isinstance(node, Inside):
                found.append(node)
            elif node.op is Op.CAT or node.op is Op.ALT:
                stack += node.parts
    return found


def without_text(state: Re) -> Re:
    """The state, but for the bytes of any key that is being written."""
    if type(state) is KeyEnd:
        return state.blank
    if state.op is Op.ALT:
        return a.alt(*map(without_text, state.parts))
    if state.op is Op.CAT:
        head, tail = state.parts
        # Only the first two places can hold them.
        end = key_end(tail)
        return a.cat(without_text(head), with_head(end.blank, tail) if end else tail)
    return state


def without_keys(state: Re) -> Re:
    """A state that allows all that this one does, and that few lists of keys lead to."""
    if isinstance(state, Inside) and (state.memory.free or type(state) is KeyEnd):
        return state.having(
            Memory(state.memory.used, unknown=min(state.memory.free, state.group.counts.low))
        )
    if state.op is Op.TERMINAL and isinstance(inner := state.parts[0], keys.Unseen):
        return a.terminal(inner.base)
    if state.op is Op.ALT:
        return a.alt(*map(without_keys, state.parts))
    return a.cat(*map(without_keys, a.sequence(state))) if state.op is Op.CAT else state


def cost_of_keys(state: Re) -> int:
    """About the most bytes that keeping clear of its keys adds to the ending after a token."""
    cost = 0
    for place in open_groups(state):
        group, memory = place.group, place.memory
        if group.free:
            longest = max(memory.seen.longest, len(getattr(place, "text", b"")))
            coming = max(1, group.counts.low - memory.entries)
            cost += 2 * longest + coming * (group.supply.length(memory.free + coming) or longest)
    return cost
