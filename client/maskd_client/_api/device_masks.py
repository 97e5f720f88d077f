"""Applying masks from inside a CUDA graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from maskd_client._api.step import Step
from maskd_client._errors import UsageError
from maskd_client._masks.mask import as_matrix, check_width, target_rows

if TYPE_CHECKING:
    from maskd_client._masks.device.table import DeviceTable


class DeviceMasks:
    """One batch's masks at fixed addresses on a device. Made by `Client.device_masks`.

    Capture `apply` once, and call `load` before each replay, on the stream that replays.
    One thread at a time may use it.
    """

    def __init__(self, table: DeviceTable, width: int) -> None:
        self._table, self._width = table, width

    def load(self, step: Step, rows: Iterable[int] | None = None) -> None:
        """Waits for the step's masks, and queues their upload.

        `rows` gives the logits row of each position; by default the first ones. The others are
        left unconstrained, as all are before the first load.
        """
        masks = step._position_masks()
        if step._dispatcher.width != self._width:
            raise UsageError("the step is of a client with another vocab_size")
        targets = target_rows(
            range(len(masks)) if rows is None else rows, len(masks), self._table.height
        )
        self._table.load(targets, masks, step._leases())

    def apply(self, logits: Any, vocab_start: int | None = None) -> None:
        """Masks the logits in place with what was loaded last. Otherwise as `Step.apply`."""
        logits = as_matrix(logits)
        check_width(logits.shape[1], self._width, vocab_start)
        if getattr(logits, "device", None) != self._table.device:
            raise UsageError(f"the logits must be a tensor on {self._table.device}")
        if len(logits) > self._table.height:
            raise UsageError(f"the logits have {len(logits)} rows, over {self._table.height}")
        self._table.apply(logits, vocab_start or 0)
