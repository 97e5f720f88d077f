"""Taking out of a cached state the tokens that lead only to keys that have been written."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from maskd_client._cache.keys import Keys
from maskd_client._masks.mask import Listed, Mask
from maskd_client._wire.proto import maskd_pb2 as pb

# A device's draft table has 8 bits for a key's number.
_MAX_KEY = 255
# A narrowed mask takes up to 32 KB with a vocabulary of 128,000 tokens.
_MAX_NARROWED = 256


def named_keys(conditions: Sequence[pb.Condition]) -> dict[int, int]:
    """The tokens that lead to just one optional key, each with that key's number, from 1."""
    named: dict[int, int] = {}
    for condition in conditions:
        keys = int.from_bytes(condition.keys, "little")
        if keys.bit_count() == 1 and keys.bit_length() <= _MAX_KEY:
            named.update(dict.fromkeys(condition.tokens, keys.bit_length()))
    return named


class Conditions:
    def __init__(self, given: Sequence[pb.Condition], mask: Mask, edges: dict[int, int]) -> None:
        self._mask, self._edges = mask, edges
        self._tokens = [condition.tokens[:] for condition in given]
        # By levels out, each condition's keys and its number.
        self._keys: dict[int, list[tuple[int, int]]] = {}
        for number, condition in enumerate(given):
            keys = int.from_bytes(condition.keys, "little")
            self._keys.setdefault(condition.levels, []).append((keys, number))

    def narrow(self, keys: Keys) -> tuple[Mask, dict[int, int]]:
        """The state's mask and edges for one log."""
        unmet: list[int] = []
        for levels, conditions in self._keys.items():
            written = keys.written(levels)
            unmet += [number for needed, number in conditions if needed & written == needed]
        return _without(self, tuple(unmet)) if unmet else (self._mask, self._edges)


@lru_cache(_MAX_NARROWED)
def _without(conditions: Conditions, unmet: tuple[int, ...]) -> tuple[Mask, dict[int, int]]:
    banned = {token for number in unmet for token in conditions._tokens[number]}
    mask, edges = conditions._mask, conditions._edges | dict.fromkeys(banned, 0)
    if isinstance(mask, Listed):
        return Listed(tuple(t for t in mask.tokens if t not in banned), mask.width), edges
    bits = bytearray(mask.bits)
    for token in banned:
        bits[token >> 3] &= ~(1 << (token & 7))
    return Mask(bytes(bits), mask.width), edges
