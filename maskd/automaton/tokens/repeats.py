"""Telling quickly that no token can finish a JSON key that its object already has."""

import json
import re
from collections.abc import Sequence

from maskd.automaton import follower, memories
from maskd.grammar import keys
from maskd.grammar.regular.algebra import NOTHING, Re
from maskd_client._wire.keys import TWO_KEYS

# Each text that a token holds between two quotes.
_QUOTED = re.compile(rb'(?=("(?:[^"\\]|\\.)*"))')

_Tree = dict[int, "_Tree"]


class Repeats:
    def __init__(self, tokens: Sequence[bytes]) -> None:
        with_quote = [token for token in tokens if b'"' in token]
        has_two_keys = any(map(TWO_KEYS.search, with_quote))
        quoted = (text for token in with_quote for text in _QUOTED.findall(token))
        # In usual vocabularies, only a key of punctuation fits into one token with its quotes.
        self.is_usual = not has_two_keys and all(map(_is_odd, quoted))
        # The tokens as far as their last quote.
        self._endings: _Tree = {}
        for token in with_quote:
            node = self._endings
            for byte in token[: token.rindex(b'"') + 1]:
                node = node.setdefault(byte, {})

    def is_near(self, exact: follower.State) -> bool:
        """True if a token can finish a repeat, and sometimes if none can."""
        if not self.is_usual:
            return True
        ways = follower.fronts(exact).items
        if any(isinstance(r, keys.Unseen) and _finishes(r.seen, self._endings) for r, _ in ways):
            return True
        return any(place.memory.seen.has_odd for place in memories.open_groups(ways))


def _finishes(seen: Re, endings: _Tree) -> bool:
    return seen.nullable or any(
        (rest := seen.after(byte)) is not NOTHING and _finishes(rest, below)
        for byte, below in endings.items()
    )


def _is_odd(quoted: bytes) -> bool:
    try:
        return keys.is_odd(json.loads(quoted))
    except ValueError:
        return True
