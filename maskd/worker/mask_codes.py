"""Numbering masks, so that a worker sends the bytes of each to the server only once."""

import xxhash

from maskd.worker.messages import NO_TOKENS
from maskd.worker.sequence.opening import AnyCursor


class Outbox:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._known: dict[object, tuple[bytes, bytes]] = {}
        self._numbers: dict[bytes, int] = {}
        self._unsent: list[bytes] = []

    def mask(self, cursor: AnyCursor) -> bytes | int:
        """The cursor's mask, or its mask code if it needs no bytes, such as NO_TOKENS."""
        if (code := cursor.mask_code()) is not None:
            return code
        # Look up the raw mask first: a hit skips applying banned and stop tokens.
        raw, can_end = cursor.raw_mask()
        key = xxhash.xxh3_64_intdigest(raw), can_end, cursor.bans
        known = self._known.get(key)
        # Comparing the bytes makes a collision, even a crafted one, harmless.
        if known is not None and known[0] == raw:
            return known[1]
        finished = cursor.finish(raw, can_end)
        if not finished.any():
            return NO_TOKENS
        self._known[key] = raw, (mask := finished.tobytes())
        self._bytes += len(raw) + len(mask)
        return mask

    def number(self, masks: list[bytes | int]) -> list[int]:
        """Replaces each mask by its number. Call `take` before numbering another job's masks."""
        numbers, codes = self._numbers, []
        for mask in masks:
            if isinstance(mask, int):
                codes.append(mask)
                continue
            if (number := numbers.get(mask)) is None:
                number = numbers[mask] = len(numbers)
                self._unsent.append(mask)
            codes.append(number)
        return codes

    def take(self) -> tuple[bool, list[bytes]]:
        """Whether the numbering restarted from 0, and the masks numbered since the last call."""
        new, self._unsent = self._unsent, []
        began_again = len(new) == len(self._numbers)
        if self._bytes > self._max_bytes:
            self._known, self._numbers, self._bytes = {}, {}, 0
        return began_again, new
