"""CuPy's runtime calls over the fake driver. A copy arrives only at a synchronisation."""

import ctypes
import os
import threading

memcpyHostToDevice = 1

_driver = ctypes.CDLL("libcuda.so.1")
_thread = threading.local()
_staged = []


class _Handle(ctypes.Structure):
    _fields_ = [("reserved", ctypes.c_ubyte * 64)]


def getDeviceCount():
    return 2


def setDevice(device):
    _thread.device = device


def ipcOpenMemHandle(handle):
    pointer = ctypes.c_uint64()
    _check_device()
    if _driver.cuIpcOpenMemHandle_v2(ctypes.byref(pointer), _Handle.from_buffer_copy(handle), 1):
        raise RuntimeError("cudaErrorInvalidResourceHandle")
    return pointer.value


def ipcCloseMemHandle(pointer):
    _driver.cuIpcCloseMemHandle(ctypes.c_uint64(pointer))


def memcpy(target, source, size, kind):
    _check_device()
    if os.path.exists(os.environ["FAKE_GPU_MEMORY"] + "/broken"):
        raise RuntimeError("cudaErrorUnknown")
    _staged.append((target, ctypes.string_at(source, size)))


def deviceSynchronize():
    while _staged:
        target, data = _staged.pop(0)
        ctypes.memmove(target, data, len(data))


def _check_device():
    """The engine's GPU is called "a"."""
    if os.environ["FAKE_GPUS"][getattr(_thread, "device", 0)] != "a":
        raise RuntimeError("cudaErrorInvalidDevice")
