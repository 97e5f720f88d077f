"""Getting a batch's masks onto its logits, beside xgrammar's copy and kernel."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import xgrammar as xgr

from maskd.bench import replay


def measure(workload: replay.Workload, batch: int, steps: int, device: str) -> dict[str, Any]:
    """Both get the same masks. maskd's time includes uploading or indexing the new ones."""
    on_gpu = device == "cuda"
    engine = workload.maskd(batch)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    source = torch.randn(batch, workload.client.vocab_size, dtype=dtype, device=device)
    ours, theirs = source.clone(), source.clone()
    bitmask = torch.empty(batch, (source.shape[1] + 31) // 32, dtype=torch.int32, pin_memory=on_gpu)

    def timed(logits: torch.Tensor, apply: Callable[[], None]) -> float:
        logits.copy_(source)
        if on_gpu:
            torch.cuda.synchronize()
        began = time.perf_counter()
        apply()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    def with_xgrammar() -> None:
        xgr.apply_token_bitmask_inplace(theirs, bitmask.to(device, non_blocking=True))

    times = []
    for _ in range(steps):
        engine.begin()()
        bitmask.numpy()[:] = engine.step.bitmask()
        times.append((timed(ours, lambda: engine.step.apply(ours)), timed(theirs, with_xgrammar)))
        if not torch.equal(ours, theirs):
            raise RuntimeError("maskd and xgrammar masked the logits differently")
        engine.sample()
    maskd_ms, xgrammar_ms = (1000 * statistics.median(side) for side in zip(*times, strict=True))
    return {
        "batch": batch,
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "transport": workload.client.transport,
        "maskd_ms": maskd_ms,
        "xgrammar_ms": xgrammar_ms,
        "speedup": xgrammar_ms / maskd_ms,
    }
