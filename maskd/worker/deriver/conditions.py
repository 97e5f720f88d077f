"""Which tokens of a state lead only to optional keys, and so depend on those already written.

A state for each set of written keys would be too many. So states forget them, and say instead which
tokens need one of which keys to be unwritten.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

from maskd._memo import MANY, remember_method
from maskd.automaton import follower, groups
from maskd.automaton.follower import State
from maskd.grammar import cfg
from maskd.grammar.regular.algebra import NOTHING, Op, Re
from maskd.tokens.spacing import Mode, Spacing
from maskd.worker.deriver.state_ids import step
from maskd.worker.messages import Condition

_WHITESPACE = b" \t\r\n"


def names_in(root: cfg.Rule) -> list[bytes]:
    """The keys of the objects that may forget them, each as it stands between its quotes."""
    rules = [rule for rule in cfg.unordered_in(root) if rule.counts.is_forgettable]
    names = (str(entry[0]).encode(errors="surrogatepass") for rule in rules for entry in rule.named)
    return list(dict.fromkeys(name[1:-1] for name in names))


class Conditions:
    """A set of keys is a number, with a bit for each of `names`."""

    def __init__(self, names: list[bytes]) -> None:
        self.names = names
        self._bits = {b'"%s"' % name: 1 << number for number, name in enumerate(names)}
        self._ways = remember_method(self._find_ways, MANY)

    def of(
        self, state: State, spacing: Spacing, alike: Iterable[tuple[bytes, Callable[[], list[int]]]]
    ) -> list[Condition]:
        """`alike` has a text for each class of allowed tokens, and a call that lists that class."""
        tokens, met = defaultdict[tuple[int, int], list[int]](list), self._keys(state, None)
        is_among_keys = any(keys is not None for _, keys in self._ways(state))
        for text, members in alike:
            if is_among_keys or b"," in text:
                for levels, keys in self._needs(state, spacing, text.rstrip(_WHITESPACE)):
                    # The client could not be in this state if none of these were left.
                    if levels or keys != met:
                        tokens[levels, keys] += members()
        return [
            Condition(levels, keys.to_bytes((keys.bit_length() + 7) // 8, "little"), members)
            for (levels, keys), members in tokens.items()
        ]

    def _needs(self, state: State, spacing: Spacing, text: bytes) -> list[tuple[int, int]]:
        """For each key that the text commits to: how many levels out it is, and what it can be."""
        needs, closed, opened, finished = list[tuple[int, int]](), 0, 0, 0
        for byte in text:
            if spacing.mode == Mode.BETWEEN and byte in b"{[]}":
                if byte in b"{[":
                    opened += 1
                elif opened:
                    opened -= 1
                else:
                    closed, finished = closed + 1, 0
            ends_string = spacing.mode == Mode.IN_STRING and byte == ord('"')
            if ends_string and not opened and (keys := self._keys(state, byte)) is not None:
                needs.append((closed, finished := keys))
            state, spacing = step(state, byte), spacing.after(bytes([byte]))
        # An object that the token itself opens has all its keys left.
        if not opened and (keys := self._keys(state, None)) is not None:
            needs.append((closed, keys & ~finished))
        return needs

    def _keys(self, state: State, byte: int | None) -> int | None:
        """The keys that may go on with this byte, or with any. None if something else may too."""
        found = 0
        for terminal, keys in self._ways(state):
            if byte is None or terminal.after(byte) is not NOTHING:
                if keys is None:
                    return None
                found |= keys
        return found or None

    def _find_ways(self, state: State) -> list[tuple[Re, int | None]]:
        ways: list[tuple[Re, int | None]] = []
        for terminal, tails in follower.fronts(state).items:
            for tail in tails.parts if tails.op == Op.ALT else (tails,):
                if (names := groups.forgotten_names(tail)) is not None:
                    ways.append((terminal, sum(map(self._bits.__getitem__, names))))
                elif not _is_gap(terminal):
                    ways.append((terminal, None))
        return ways


def _is_gap(terminal: Re) -> bool:
    """Whether it is the optional whitespace that ends a mark."""
    return terminal.nullable and follower.first_bytes(terminal).issubset(_WHITESPACE)
