"""Masking logits in place, for numpy and torch."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from maskd_client._errors import UsageError
from maskd_client._mask import Mask, anything

if TYPE_CHECKING:
    import torch

# numpy has no bfloat16, so its -inf is written as the int16 with the same bits.
_BFLOAT16_MINUS_INFINITY = -128


def apply_masks(
    masks: list[Mask], width: int, logits: Any, rows: Iterable[int] | None, vocab_start: int | None
) -> None:
    """Checks everything first, so that a refused call leaves the logits untouched."""
    logits = _as_matrix(logits)
    _check_width(logits.shape[1], width, vocab_start)
    targets = _target_rows(rows, len(masks), logits.shape[0])
    unconstrained = anything(width)
    work = [pair for pair in zip(targets, masks, strict=True) if pair[1] is not unconstrained]
    start = vocab_start or 0

    minus_infinity: float = -np.inf
    if not isinstance(logits, np.ndarray):
        import torch

        if logits.device.type != "cpu":
            apply_on_device(logits, work, start)
            return
        if logits.dtype == torch.bfloat16:
            logits, minus_infinity = logits.view(torch.int16), _BFLOAT16_MINUS_INFINITY
        logits = logits.numpy()
    for row, mask in work:
        mask.apply(logits[row], start, minus_infinity)


def apply_on_device(logits: torch.Tensor, work: list[tuple[int, Mask]], start: int) -> None:
    """Uploads each distinct mask once, and unpacks it on the logits' device."""
    import torch

    if not work:
        return
    slots = {anything(work[0][1].width): 0}
    slot_of_row = [0] * len(logits)
    for row, mask in work:
        slot_of_row[row] = slots.setdefault(mask, len(slots))
    joined = bytearray().join(mask.bits for mask in slots)
    packed = torch.frombuffer(joined, dtype=torch.uint8).to(logits.device)
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    banned = ((packed[:, None] >> shifts) & 1 == 0).view(len(slots), -1)
    index = torch.tensor(slot_of_row, device=logits.device)
    logits.masked_fill_(banned[index, start : start + logits.shape[1]], -np.inf)


def _as_matrix(logits: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(logits, torch.Tensor):
        usable = logits.dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
        logits = logits.detach()
    elif isinstance(logits, np.ndarray):
        usable = logits.dtype.kind == "f"
        if not logits.flags.writeable:
            raise UsageError("the logits are read-only, and masks are applied in place")
    else:
        raise UsageError(f"logits must be a torch or numpy array, not {type(logits).__name__}")
    if not usable:
        raise UsageError(f"logits must be floating point, not {logits.dtype}")
    if logits.ndim not in (1, 2):
        raise UsageError(f"logits must have shape (rows, vocab_size), not {tuple(logits.shape)}")
    return logits if logits.ndim == 2 else logits[None]


def _check_width(columns: int, width: int, vocab_start: int | None) -> None:
    if vocab_start is None:
        if columns != width:
            raise UsageError(
                f"the logits' width is {columns} but the connection's vocab_size is {width}; "
                "pass the true width to connect(), or vocab_start for a shard"
            )
    elif not 0 <= vocab_start <= width - columns:
        raise UsageError(
            f"a shard of width {columns} at vocab_start {vocab_start} "
            f"does not fit the connection's vocab_size, {width}"
        )


def _target_rows(rows: Iterable[int] | None, positions: int, height: int) -> Iterable[int]:
    if rows is None:
        if height != positions:
            raise UsageError(f"the logits have {height} rows for {positions} positions")
        return range(positions)
    targets = [operator.index(row) for row in rows]
    if len(targets) != positions:
        raise UsageError(f"rows names {len(targets)} rows for {positions} positions")
    if len(set(targets)) != positions or not all(0 <= row < height for row in targets):
        raise UsageError(f"rows must be distinct, and within the logits' {height} rows")
    return targets
