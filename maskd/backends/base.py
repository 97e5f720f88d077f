"""What a grammar library has to provide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from maskd.backends.spelling import Speller
from maskd.grammar.spec import Problem

if TYPE_CHECKING:
    from maskd.grammar.lower import Lowered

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


class Check(NamedTuple):
    """A schema that the captures of this name must satisfy; with no name, the whole output."""

    capture: str
    schema: str
    tool: str


class MatcherGaveUp(Exception):
    """The library met one of its own limits. The matcher is of no further use."""


@dataclass(frozen=True)
class Compiled:
    """A compiled grammar on its way from a compiler to the workers."""

    backend: str
    payload: bytes
    # The memory that one worker needs to hold it.
    loaded_bytes: int
    named_special: frozenset[int] = frozenset()
    unenforced: tuple[Problem, ...] = ()
    checks: tuple[Check, ...] = ()
    # Only if it is steerable: a pickled Table, and a shortest output's tokens with its stop token.
    endings: bytes = b""
    min_tokens: int = 0


class Matcher(Protocol):
    """A position in a grammar. It knows nothing of stop tokens or spans."""

    ban: Ban

    def accept(self, token: int) -> bool:
        """Moves past the token if it is allowed. Otherwise nothing changes."""

    def accept_all(self, tokens: Sequence[int]) -> int:
        """Moves past as many as are allowed, and returns their count."""

    def rollback(self, n: int) -> None: ...

    def fork(self) -> "Matcher": ...

    def raw_mask(self) -> bytes:
        """The tokens that `accept` would take, were it not for `ban`. It may be too long."""

    def forced_bytes(self) -> bytes:
        """Bytes that every continuation starts with. It may find fewer than there are."""

    def can_end(self) -> bool: ...

    def captures(self) -> Sequence[tuple[str, bytes]]: ...


class LoadedGrammar(Protocol):
    def matcher(self) -> Matcher: ...


class Backend(Protocol):
    def compile(self, lowered: "Lowered") -> Compiled:
        """Raises Refused. May take any time or memory, so it runs where it can be killed."""

    def load(self, compiled: Compiled) -> LoadedGrammar: ...


def bitmask_of(allowed: NDArray[np.bool_]) -> Bitmask:
    padded = np.pad(allowed, (0, -len(allowed) % 32))
    return np.packbits(padded, bitorder="little").view(np.int32)
