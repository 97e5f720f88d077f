"""Masks on their way to an engine's sampler, which may be in another process."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from maskd_client._masks.mask import (
    ALL_TOKENS,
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


def apply(logits: Any, logits_rows: Iterable[int], masks: list[Mask], width: int) -> None:
    """Masks the logits in a process that has no client, such as vLLM's GPU worker."""
    logits = trim_to_vocab(logits, width)
    if is_on_host(logits):
        apply_on_host(logits, logits_rows, masks, 0)
        return
    from maskd_client._masks.device.table import DeviceTable

    table = _tables.get((logits.device, width))
    if table is None or table.max_logits_rows < len(logits):
        table_rows = _TABLE_BYTES // mask_bytes(width)
        table = DeviceTable(logits.device, width, max(64, 2 * len(logits)), table_rows)
        _tables[logits.device, width] = table
    with table.lock:
        table.load(logits_rows, masks, [])
        table.apply(logits, 0)


def trim_to_vocab(logits: Any, width: int) -> Any:
    """Bans and cuts off the columns past `width`, which a padded LM head may have."""
    if logits.shape[1] > width:
        logits[:, width:] = -math.inf
    return as_matrix(logits[:, :width])


def pack(masks: list[Mask]) -> list[Packed]:
    """Pickle writes each object once, so a mask that many positions share travels once."""
    return [mask.key for mask in masks]


def unpack(packed: list[Packed], width: int) -> list[Mask]:
    distinct = {item: _mask(item, width) for item in set(packed)}
    return [distinct[item] for item in packed]


@lru_cache(maxsize=256)
def edited(mask: Mask, tokens: Collection[int], allowed: bool) -> Mask:
    """A copy of the mask in which these tokens are allowed, or banned."""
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
    return all_tokens(width) if item == ALL_TOKENS else Only(-2 - item, width)
