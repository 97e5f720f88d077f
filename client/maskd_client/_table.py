"""The client's copy of the session's mask table."""

import mmap
import struct

from maskd_client._errors import DaemonError
from maskd_client._mask import Mask, mask_bytes, only
from maskd_client._proto import maskd_pb2 as pb

# The shared file's layout, as written out at `Started` in the protocol.
WORD = struct.Struct("<Q")


def version_offset(row: int) -> int:
    return WORD.size * (1 + row)


def row_offset(row: int, rows: int, row_bytes: int) -> int:
    return (version_offset(rows) + 63) // 64 * 64 + row * row_bytes


class Table:
    """Turns replies into masks. A new row is copied once, so no Mask ever changes."""

    def __init__(self, started: pb.Started, width: int) -> None:
        """Raises OSError if the table is in a file that this process cannot map."""
        self._width = width
        self._row_bytes = mask_bytes(width)
        self._rows: list[Mask | None] = [None] * started.table_rows
        self._file = _map(started.table_path, started.table_epoch) if started.table_path else None

    @property
    def shared(self) -> bool:
        return self._file is not None

    def read(self, masks: pb.Masks) -> list[Mask | None]:
        """One mask per position; None where nothing can follow. Call in stream order."""
        rows, width = self._rows, self._width
        for write in masks.writes:
            rows[write.row] = self._mask(self._copy(write))
        positions = masks.positions[:]
        if masks.overflow:
            rows = rows + [self._mask(bits) for bits in masks.overflow]
        return [rows[p] if p >= 0 else None if p == -1 else only(-2 - p, width) for p in positions]

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _mask(self, bits: bytes) -> Mask:
        if len(bits) != self._row_bytes:
            raise DaemonError(f"got a mask of {len(bits)} bytes, not {self._row_bytes}")
        return Mask(bits, self._width)

    def _copy(self, write: pb.RowWrite) -> bytes:
        if self._file is None:
            return write.mask
        start = row_offset(write.row, len(self._rows), self._row_bytes)
        bits = self._file[start : start + self._row_bytes]
        if WORD.unpack_from(self._file, version_offset(write.row))[0] != write.version:
            raise DaemonError(f"row {write.row} of the mask table changed before it was read")
        return bits


def _map(path: str, epoch: int) -> mmap.mmap:
    with open(path, "rb") as file:
        if file.read(WORD.size) != WORD.pack(epoch):
            raise OSError(f"{path} is not the daemon's mask table")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
