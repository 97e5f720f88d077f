"""Numbering masks, so that each crosses to the server once."""

import xxhash

from maskd.worker.messages import NOTHING
from maskd.worker.sequence.opening import AnyCursor

_MAX_REMEMBERED_BYTES = 128 << 20


class Outbox:
    def __init__(self, max_bytes: int = _MAX_REMEMBERED_BYTES) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._known: dict[object, tuple[bytes, int]] = {}
        self._masks: list[bytes] = []
        self._sent = 0

    def position(self, cursor: AnyCursor) -> int:
        """The code or number of the cursor's mask; NOTHING if it allows no token."""
        if (code := cursor.code()) is not None:
            return code
        # Most masks were seen before, and are known without being finished.
        raw, can_end = cursor.raw_mask()
        key = xxhash.xxh3_64_intdigest(raw), can_end, cursor.bans
        known = self._known.get(key)
        # Comparing the bytes makes a collision, even a crafted one, harmless.
        if known is not None and known[0] == raw:
            return known[1]
        mask = cursor.finish(raw, can_end)
        if not mask.any():
            return NOTHING
        self._known[key] = raw, len(self._masks)
        self._masks.append(mask.tobytes())
        self._bytes += len(raw) + mask.nbytes
        return len(self._masks) - 1

    def take(self) -> tuple[bool, list[bytes]]:
        """Whether the numbering began again, and the masks numbered since the last call."""
        result = self._sent == 0, self._masks[self._sent :]
        if self._bytes > self._max_bytes:
            self._known, self._masks, self._bytes = {}, [], 0
        self._sent = len(self._masks)
        return result
