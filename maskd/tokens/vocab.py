"""A tokenizer's vocabulary, and sets of its tokens."""

from collections.abc import Callable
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
    # Every other token.
    usable: Bitmask


@dataclass(frozen=True, eq=False)
class Vocab:
    tokens: list[bytes]
    special: frozenset[int]
    width: int
    tokenizer_json: str

    def special_in(self, text: str) -> frozenset[int]:
        data = text.encode(errors="replace")
        return frozenset(t for t in self.special if self.tokens[t] and self.tokens[t] in data)

    def ban(self, named_special: frozenset[int]) -> Ban:
        """The libraries take a special token for its text, so those not named are banned."""
        return (
            self._ban(self._plain_ban.tokens - named_special) if named_special else self._plain_ban
        )

    @cached_property
    def speller(self) -> Callable[[frozenset[int]], Speller]:
        """Takes the tokens to do without."""
        return lru_cache(_MAX_SPELLERS)(lambda without: Speller(self.tokens, without))

    @cached_property
    def flat(self) -> tuple[NDArray[np.uint8], NDArray[np.int32], NDArray[np.int32]]:
        """All tokens' bytes in one array, and where each starts and ends."""
        bounds = np.cumsum([0, *map(len, self.tokens)], dtype=np.int32)
        return np.frombuffer(b"".join(self.tokens), np.uint8), bounds[:-1], bounds[1:]

    @cached_property
    def first_bytes(self) -> NDArray[np.intp]:
        """256 for an empty token."""
        return np.array([text[0] if text else 256 for text in self.tokens], np.intp)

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
