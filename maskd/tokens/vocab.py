"""A tokenizer's vocabulary, and sets of its tokens."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskd.tokens.spelling import Speller

Bitmask = NDArray[np.int32]

_MAX_SPELLERS = 8


class Ban(NamedTuple):
    tokens: frozenset[int]
    # The mask of all the other tokens.
    usable: Bitmask


@dataclass(frozen=True, eq=False)
class Vocab:
    tokens: list[bytes]
    special: frozenset[int]
    width: int
    tokenizer_json: str

    def special_in(self, text: str) -> frozenset[int]:
        if not (data := text.encode(errors="replace")):
            return frozenset()
        return frozenset(t for t in self.special if self.tokens[t] and self.tokens[t] in data)

    def ban(self, named_special: frozenset[int]) -> Ban:
        """Bans the special tokens that the grammar does not name.

        The libraries would otherwise allow a special token wherever its text is allowed.
        """
        return (
            self._ban(self._plain_ban.tokens - named_special) if named_special else self._plain_ban
        )

    @cached_property
    def speller(self) -> Callable[[frozenset[int]], Speller]:
        """A cached function from a set of tokens to a Speller that avoids them."""
        return lru_cache(_MAX_SPELLERS)(lambda without: Speller(self.tokens, without))

    @cached_property
    def columns(self) -> tuple[NDArray[np.intp], list[NDArray[np.uint8]]]:
        """The token ids from longest to shortest, and for each n their nth bytes in that order."""
        lengths = np.array(list(map(len, self.tokens)))
        order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        data = np.frombuffer(b"".join(self.tokens), np.uint8)
        starts = (np.cumsum(lengths) - lengths)[order]
        longer = len(lengths) - np.cumsum(np.bincount(lengths))[:-1]
        return order, [data[starts[:count] + n] for n, count in enumerate(longer)]

    @cached_property
    def _plain_ban(self) -> Ban:
        empty = [token for token, text in enumerate(self.tokens) if not text]
        return self._ban(self.special.union(empty, range(len(self.tokens), self.width)))

    def _ban(self, tokens: frozenset[int]) -> Ban:
        usable = np.ones(self.width, np.bool_)
        usable[list(tokens)] = False
        return Ban(tokens, bitmask_of(usable))


class MatcherGaveUp(Exception):
    """The library met one of its own limits. The matcher is of no further use."""


def bitmask_of(allowed: NDArray[np.bool_]) -> Bitmask:
    padded = np.pad(allowed, (0, -len(allowed) % 32))
    return np.packbits(padded, bitorder="little").view(np.int32)


def unpack(mask: Bitmask | bytes, width: int) -> NDArray[np.bool_]:
    bits = np.frombuffer(mask, np.uint8)
    return np.unpackbits(bits, count=width, bitorder="little").view(np.bool_)


def without(mask: bytes, tokens: Collection[int]) -> bytes:
    if not tokens:
        return mask
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
    bits[list(tokens)] = 0
    return np.packbits(bits, bitorder="little").tobytes()
