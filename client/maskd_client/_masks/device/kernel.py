"""The Triton kernel: looks up each logits row's mask in the table, and applies it in place."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl

if TYPE_CHECKING:
    import torch

BLOCK = 4096


# Triton reads annotations as types of its own, so the arguments have none.
@triton.jit(do_not_specialize=["exported_rows", "start", "row_stride"])  # type: ignore[untyped-decorator]
def mask_logits(  # type: ignore[no-untyped-def]
    logits,
    codes,
    exported,
    own,
    exported_rows,
    words,
    columns,
    start,
    row_stride,
    column_stride,
    block: tl.constexpr,
):
    # A large batch of logits has more elements than 32 bits can count.
    logits_row = tl.program_id(0).to(tl.int64)
    code = tl.load(codes + logits_row)
    # -1 is ALL_TOKENS. A Triton kernel cannot read an ordinary global.
    if code != -1:
        column = tl.program_id(1) * block + tl.arange(0, block)
        inside = column < columns
        token = start + column
        if code < 0:
            banned = token != -2 - code
        else:
            if code < exported_rows:
                mask = exported + code.to(tl.int64) * words
            else:
                mask = own + (code - exported_rows).to(tl.int64) * words
            word = tl.load(mask + (token >> 5), mask=inside, other=0)
            banned = (word >> (token & 31)) & 1 == 0
        target = logits + logits_row * row_stride + column.to(tl.int64) * column_stride
        tl.store(target, float("-inf"), mask=inside & banned)


def launch(
    logits: "torch.Tensor",
    codes: "torch.Tensor",
    exported: "torch.Tensor | None",
    own: "torch.Tensor",
    start: int,
) -> None:
    """Queues the kernel on the current device's current stream."""
    row_count, columns = logits.shape
    mask_logits[row_count, -(-columns // BLOCK)](
        logits,
        codes,
        own if exported is None else exported,
        own,
        0 if exported is None else len(exported),
        own.shape[1],
        columns,
        start,
        *logits.stride(),
        BLOCK,
    )
