"""An immutable token mask, and applying masks to logits in host memory."""

import operator
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskd_client._errors import UsageError
from maskd_client._wire.layout import mask_bytes

# If over one token in this many would be listed, a list of ids costs more time and memory than the
# bits.
_SPARSE = 12
# numpy has no bfloat16, so its -inf is written as the int16 with the same bits.
_BFLOAT16_MINUS_INFINITY = -128

# The `Mask.code` that allows every token. In the protocol the same number is NO_TOKENS.
ALL_TOKENS = -1


class _Sparse(NamedTuple):
    allowed: bool
    tokens: NDArray[np.int32]


class Mask:
    """The tokens allowed at one position. Steps and sequences share these freely."""

    __slots__ = ("_prepared", "_sparse", "bits", "code", "exported", "key", "width")

    def __init__(self, bits: bytes, width: int) -> None:
        self.bits = bits
        # Equal for equal masks of the same class. Another process can rebuild the mask from it.
        self.key: bytes | tuple[int, ...] | int = bits
        self.width = width
        # The mask code, which spares a kernel the bits: ALL_TOKENS, -2 - t for only token t, or the
        # table row that holds the mask in the GPU table `exported` while its step lives.
        self.code: int | None = None
        self.exported: object = None
        self._sparse: _Sparse | None = None
        self._prepared = False

    def allows(self, token: int) -> bool:
        return 0 <= token < self.width and bool(self.bits[token >> 3] >> (token & 7) & 1)

    def apply(self, logits: NDArray[Any], start: int, minus_infinity: Any) -> None:
        """Masks one row of logits, whose first column is the token `start`."""
        if not self._prepared:
            self._prepare()
        if self._sparse is None:
            banned = ~self.unpack()[start : start + len(logits)]
            np.putmask(logits, banned, minus_infinity)
            return
        tokens = self._sparse.tokens.astype(np.intp)
        if len(logits) != self.width:
            tokens = tokens[(tokens >= start) & (tokens < start + len(logits))] - start
        if self._sparse.allowed:
            kept = logits[tokens]
            logits.fill(minus_infinity)
            logits[tokens] = kept
        else:
            logits[tokens] = minus_infinity

    def unpack(self) -> NDArray[np.bool_]:
        packed = np.frombuffer(self.bits, np.uint8)
        return np.unpackbits(packed, count=self.width, bitorder="little").view(np.bool_)

    def _prepare(self) -> None:
        allowed = self.unpack()
        count = int(np.count_nonzero(allowed))
        if count * _SPARSE <= self.width:
            self._sparse = _Sparse(True, np.flatnonzero(allowed).astype(np.int32))
        elif (self.width - count) * _SPARSE <= self.width:
            self._sparse = _Sparse(False, np.flatnonzero(~allowed).astype(np.int32))
        self._prepared = True


class Only(Mask):
    """Allows one token. Every forced token has such a mask, so its bits are built on demand."""

    __slots__ = ("token",)

    def __init__(self, token: int, width: int) -> None:
        self.token, self.width = token, width
        self.code = self.key = -2 - token

    @property
    def bits(self) -> bytes:  # type: ignore[override]
        return mask_of([self.token], self.width).bits

    def allows(self, token: int) -> bool:
        return token == self.token

    def apply(self, logits: NDArray[Any], start: int, minus_infinity: Any) -> None:
        column = self.token - start
        logits[: max(0, column)] = minus_infinity
        logits[max(0, column + 1) :] = minus_infinity


class Listed(Mask):
    """Allows a few tokens. The state cache holds thousands, so the bits are built on demand."""

    __slots__ = ("tokens",)

    def __init__(self, tokens: tuple[int, ...], width: int) -> None:
        self.tokens = self.key = tokens
        self.width, self.code = width, None
        self._sparse, self._prepared = None, False

    @property
    def bits(self) -> bytes:  # type: ignore[override]
        return mask_of(self.tokens, self.width).bits

    def allows(self, token: int) -> bool:
        return token in self.tokens

    def _prepare(self) -> None:
        self._sparse, self._prepared = _Sparse(True, np.array(self.tokens, np.int32)), True


def to_bitmask(masks: list[Mask], width: int) -> NDArray[np.int32]:
    joined = bytearray().join([mask.bits for mask in masks])
    return np.frombuffer(joined, np.int32).reshape(len(masks), mask_bytes(width) // 4)


def mask_of(tokens: Iterable[int], width: int) -> Mask:
    bits = bytearray(mask_bytes(width))
    for token in tokens:
        bits[token >> 3] |= 1 << (token & 7)
    return Mask(bytes(bits), width)


@lru_cache(maxsize=64)
def stop_only(stop_tokens: frozenset[int], width: int) -> Mask:
    return Only(min(stop_tokens), width) if len(stop_tokens) == 1 else mask_of(stop_tokens, width)


@lru_cache(maxsize=8)
def all_tokens(width: int) -> Mask:
    mask = Mask(b"\xff" * mask_bytes(width), width)
    mask.code = mask.key = ALL_TOKENS
    return mask


def is_on_host(logits: Any) -> bool:
    return isinstance(logits, np.ndarray) or bool(logits.is_cpu)


def apply_on_host(logits: Any, logits_rows: Iterable[int], masks: list[Mask], start: int) -> None:
    minus_infinity: float = -np.inf
    if not isinstance(logits, np.ndarray):
        import torch

        if logits.dtype == torch.bfloat16:
            logits, minus_infinity = logits.view(torch.int16), _BFLOAT16_MINUS_INFINITY
        logits = logits.numpy()
    for logits_row, mask in zip(logits_rows, masks, strict=True):
        if mask.code != ALL_TOKENS:
            mask.apply(logits[logits_row], start, minus_infinity)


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


def read_logits_rows(rows: Iterable[int] | None, positions: int, row_count: int) -> Iterable[int]:
    if rows is None:
        if row_count != positions:
            raise UsageError(f"the logits have {row_count} rows for {positions} positions")
        return range(positions)
    logits_rows = [operator.index(row) for row in rows]
    if len(logits_rows) != positions:
        raise UsageError(f"rows names {len(logits_rows)} rows for {positions} positions")
    if len(set(logits_rows)) != positions or not all(0 <= row < row_count for row in logits_rows):
        raise UsageError(f"rows must be distinct, and within the logits' {row_count} rows")
    return logits_rows
