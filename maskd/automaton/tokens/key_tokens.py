"""The tokens that only go on with the fixed text of an object's keys, and which keys each fits.

One token may fit hundreds of numbered keys. This does not depend on which keys have been used, so
it is worked out once, and each step then costs a test of bits for each token.
"""

from collections import defaultdict

from maskd.automaton.branches import Branch
from maskd.automaton.tokens.trie import Node


def find(branch: Branch, root: Node) -> dict[int, int]:
    """For each token that ends within the text after the branch's head, its entries as bits."""
    fitting, beyond = defaultdict[int, int](int), set[int]()
    stack = [(below, root) for below in branch.branches]
    while stack:
        branch, node = stack.pop()
        for byte in map(ord, branch.text):
            if (child := node.children().get(byte)) is None:
                break
            node = child
            for token in node.finished().tolist():
                fitting[token] |= branch.bits
        else:
            if branch.rest is None:
                stack += [(below, node) for below in branch.branches]
            else:
                beyond.update(
                    t for child in node.children().values() for t in child.tokens().tolist()
                )
    return {token: bits for token, bits in fitting.items() if token not in beyond}
