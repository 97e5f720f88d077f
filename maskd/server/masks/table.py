"""A session's mask table: which mask is in which row."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

_MAX_UNRELEASED_STEPS = 4096


class Assignment(NamedTuple):
    codes: list[int]
    writes: list[tuple[int, bytes]]
    overflow: list[bytes]


class MaskTable:
    """Equal masks share a table row.

    The least recently used row is reused first, but never while an unreleased step refers to it.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._row_of: OrderedDict[bytes, int] = OrderedDict()
        self._pins = [0] * rows
        self._pinned_by: dict[int, list[int]] = {}

    def assign(self, step: int, masks: Sequence[bytes | int]) -> Assignment:
        """Gives each mask its mask code. An int in `masks` already is one, and needs no row."""
        result = Assignment([], [], [])
        pinned: list[int] = []
        code_of: dict[bytes | int, int] = {}
        # Bounds `_pinned_by`: a client that never releases steps gets its masks as overflow.
        usable = len(self._pinned_by) < _MAX_UNRELEASED_STEPS
        full = not usable
        for mask in dict.fromkeys(masks):
            if isinstance(mask, int):
                code_of[mask] = mask
                continue
            code = self._row_of.get(mask) if usable else None
            if code is not None:
                self._row_of.move_to_end(mask)
            elif not full and (code := self._free_row()) is not None:
                self._row_of[mask] = code
                result.writes.append((code, mask))
            if code is None:
                full = True
                code = self.rows + len(result.overflow)
                result.overflow.append(mask)
            else:
                self._pins[code] += 1
                pinned.append(code)
            code_of[mask] = code
        if pinned:
            self._pinned_by.setdefault(step, []).extend(pinned)
        result.codes.extend(map(code_of.__getitem__, masks))
        return result

    def release(self, step: int) -> None:
        for table_row in self._pinned_by.pop(step, ()):
            self._pins[table_row] -= 1

    def _free_row(self) -> int | None:
        if len(self._row_of) < self.rows:
            return len(self._row_of)
        for mask, table_row in self._row_of.items():
            if not self._pins[table_row]:
                del self._row_of[mask]
                return table_row
        return None
