"""The mask table on a device, and which of its rows each row of the logits gets."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch

from maskd_client._errors import UsageError
from maskd_client._masks.device import gpu
from maskd_client._masks.mask import ANYTHING, Mask
from maskd_client._wire.layout import mask_bytes

if TYPE_CHECKING:
    from maskd_client._masks.device.exported import ExportedTable


class DeviceTable:
    """Its tensors never move, so a CUDA graph may hold their addresses.

    A code below the exported table's size names a row that the daemon wrote. Higher ones name
    rows of its own, which it uploads on the stream that reads them, and so may reuse at once.
    """

    def __init__(
        self,
        device: torch.device,
        width: int,
        height: int,
        rows: int,
        exported: ExportedTable | None = None,
    ) -> None:
        # A tensor made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            self._codes = torch.full((height,), ANYTHING, dtype=torch.int32, device=device)
            self.device, self.height = self._codes.device, height
            if exported is not None and exported.rows.device != self.device:
                exported = None
            shape = max(height, rows), mask_bytes(width) // 4
            self._own = torch.empty(shape, dtype=torch.int32, device=device)
        self.lock = threading.Lock()
        self._exported = exported
        self._first_own = len(exported.rows) if exported else 0
        self._has_kernel = gpu.has_kernel(self.device)
        self._stream = gpu.stream(self.device)
        # Least recently used first.
        self._slots: OrderedDict[object, int] = OrderedDict()
        self._leases = _Leases(self.device)
        weakref.finalize(self, self._leases.drain).atexit = False

    def load(self, targets: Iterable[int], masks: list[Mask], leases: list[object]) -> None:
        """Uploads the masks that it lacks, without waiting. Other rows are left unconstrained."""
        if gpu.is_capturing(self.device):
            raise UsageError(
                "a CUDA graph would replay this one step's masks; capture DeviceMasks.apply, "
                "and call its load() before each replay"
            )
        self._follow_stream()
        if self._exported is not None:
            self._leases.replace(leases)
        codes, new = [ANYTHING] * self.height, dict[int, bytes]()
        for target, mask in zip(targets, masks, strict=True):
            code = mask.code
            if code is None or (code >= 0 and mask.exported is not self._exported):
                code = self._first_own + self._slot(mask, new)
            codes[target] = code
        try:
            self._upload(codes, new)
        except BaseException:
            self._slots.clear()
            raise

    def apply(self, logits: torch.Tensor, start: int) -> None:
        if not logits.numel():
            return
        if self._has_kernel:
            from maskd_client._masks.device import kernel

            exported = self._exported.rows if self._exported else None
            with gpu.selected(self.device):
                kernel.launch(logits, self._codes, exported, self._own, start)
            return
        code = self._codes[: len(logits), None].long()
        token = torch.arange(start, start + logits.shape[1], device=self.device)
        words = self._own[(code[:, 0] - self._first_own).clamp(min=0)]
        if self._exported is not None:
            theirs = self._exported.rows[code[:, 0].clamp(0, self._first_own - 1)]
            words = torch.where(code < self._first_own, theirs, words)
        bits = words[:, token >> 5] >> (token & 31).int() & 1
        banned = torch.where(code < 0, token != -2 - code, bits == 0)
        logits.masked_fill_(banned & (code != ANYTHING), -torch.inf)

    def _slot(self, mask: Mask, new: dict[int, bytes]) -> int:
        """There are at least `height` slots, so the oldest is never one of this batch."""
        slots = self._slots
        slot = slots.get(mask.key)
        if slot is None:
            slot = len(slots) if len(slots) < len(self._own) else slots.popitem(last=False)[1]
            slots[mask.key], new[slot] = slot, mask.bits
        else:
            slots.move_to_end(mask.key)
        return slot

    def _upload(self, codes: list[int], new: dict[int, bytes]) -> None:
        head, words = len(codes) + len(new), self._own.shape[1]
        # torch keeps pinned memory from being reused until the copy out of it has ended.
        pinned = self.device.type == "cuda"
        staged = torch.empty(head + len(new) * words, dtype=torch.int32, pin_memory=pinned)
        host = staged.numpy()
        host[:head] = [*codes, *new]
        if new:
            host[head:] = np.frombuffer(b"".join(new.values()), np.int32)
            staged = staged.to(self.device, non_blocking=pinned)
            slots = staged[len(codes) : head].long()
            self._own.index_copy_(0, slots, staged[head:].view(-1, words))
        self._codes.copy_(staged[: len(codes)], non_blocking=pinned)

    def _follow_stream(self) -> None:
        stream = gpu.stream(self.device)
        if stream is not None and self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
            self._codes.record_stream(stream)
            self._own.record_stream(stream)
            self._stream = stream


class _Leases:
    """Keeps the daemon from reusing rows until the work that reads them has ended."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._loaded: list[object] = []
        self._ending: deque[tuple[gpu.Event, list[object]]] = deque()

    def replace(self, leases: list[object]) -> None:
        if self._loaded:
            self._ending.append((gpu.after_queued_work(self._device), self._loaded))
        self._loaded = leases
        while self._ending and self._ending[0][0].query():
            self._ending.popleft()

    def drain(self) -> None:
        if self._loaded or self._ending:
            gpu.synchronize(self._device)
        self._loaded = []
        self._ending.clear()
