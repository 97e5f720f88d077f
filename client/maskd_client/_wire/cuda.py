"""The few calls of the CUDA driver that torch does not expose. Each raises OSError."""

import ctypes
from functools import cache

LIBRARY = "libcuda.so.1"
HANDLE_BYTES = 64


def allocate(size: int) -> int:
    """Bypasses memory pools, since a CUDA IPC handle always opens at its allocation's base."""
    pointer = ctypes.c_uint64()
    _call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(size))
    return pointer.value


def free(pointer: int) -> None:
    _call("cuMemFree_v2", ctypes.c_uint64(pointer))


def ipc_handle(pointer: int) -> bytes:
    handle = ctypes.create_string_buffer(HANDLE_BYTES)
    _call("cuIpcGetMemHandle", handle, ctypes.c_uint64(pointer))
    return handle.raw


def allocation_size(pointer: int) -> int:
    size = ctypes.c_size_t()
    _call("cuMemGetAddressRange_v2", None, ctypes.byref(size), ctypes.c_uint64(pointer))
    return size.value


def uuids() -> list[bytes]:
    """Each device's UUID, by device number. Unlike the numbers, all processes agree on these."""
    count, device, found = ctypes.c_int(), ctypes.c_int(), []
    _call("cuInit", 0)
    _call("cuDeviceGetCount", ctypes.byref(count))
    for number in range(count.value):
        uuid = ctypes.create_string_buffer(16)
        _call("cuDeviceGet", ctypes.byref(device), number)
        _call("cuDeviceGetUuid_v2", uuid, device)
        found.append(uuid.raw)
    return found


@cache
def _load(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(name)


def _call(name: str, *args: object) -> None:
    library = _load(LIBRARY)
    if not hasattr(library, name):
        raise OSError(f"the CUDA driver is too old: it lacks {name}")
    if status := getattr(library, name)(*args):
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        raise OSError(f"{name} failed: {text.value.decode() if text.value else status}")
