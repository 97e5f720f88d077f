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
    table = _table(logits.device, width, len(logits))
    with table.lock:
        table.load(logits_rows, masks, [])
        table.apply(logits, 0)


def prepare(device: Any, width: int, max_logits_rows: int, dtype: Any) -> None:
    """Allocates the mask table and compiles the kernel, which the first request would wait for."""
    import torch

    for each in {dtype, torch.float32}:
        if not is_on_host(logits := torch.zeros(1, width, dtype=each, device=device)):
            _table(logits.device, width, max_logits_rows)
            apply(logits, [0], [all_tokens(width)], width)


def _table(device: Any, width: int, logits_rows: int) -> DeviceTable:
    from maskd_client._masks.device.table import DeviceTable

    table = _tables.get((device, width))
    if table is None or table.max_logits_rows < logits_rows:
        # Only an engine that did not `prepare` outgrows its table.
        rows = max(64, logits_rows if table is None else 2 * logits_rows)
        table = DeviceTable(device, width, rows, _TABLE_BYTES // mask_bytes(width))
        _tables[device, width] = table
    return table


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
