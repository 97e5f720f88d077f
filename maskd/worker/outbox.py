"""Numbering masks, so that each crosses to the server once."""

import numpy as np
import xxhash

from maskd.worker.cursor import Cursor
from maskd.worker.messages import NOTHING

_MAX_REMEMBERED_BYTES = 64 << 20


class Outbox:
    def __init__(self, width: int, max_bytes: int = _MAX_REMEMBERED_BYTES) -> None:
        self._mask = np.zeros((width + 31) // 32, np.int32)
        self._empty = self._mask.tobytes()
        self._capacity = max_bytes // self._mask.nbytes
        self._numbers: dict[int, int] = {}
        self._masks: list[bytes] = []
        self._sent = 0

    def position(self, cursor: Cursor) -> int:
        """The code or number of the cursor's mask; NOTHING if it allows no token."""
        if (code := cursor.fill(self._mask)) is not None:
            return code
        bits = self._mask.tobytes()
        digest = xxhash.xxh3_64_intdigest(bits)
        number = self._numbers.get(digest)
        # Comparing the bytes makes a collision, even a crafted one, harmless.
        if number is None or self._masks[number] != bits:
            if bits == self._empty:
                return NOTHING
            number = self._numbers[digest] = len(self._masks)
            self._masks.append(bits)
        return number

    def take(self) -> tuple[bool, list[bytes]]:
        """Whether the numbering began again, and the masks numbered since the last call."""
        result = self._sent == 0, self._masks[self._sent :]
        if len(self._masks) > self._capacity:
            self._numbers, self._masks = {}, []
        self._sent = len(self._masks)
        return result
