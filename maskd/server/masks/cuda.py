"""Writing table rows into an engine's GPU memory, by CUDA IPC.

The server only copies and runs no kernels: those of a second CUDA context would be time-sliced with
the model's.
"""

import contextlib
import secrets
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from maskd_client._wire import cuda
from maskd_client._wire.proto import maskd_pb2 as pb


def check() -> None:
    """Raises OSError unless CuPy and a GPU can be used. Makes no CUDA context."""
    with _runtime() as runtime:
        if not runtime.getDeviceCount():
            raise OSError("there is no GPU")


class CudaTable:
    def __init__(self, offer: pb.CudaTable, rows: int, row_bytes: int) -> None:
        """Opens the engine's table, and writes `probe` there for the client to verify.

        The first call for each GPU is slow. Raises OSError.
        """
        if len(offer.ipc_handle) != cuda.HANDLE_BYTES:
            raise OSError(f"an IPC handle has {cuda.HANDLE_BYTES} bytes")
        uuids = cuda.uuids()
        if offer.device_uuid not in uuids:
            raise OSError(f"the daemon cannot see the engine's GPU, {offer.device_uuid.hex():.32}")
        self._device, self._row_bytes = uuids.index(offer.device_uuid), row_bytes
        with _runtime() as runtime:
            runtime.setDevice(self._device)
            self._pointer = runtime.ipcOpenMemHandle(offer.ipc_handle)
        self.close = weakref.finalize(self, _close, self._device, self._pointer)
        self.probe = 1 + secrets.randbits(30)
        try:
            if cuda.allocation_size(self._pointer) < max(1, rows) * row_bytes:
                raise OSError(f"the engine's GPU table is too small for {rows} rows")
            self.write([(0, self.probe.to_bytes(4, "little"))])
        except OSError:
            self.close()
            raise

    def write(self, rows: Iterable[tuple[int, bytes]]) -> None:
        """Blocks until the masks are on the GPU, so the engine's CUDA stream never has to wait."""
        with _runtime() as runtime:
            runtime.setDevice(self._device)
            for table_row, mask in rows:
                target = self._pointer + table_row * self._row_bytes
                source = np.frombuffer(mask, np.uint8).ctypes.data
                runtime.memcpy(target, source, len(mask), runtime.memcpyHostToDevice)
            # A copy from pageable memory returns as soon as it is staged.
            runtime.deviceSynchronize()


def _close(device: int, pointer: int) -> None:
    with contextlib.suppress(OSError), _runtime() as runtime:
        runtime.setDevice(device)
        runtime.ipcCloseMemHandle(pointer)


@contextlib.contextmanager
def _runtime() -> Iterator[Any]:
    try:
        from cupy.cuda import runtime
    except ImportError as error:
        raise OSError(f"{error}; install maskd's extra cuda12 or cuda13") from None
    try:
        yield runtime
    except RuntimeError as error:
        raise OSError(str(error)) from None
