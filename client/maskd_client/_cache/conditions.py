"""Taking out of a cached state the tokens that lead only to keys that have been written."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from maskd_client._masks.mask import Listed, Mask, Only
from maskd_client._wire.keys import Open
from maskd_client._wire.proto import maskd_pb2 as pb

# A device's draft table has 8 bits for a key's number.
_MAX_KEY = 255
# A narrowed mask takes up to 32 KB with a vocabulary of 128,000 tokens.
_MAX_NARROWED = 256
# One that lists its tokens takes far less, and an object's keys come in many sets.
_MAX_UNMET = 512


def named_keys(conditions: Sequence[pb.Condition]) -> dict[int, int]:
    """The tokens that lead to just one optional key, each with that key's number, from 1."""
    named: dict[int, int] = {}
    for condition in conditions:
        keys = int.from_bytes(condition.keys, "little")
        if keys.bit_count() == 1 and keys.bit_length() <= _MAX_KEY:
            named.update(dict.fromkeys(condition.tokens, keys.bit_length()))
    return named


class Conditions:
    def __init__(self, given: Sequence[pb.Condition]) -> None:
        self._tokens = [condition.tokens[:] for condition in given]
        # By levels out, each condition's keys and its own bit.
        levels = 1 + max(condition.levels for condition in given)
        self._keys = [list[tuple[int, int]]() for _ in range(levels)]
        for number, condition in enumerate(given):
            keys = int.from_bytes(condition.keys, "little")
            self._keys[condition.levels].append((keys, 1 << number))

    def banned(self, opened: Open | None) -> frozenset[int] | None:
        """For a log whose innermost container is this one."""
        unmet = 0
        for conditions in self._keys:
            written = opened.written if opened else 0
            for needed, bit in conditions:
                if needed & written == needed:
                    unmet |= bit
            opened = opened and opened.parent
        return _tokens_of(self, unmet) if unmet else None


@lru_cache(_MAX_UNMET)
def _tokens_of(conditions: Conditions, unmet: int) -> frozenset[int]:
    listed = enumerate(conditions._tokens)
    return frozenset().union(*[tokens for number, tokens in listed if unmet >> number & 1])


def without(mask: Mask, banned: frozenset[int]) -> Mask | None:
    """None if that leaves none of a few tokens."""
    if isinstance(mask, Listed):
        return _listed_without(mask, banned)
    if isinstance(mask, Only):
        return None if mask.token in banned else mask
    return _bits_without(mask, banned)


@lru_cache(_MAX_UNMET)
def _listed_without(mask: Listed, banned: frozenset[int]) -> Mask | None:
    left = tuple(token for token in mask.tokens if token not in banned)
    return Listed(left, mask.width) if left else None


@lru_cache(_MAX_NARROWED)
def _bits_without(mask: Mask, banned: frozenset[int]) -> Mask:
    bits = bytearray(mask.bits)
    for token in banned:
        bits[token >> 3] &= ~(1 << (token & 7))
    return Mask(bytes(bits), mask.width)
