"""Rules for any unbroken part of a text: its suffix automaton, which is linear in the text."""

from maskd.grammar import cfg


def rules(text: str) -> cfg.Rule:
    """A quote has at least one character."""
    edges = _suffix_automaton(text)
    states = [cfg.Rule([()] if number else []) for number in range(len(edges))]
    for rule, row in zip(states, edges, strict=True):
        rule.productions += [(char, states[target]) for char, target in row.items()]
    return states[0]


def _suffix_automaton(text: str) -> list[dict[str, int]]:
    """Blumer's construction, a character at a time."""
    edges: list[dict[str, int]] = [{}]
    links, lengths, last = [-1], [0], 0

    def add(row: dict[str, int], link: int, length: int) -> int:
        edges.append(row)
        links.append(link)
        lengths.append(length)
        return len(edges) - 1

    for char in text:
        state, last = last, add({}, 0, lengths[last] + 1)
        while state >= 0 and char not in edges[state]:
            edges[state][char], state = last, links[state]
        if state < 0:
            continue
        links[last] = target = edges[state][char]
        if lengths[state] + 1 < lengths[target]:
            twin = add(dict(edges[target]), links[target], lengths[state] + 1)
            links[target] = links[last] = twin
            while state >= 0 and edges[state].get(char) == target:
                edges[state][char], state = twin, links[state]
    return edges
