"""The mask table on a device, and the mask code of each logits row."""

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
from maskd_client._masks.mask import ALL_TOKENS, Mask
from maskd_client._wire.layout import mask_bytes

if TYPE_CHECKING:
    from maskd_client._masks.device.exported import ExportedTable


class DeviceTable:
    """Its tensors never move, so a CUDA graph may hold their addresses.

    Mask codes below the exported table's size name table rows that the daemon wrote by CUDA IPC.
    Higher codes name this table's own rows. Those are uploaded on the CUDA stream that reads them,
    so they can be reused at once.
    """

    def __init__(
        self,
        device: torch.device,
        width: int,
        max_logits_rows: int,
        table_rows: int,
        exported: ExportedTable | None = None,
    ) -> None:
        # A tensor made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            self._codes = torch.full(
                (max_logits_rows,), ALL_TOKENS, dtype=torch.int32, device=device
            )
            self.device, self.max_logits_rows = self._codes.device, max_logits_rows
            if exported is not None and exported.rows.device != self.device:
                exported = None
            shape = max(max_logits_rows, table_rows), mask_bytes(width) // 4
            self._own = torch.empty(shape, dtype=torch.int32, device=device)
        self.lock = threading.Lock()
        self._exported = exported
        self._first_own = len(exported.rows) if exported else 0
        self._has_kernel = gpu.has_kernel(self.device)
        self._stream = gpu.stream(self.device)
        # The own table row of each `Mask.key`, least recently used first.
        self._own_rows: OrderedDict[object, int] = OrderedDict()
        self._leases = _Leases(self.device)
        weakref.finalize(self, self._leases.drain).atexit = False

    def load(self, logits_rows: Iterable[int], masks: list[Mask], leases: list[object]) -> None:
        """Queues the upload of new masks. Logits rows that are not named become unconstrained."""
        if gpu.is_capturing(self.device):
            raise UsageError(
                "a CUDA graph would replay this one step's masks; capture DeviceMasks.apply, "
                "and call its load() before each replay"
            )
        self._follow_stream()
        if self._exported is not None:
            self._leases.replace(leases)
        codes, new = [ALL_TOKENS] * self.max_logits_rows, dict[int, bytes]()
        for logits_row, mask in zip(logits_rows, masks, strict=True):
            code = mask.code
            if code is None or (code >= 0 and mask.exported is not self._exported):
                code = self._first_own + self._own_row(mask, new)
            codes[logits_row] = code
        try:
            self._upload(codes, new)
        except BaseException:
            self._own_rows.clear()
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
        logits.masked_fill_(banned & (code != ALL_TOKENS), -torch.inf)

    def _own_row(self, mask: Mask, new: dict[int, bytes]) -> int:
        """The table has a row per logits row or more, so eviction never hits the current batch."""
        own_rows = self._own_rows
        table_row = own_rows.get(mask.key)
        if table_row is None:
            table_row = (
                len(own_rows) if len(own_rows) < len(self._own) else own_rows.popitem(last=False)[1]
            )
            own_rows[mask.key], new[table_row] = table_row, mask.bits
        else:
            own_rows.move_to_end(mask.key)
        return table_row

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
            own_rows = staged[len(codes) : head].long()
            self._own.index_copy_(0, own_rows, staged[head:].view(-1, words))
        self._codes.copy_(staged[: len(codes)], non_blocking=pinned)

    def _follow_stream(self) -> None:
        stream = gpu.stream(self.device)
        if stream is not None and self._stream is not None and stream != self._stream:
            stream.wait_stream(self._stream)
            self._codes.record_stream(stream)
            self._own.record_stream(stream)
            self._stream = stream


class _Leases:
    """Keeps the daemon from reusing table rows until the GPU work that reads them has ended."""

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
