"""Every call into torch's CUDA runtime."""

from __future__ import annotations

import importlib.util
from typing import Any, Protocol

import torch


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


def make_current(index: int | None) -> torch.device:
    """Makes that GPU's context this thread's, as the driver's calls need. Raises OSError."""
    if not torch.cuda.is_available() or torch.version.hip:
        raise OSError("torch finds no CUDA device")
    if index is not None:
        torch.cuda.set_device(index)
    torch.cuda.synchronize()
    return torch.device("cuda", torch.cuda.current_device())


def view(owner: Any, device: torch.device) -> torch.Tensor:
    """A tensor over the memory that `owner` describes, which keeps `owner` alive."""
    return torch.as_tensor(owner, device=device)


def has_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None


def selected(device: torch.device) -> torch.cuda.device:
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


def stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def after_queued_work(device: torch.device) -> Event:
    event: Event = torch.cuda.current_stream(device).record_event()
    return event


def synchronize(device: torch.device) -> None:
    torch.cuda.synchronize(device)
