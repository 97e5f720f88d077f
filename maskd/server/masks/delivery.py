"""How new table rows reach a client: inline in the reply, in a shared file, or on its GPU."""

import asyncio
import logging

from maskd.server import metrics
from maskd.server.access import Access
from maskd.server.masks.cuda import CudaTable
from maskd.server.masks.shared_file import TableFile
from maskd.server.masks.table import MaskTable
from maskd.server.settings import Settings
from maskd_client._wire.layout import CUDA_IPC, INLINE, SHARED_MEMORY, mask_bytes
from maskd_client._wire.proto import maskd_pb2 as pb

logger = logging.getLogger(__name__)

_MAX_ROWS = 1 << 16


class MaskDelivery:
    def __init__(self, start: pb.Start, width: int, settings: Settings, access: Access) -> None:
        self._settings, self._row_bytes = settings, mask_bytes(width)
        rows = min(settings.table_bytes // self._row_bytes, _MAX_ROWS)
        if start.HasField("table_rows"):
            rows = min(rows, start.table_rows)
        self.table = MaskTable(rows)
        self._file: TableFile | None = None
        self._cuda: CudaTable | None = None
        started = self.started = pb.Started(table_rows=rows)
        if start.shared_memory:
            try:
                self._file = TableFile(settings.table_dir, rows, self._row_bytes)
                access.share(self._file.path, 0o040)
                started.table_path, started.table_epoch = self._file.path, self._file.epoch
            except OSError as error:
                logger.warning("could not create a mask table in %s: %s", settings.table_dir, error)
                self.close()
                self._file = None

    async def open_on_gpu(self, offer: pb.CudaTable) -> None:
        try:
            if not self._settings.cuda:
                raise OSError("the daemon was started without --cuda")
            self._cuda = await asyncio.to_thread(CudaTable, offer, self.table.rows, self._row_bytes)
            self.started.cuda_probe = self._cuda.probe
        except OSError as error:
            logger.warning("could not open an engine's GPU table: %s", error)
            self.started.cuda_error = str(error)

    def write(self, step: int, masks: list[bytes | int], message: pb.Masks) -> None:
        """Assigns table rows to a step's masks, delivers the new ones, and fills in `message`.

        Raises OSError if the write to the GPU fails, which leaves the table unusable.
        """
        codes, writes, overflow = self.table.assign(step, masks)
        hits = sum(code >= 0 for code in set(codes)) - len(writes) - len(overflow)
        message.SetInParent()
        message.positions.extend(codes)
        metrics.table["hit"].inc(hits)
        if writes:
            metrics.table["miss"].inc(len(writes))
            transport = CUDA_IPC if self._cuda else SHARED_MEMORY if self._file else INLINE
            metrics.mask_bytes[transport].inc(len(writes) * self._row_bytes)
        if overflow:
            metrics.table["overflow"].inc(len(overflow))
            metrics.mask_bytes[INLINE].inc(len(overflow) * self._row_bytes)
            message.overflow.extend(overflow)
        if writes and self._cuda is not None:
            self._cuda.write(writes)
        for table_row, mask in writes:
            if self._file is None:
                message.writes.add(row=table_row, mask=mask)
            else:
                message.writes.add(row=table_row, version=self._file.write(table_row, mask))

    def unlink_file(self) -> None:
        """Called once the client has mapped the file, so that no other process can open it."""
        if self._file is not None:
            self._file.unlink()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        if self._cuda is not None:
            self._cuda.close()
