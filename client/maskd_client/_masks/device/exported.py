"""GPU memory that the engine owns and the daemon writes mask rows into, by CUDA IPC.

Each connection gets a new table, since a frozen daemon could still write to the old one. Both
processes need the same GPU and MIG instance, and the daemon's CUDA context takes 300 to 800 MB.
"""

from __future__ import annotations

import contextlib
import weakref

from maskd_client._masks.device import gpu
from maskd_client._wire import cuda
from maskd_client._wire.layout import mask_bytes
from maskd_client._wire.proto import maskd_pb2 as pb

# Freeing memory that another process has open is undefined behaviour, so allocations stay here
# until the daemon has closed its handle.
_open_in_daemon: set[_Allocation] = set()


class _Allocation:
    def __init__(self, rows: int, words: int) -> None:
        self.pointer = cuda.allocate(rows * words * 4)
        self.__cuda_array_interface__ = {
            "version": 2,
            "data": (self.pointer, False),
            "shape": (rows, words),
            "typestr": "<i4",
        }
        weakref.finalize(self, _free, self.pointer).atexit = False


class ExportedTable:
    def __init__(self, rows: int, width: int, gpu_index: int | None) -> None:
        """On this GPU, or else on torch's current one. Raises OSError."""
        if not rows:
            raise OSError("the mask table has no rows")
        device = gpu.make_current(gpu_index)
        self._allocation = _Allocation(rows, mask_bytes(width) // 4)
        self.rows = gpu.view(self._allocation, device)
        self.offer = pb.CudaTable(
            device_uuid=cuda.uuids()[device.index or 0],
            ipc_handle=cuda.ipc_handle(self._allocation.pointer),
        )
        _open_in_daemon.add(self._allocation)

    def probe(self, started: pb.Started) -> None:
        """Raises OSError unless the daemon's write has really arrived."""
        if started.cuda_error:
            raise OSError(started.cuda_error)
        if self.rows[0, 0].item() != started.cuda_probe:
            raise OSError("what the daemon wrote to the GPU did not arrive")

    def closed_by_daemon(self) -> None:
        """The daemon has closed its handle, so the memory may be freed with its last reference."""
        _open_in_daemon.discard(self._allocation)


def _free(pointer: int) -> None:
    with contextlib.suppress(OSError):
        cuda.free(pointer)
