"""Blobs: the large parts of a state (masks and class rows), which states and grammars share."""

import zlib
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskd._memo import MANY, SOME, remember
from maskd.automaton.tokens.classes import ClassRow
from maskd.tokens.vocab import Bitmask, Vocab, bitmask_of, unpack

# Up to this many allowed tokens, a state lists them, and needs no mask and no class row.
MAX_LISTED = 64

_CLOSERS = frozenset(b",]}>")


class Agreement(NamedTuple):
    """How a class row compares with the library's mask. Where they differ, the mask is right."""

    # For each class, whether its first or its last token is allowed.
    allowed: NDArray[np.bool_]
    # The tokens that differ from their class.
    exceptions: list[int]


def listed_tokens(mask: bytes) -> list[int] | None:
    """The tokens that the mask allows, or None if there are more than MAX_LISTED."""
    words = np.frombuffer(mask, np.uint32)
    if np.count_nonzero(words) > MAX_LISTED:
        return None
    return tokens if len(tokens := _tokens_in(words)) <= MAX_LISTED else None


def allows(mask: bytes, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


def compare(class_row: ClassRow, mask: bytes) -> Agreement:
    bits = unpack(mask, len(class_row.classes))
    allowed = bits.take(class_row.examples) | bits.take(class_row.highest)
    allowed[0] = False
    differing = _tokens_in(np.frombuffer(mask, np.int32) ^ _mask_of(class_row, allowed.tobytes()))
    return Agreement(allowed, differing)


@remember(SOME)
def _mask_of(class_row: ClassRow, allowed: bytes) -> Bitmask:
    return bitmask_of(np.frombuffer(allowed, np.bool_).take(class_row.classes))


def _tokens_in(words: NDArray[np.integer]) -> list[int]:
    nonzero = np.flatnonzero(words != 0)
    bits = np.flatnonzero(unpack(words[nonzero].tobytes(), 32 * len(nonzero)))
    return list((nonzero[bits >> 5] << 5 | bits & 31).tolist())


@remember(MANY)
def deflate(part: bytes | ClassRow) -> bytes:
    return zlib.compress(part if isinstance(part, bytes) else part.classes.tobytes(), 1)


@lru_cache(4)
def closers(vocab: Vocab) -> ClassRow:
    """Class 0 for the tokens with a comma or a closing bracket, and 1 for the others."""
    classes = np.ones(vocab.width, np.uint8)
    classes[[t for t, text in enumerate(vocab.tokens) if not _CLOSERS.isdisjoint(text)]] = 0
    return ClassRow(classes)
