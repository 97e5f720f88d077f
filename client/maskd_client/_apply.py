"""Checking logits, and masking those in host memory."""

import operator
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from maskd_client._errors import UsageError
from maskd_client._mask import ANYTHING, Mask

# numpy has no bfloat16, so its -inf is written as the int16 with the same bits.
_BFLOAT16_MINUS_INFINITY = -128


def is_on_host(logits: Any) -> bool:
    return isinstance(logits, np.ndarray) or bool(logits.is_cpu)


def apply_on_host(logits: Any, targets: Iterable[int], masks: list[Mask], start: int) -> None:
    minus_infinity: float = -np.inf
    if not isinstance(logits, np.ndarray):
        import torch

        if logits.dtype == torch.bfloat16:
            logits, minus_infinity = logits.view(torch.int16), _BFLOAT16_MINUS_INFINITY
        logits = logits.numpy()
    for row, mask in zip(targets, masks, strict=True):
        if mask.code != ANYTHING:
            mask.apply(logits[row], start, minus_infinity)


def as_matrix(logits: Any) -> Any:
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


def check_width(columns: int, width: int, vocab_start: int | None) -> None:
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


def target_rows(rows: Iterable[int] | None, positions: int, height: int) -> Iterable[int]:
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
