"""Masks on their way to an engine's sampler, which may be in another process."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from maskd_client._masks.mask import (
    Listed,
    Mask,
    Only,
    all_tokens,
    apply_on_host,
    as_matrix,
    is_on_host,
)
from maskd_client._wire.layout import mask_bytes

if TYPE_CHECKING:
    from maskd_client._masks.device.table import DeviceTable

Packed = bytes | tuple[int, ...] | int

_TABLE_BYTES = 32 << 20
_tables: dict[tuple[Any, int], DeviceTable] = {}


def apply(logits: Any, targets: Iterable[int], masks: list[Mask], width: int) -> None:
    """For a process with no client."""
    logits = fitted(logits, width)
    if is_on_host(logits):
        apply_on_host(logits, targets, masks, 0)
        return
    from maskd_client._masks.device.table import DeviceTable

    table = _tables.get((logits.device, width))
    if table is None or table.max_logits_rows < len(logits):
        rows = _TABLE_BYTES // mask_bytes(width)
        table = DeviceTable(logits.device, width, max(64, 2 * len(logits)), rows)
        _tables[logits.device, width] = table
    with table.lock:
        table.load(targets, masks, [])
        table.apply(logits, 0)


def fitted(logits: Any, width: int) -> Any:
    """A model's head may be wider than its configuration says. Those columns are no tokens."""
    if logits.shape[1] > width:
        logits[:, width:] = -math.inf
    return as_matrix(logits[:, :width])


def pack(masks: list[Mask]) -> list[Packed]:
    """Pickle writes an object once, so a mask that many rows share travels once."""
    return [mask.key for mask in masks]


def unpack(packed: list[Packed], width: int) -> list[Mask]:
    distinct = {item: _mask(item, width) for item in set(packed)}
    return [distinct[item] for item in packed]


@lru_cache(maxsize=256)
def edited(mask: Mask, tokens: Collection[int], allowed: bool) -> Mask:
    bits = bytearray(mask.bits)
    for token in tokens:
        bits[token >> 3] = bits[token >> 3] & ~(1 << (token & 7)) | allowed << (token & 7)
    return Mask(bytes(bits), mask.width)


@lru_cache(maxsize=1024)
def _mask(item: Packed, width: int) -> Mask:
    if isinstance(item, bytes):
        return Mask(item, width)
    if isinstance(item, tuple):
        return Listed(item, width)
    return all_tokens(width) if item == -1 else Only(-2 - item, width)
