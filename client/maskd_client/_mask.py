"""One immutable token mask, and what is derived from it."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Past one token in this many, a list of ids costs more time and memory than the bits.
_SPARSE = 12


# `Mask.code` of the mask that allows every token.
ANYTHING = -1


class _Sparse(NamedTuple):
    allowed: bool
    tokens: NDArray[np.int32]


class Mask:
    """The tokens allowed at one position. Steps and sequences share these freely."""

    __slots__ = ("_sparse", "_surveyed", "bits", "code", "exported", "width")

    def __init__(self, bits: bytes, width: int) -> None:
        self.bits = bits
        self.width = width
        # What a kernel needs, if not the bits: ANYTHING, -2 - t for only the token t, or the
        # row of the GPU table `exported` that holds it while its step lives.
        self.code: int | None = None
        self.exported: object = None
        self._sparse: _Sparse | None = None
        self._surveyed = False

    def allows(self, token: int) -> bool:
        return 0 <= token < self.width and bool(self.bits[token >> 3] >> (token & 7) & 1)

    def apply(self, logits: NDArray[Any], start: int, minus_infinity: Any) -> None:
        """Masks one row of logits, whose first column is the token `start`."""
        if not self._surveyed:
            self._survey()
        if self._sparse is None:
            banned = ~self.unpack()[start : start + len(logits)]
            np.putmask(logits, banned, minus_infinity)
            return
        tokens = self._sparse.tokens.astype(np.intp)
        if len(logits) != self.width:
            tokens = tokens[(tokens >= start) & (tokens < start + len(logits))] - start
        if self._sparse.allowed:
            kept = logits[tokens]
            logits.fill(minus_infinity)
            logits[tokens] = kept
        else:
            logits[tokens] = minus_infinity

    def unpack(self) -> NDArray[np.bool_]:
        packed = np.frombuffer(self.bits, np.uint8)
        return np.unpackbits(packed, count=self.width, bitorder="little").view(np.bool_)

    def _survey(self) -> None:
        allowed = self.unpack()
        count = int(np.count_nonzero(allowed))
        if count * _SPARSE <= self.width:
            self._sparse = _Sparse(True, np.flatnonzero(allowed).astype(np.int32))
        elif (self.width - count) * _SPARSE <= self.width:
            self._sparse = _Sparse(False, np.flatnonzero(~allowed).astype(np.int32))
        self._surveyed = True


class Only(Mask):
    """One token. Every forced token has such a mask, so it has bits only when asked."""

    __slots__ = ("token",)

    def __init__(self, token: int, width: int) -> None:
        self.token, self.width, self.code = token, width, -2 - token

    @property
    def bits(self) -> bytes:  # type: ignore[override]
        return mask_of([self.token], self.width).bits

    def allows(self, token: int) -> bool:
        return token == self.token

    def apply(self, logits: NDArray[Any], start: int, minus_infinity: Any) -> None:
        column = self.token - start
        logits[: max(0, column)] = minus_infinity
        logits[max(0, column + 1) :] = minus_infinity


def mask_bytes(width: int) -> int:
    return (width + 31) // 32 * 4


def to_bitmask(masks: list[Mask], width: int) -> NDArray[np.int32]:
    joined = bytearray().join([mask.bits for mask in masks])
    return np.frombuffer(joined, np.int32).reshape(len(masks), mask_bytes(width) // 4)


def mask_of(tokens: Iterable[int], width: int) -> Mask:
    bits = bytearray(mask_bytes(width))
    for token in tokens:
        bits[token >> 3] |= 1 << (token & 7)
    return Mask(bytes(bits), width)


@lru_cache(maxsize=64)
def stop_only(stop_tokens: frozenset[int], width: int) -> Mask:
    return Only(min(stop_tokens), width) if len(stop_tokens) == 1 else mask_of(stop_tokens, width)


@lru_cache(maxsize=8)
def anything(width: int) -> Mask:
    mask = Mask(b"\xff" * mask_bytes(width), width)
    mask.code = ANYTHING
    return mask
