"""The client's copy of the session's mask table.

A row is copied once, when it arrives, so a mask never changes while a step or a sequence holds it.
The host needs that copy anyway, to check sampled tokens, and it lets the daemon reuse the row
without waiting for a GPU.
"""

from __future__ import annotations

import mmap
from typing import TYPE_CHECKING

from maskd_client._errors import DaemonError
from maskd_client._masks.mask import Mask, Only
from maskd_client._wire.layout import (
    CUDA_IPC,
    INLINE,
    NO_TOKENS,
    SHARED_MEMORY,
    WORD,
    mask_bytes,
    row_offset,
    version_offset,
)
from maskd_client._wire.proto import maskd_pb2 as pb

if TYPE_CHECKING:
    import torch

    from maskd_client._masks.device.exported import ExportedTable
    from maskd_client._masks.device.table import DeviceTable


class _MasksByCode(dict[int, Mask | None]):
    def __init__(self, width: int) -> None:
        super().__init__({NO_TOKENS: None})
        self._width = width

    def __missing__(self, code: int) -> Mask:
        if not 0 <= -2 - code < self._width:
            raise DaemonError(f"the daemon sent mask code {code}, which names no mask")
        mask = self[code] = Only(-2 - code, self._width)
        return mask


class Table:
    """Turns replies into masks. Each new table row is copied once, so no Mask ever changes."""

    def __init__(
        self, started: pb.Started, width: int, exported: ExportedTable | None = None
    ) -> None:
        """Raises OSError if the table is in a file that this process cannot map."""
        self.exported = exported
        self._width, self._table_rows = width, started.table_rows
        self._row_bytes = mask_bytes(width)
        self._masks = _MasksByCode(width)
        self._file = _map(started.table_path, started.table_epoch) if started.table_path else None
        self._on_device: dict[torch.device, DeviceTable] = {}

    @property
    def transport(self) -> str:
        return CUDA_IPC if self.exported else INLINE if self._file is None else SHARED_MEMORY

    def read(self, masks: pb.Masks) -> list[Mask | None]:
        """One mask per position; None where no token is allowed. Call in the order of replies."""
        known = self._masks
        for write in masks.writes:
            mask = known[write.row] = self._mask(self._copy(write))
            if self.exported is not None:
                mask.code, mask.exported = write.row, self.exported
        for code, bits in enumerate(masks.overflow, self._table_rows):
            known[code] = self._mask(bits)
        return list(map(known.__getitem__, masks.positions[:]))

    def new_on_device(self, device: torch.device, max_logits_rows: int) -> DeviceTable:
        from maskd_client._masks.device.table import DeviceTable

        return DeviceTable(device, self._width, max_logits_rows, self._table_rows, self.exported)

    def on_device(self, device: torch.device, max_logits_rows: int) -> DeviceTable:
        """The table that steps share. Hold its lock from loading to applying."""
        table = self._on_device.get(device)
        if table is None or table.max_logits_rows < max_logits_rows:
            table = self._on_device[device] = self.new_on_device(
                device, max(64, 2 * max_logits_rows)
            )
        return table

    def close(self) -> None:
        self._on_device = {}
        if self._file is not None:
            self._file.close()

    def _mask(self, bits: bytes) -> Mask:
        if len(bits) != self._row_bytes:
            raise DaemonError(f"got a mask of {len(bits)} bytes, not {self._row_bytes}")
        return Mask(bits, self._width)

    def _copy(self, write: pb.RowWrite) -> bytes:
        if not 0 <= write.row < self._table_rows:
            raise DaemonError(f"the daemon wrote row {write.row} of a table of {self._table_rows}")
        if self._file is None:
            return write.mask
        start = row_offset(write.row, self._table_rows, self._row_bytes)
        bits = self._file[start : start + self._row_bytes]
        if WORD.unpack_from(self._file, version_offset(write.row))[0] != write.version:
            raise DaemonError(f"row {write.row} of the mask table changed before it was read")
        return bits


def _map(path: str, epoch: int) -> mmap.mmap:
    with open(path, "rb") as file:
        if file.read(WORD.size) != WORD.pack(epoch):
            raise OSError(f"{path} is not the daemon's mask table")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
