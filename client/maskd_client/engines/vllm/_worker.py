"""vLLM's workers: they apply masks from a table on their device, and learn of spans.

The hooks are installed when the first message that needs them arrives, since a worker on another
machine need not have loaded the plug-in.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskd_client._masks.mask import Mask, to_bitmask
from maskd_client.engines._serving import masks as mask_rows

_WORKERS = ("vllm.v1.worker.gpu_worker.Worker", "vllm.v1.worker.cpu_worker.CPUWorker")


def is_known(config: Any) -> bool:
    return config.parallel_config.worker_cls in _WORKERS


class Rows:
    """Stands in for the bitmask. Code that takes it for an array gets one."""

    def __init__(self, masks: list[Mask]) -> None:
        self.masks, self.width = masks, masks[0].width
        _install()

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (mask_rows.pack(self.masks), self.width)

    @functools.cached_property
    def array(self) -> NDArray[np.int32]:
        return to_bitmask(self.masks, self.width)

    def __getitem__(self, index: Any) -> Any:
        return self.array[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.array, name)


class Outputs:
    """For the older runner: every output token of the requests that have jumped."""

    def __init__(self, tokens: dict[str, list[int]]) -> None:
        self.tokens = tokens
        _install()

    def __reduce__(self) -> tuple[Any, ...]:
        return Outputs, (self.tokens,)


def _rebuild(packed: list[mask_rows.Packed], width: int) -> Rows:
    return Rows(mask_rows.unpack(packed, width))


@functools.cache
def _install() -> None:
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

    from maskd_client.engines.vllm._versions import FIXED_STRIDE

    if FIXED_STRIDE:
        from vllm.v1.worker.cpu.structured_outputs import CPUStructuredOutputsWorker

        _hook_newer_runner(CPUStructuredOutputsWorker)
    else:
        _hook_older_runner()
    _hook_newer_runner(StructuredOutputsWorker)


def _hook_newer_runner(worker: Any) -> None:
    stock = worker.apply_grammar_bitmask

    def apply(self: Any, logits: Any, batch: Any, keys: list[str], bitmask: Any) -> None:
        if not isinstance(bitmask, Rows):
            stock(self, logits, batch, keys, bitmask)
        elif len(logits) != len(batch.req_ids):
            # With drafts, only the device knows which rows are whose.
            stock(self, logits, batch, keys, bitmask.array)
        else:
            row_of = {key: row for row, key in enumerate(batch.req_ids)}
            masks = bitmask.masks[:: len(bitmask.masks) // len(keys)]
            mask_rows.apply(logits, map(row_of.__getitem__, keys), masks, bitmask.width)

    worker.apply_grammar_bitmask = apply


def _hook_older_runner() -> None:
    from vllm.v1.worker import gpu_model_runner as module

    stock_apply, stock_update = module.apply_grammar_bitmask, module.GPUModelRunner._update_states

    def apply(scheduled: Any, grammar: Any, batch: Any, logits: Any) -> None:
        rows = grammar.grammar_bitmask
        if not isinstance(rows, Rows):
            stock_apply(scheduled, grammar, batch, logits)
            return
        drafts = scheduled.scheduled_spec_decode_tokens
        targets = _positions(batch.req_ids, drafts)
        sources = _positions(grammar.structured_output_request_ids, drafts)
        keys = [key for key in sources if key in targets]
        masks = [rows.masks[row] for key in keys for row in sources[key]]
        mask_rows.apply(logits, [row for key in keys for row in targets[key]], masks, rows.width)

    def update(self: Any, scheduled: Any) -> Any:
        outputs = getattr(scheduled, "maskd_outputs", None)
        for key, tokens in outputs.tokens.items() if outputs else ():
            # A request that is missing from the batch is added again, from its state.
            self.input_batch.remove_request(key)
            self.requests[key].output_token_ids[:] = tokens
        return stock_update(self, scheduled)

    module.apply_grammar_bitmask, module.GPUModelRunner._update_states = apply, update


def _positions(keys: Iterable[str], drafts: dict[str, list[int]]) -> dict[str, range]:
    found, start = {}, 0
    for key in keys:
        found[key] = range(start, start := start + 1 + len(drafts.get(key, ())))
    return found
