"""Applying masks from inside a CUDA graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from maskd_client._api.step import Step
from maskd_client._errors import UsageError
from maskd_client._masks.mask import as_matrix, check_width, read_logits_rows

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

        `rows` gives the logits row of each position; by default, the first rows in order. All other
        logits rows are left unconstrained, as every row is before the first load.
        """
        masks = step._position_masks()
        if step._session.width != self._width:
            raise UsageError("the step belongs to a client with another vocab_size")
        logits_rows = read_logits_rows(
            range(len(masks)) if rows is None else rows, len(masks), self._table.max_logits_rows
        )
        self._table.load(logits_rows, masks, step._leases())

    def apply(self, logits: Any, vocab_start: int | None = None) -> None:
        """Masks the logits in place with what was loaded last. Otherwise as `Step.apply`."""
        logits = as_matrix(logits)
        check_width(logits.shape[1], self._width, vocab_start)
        if getattr(logits, "device", None) != self._table.device:
            raise UsageError(f"the logits must be a tensor on {self._table.device}")
        if len(logits) > self._table.max_logits_rows:
            raise UsageError(
                f"the logits have {len(logits)} rows, over {self._table.max_logits_rows}"
            )
        self._table.apply(logits, vocab_start or 0)
