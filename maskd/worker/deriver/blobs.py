"""Blobs: the large parts of a state (masks and class rows), which states and grammars share."""

import zlib
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskd._memo import MANY, remember
from maskd.automaton.tokens.classes import ClassRow
from maskd.tokens.vocab import Vocab, unpack

# Up to this many allowed tokens, a state lists them, and needs no mask and no class row.
MAX_LISTED = 64

_CLOSERS = frozenset(b",]}>")


class Agreement(NamedTuple):
    """How a class row compares with the library's mask. Where they differ, the mask is right."""

    # For each class, whether most of its tokens are allowed.
    allowed: NDArray[np.bool_]
    # The tokens that differ from their class, and whether each is allowed.
    exceptions: dict[int, bool]


def listed_tokens(mask: bytes) -> list[int] | None:
    """The tokens that the mask allows, or None if there are more than MAX_LISTED."""
    words = np.frombuffer(mask, np.uint32)
    if len(nonzero := np.flatnonzero(words)) > MAX_LISTED:
        return None
    bits = np.flatnonzero(unpack(words[nonzero].tobytes(), 32 * len(nonzero)))
    return (nonzero[bits >> 5] << 5 | bits & 31).tolist() if len(bits) <= MAX_LISTED else None


@remember(MANY)
def compare(class_row: ClassRow, mask: bytes) -> Agreement:
    tokens, count = unpack(mask, len(class_row.classes)), len(class_row.examples)
    allowed = 2 * np.bincount(class_row.classes[tokens], minlength=count) >= class_row.sizes
    allowed[0] = False
    differing = np.flatnonzero(allowed.take(class_row.classes) != tokens)
    return Agreement(
        allowed, dict(zip(differing.tolist(), tokens[differing].tolist(), strict=True))
    )


@remember(MANY)
def deflate(part: bytes | ClassRow) -> bytes:
    return zlib.compress(part if isinstance(part, bytes) else part.classes.tobytes(), 1)


@lru_cache(4)
def closers(vocab: Vocab) -> ClassRow:
    """Class 0 for the tokens with a comma or a closing bracket, and 1 for the others."""
    classes = np.ones(vocab.width, np.uint8)
    classes[[t for t, text in enumerate(vocab.tokens) if not _CLOSERS.isdisjoint(text)]] = 0
    return ClassRow(classes)
