"""vLLM's workers: they apply masks from a table on their device, and learn of spans.

The hooks are installed when the first message that needs them arrives, since a worker on another
machine need not have loaded the plug-in.
"""

from __future__ import annotations

import functools
import itertools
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

    def __init__(self, masks: list[Mask], counts: list[int], stride: int, is_fixed: bool) -> None:
        """Each request has its count of masks. In the array it has `stride`, unless that is 0.

        Unless the rows of logits are fixed, the device may verify less than was scheduled.
        """
        self.masks, self.counts, self.width = masks, counts, masks[0].width
        self.stride, self.is_fixed = stride, is_fixed

    def __reduce__(self) -> tuple[Any, ...]:
        rest = self.counts, self.stride, self.is_fixed
        return _rebuild, (mask_rows.pack(self.masks), self.width, *rest)

    def by_request(self) -> list[list[Mask]]:
        ends = itertools.accumulate(self.counts)
        return [self.masks[end - n : end] for n, end in zip(self.counts, ends, strict=True)]

    @functools.cached_property
    def array(self) -> NDArray[np.int32]:
        padded = (own + own[-1:] * (self.stride - len(own)) for own in self.by_request())
        return to_bitmask(list(itertools.chain(*padded)), self.width)

    def __getitem__(self, index: Any) -> Any:
        return self.array[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.array, name)


class Outputs:
    """For the older runner: every output token of the requests that have jumped."""

    def __init__(self, tokens: dict[str, list[int]]) -> None:
        self.tokens = tokens
        install()

    def __reduce__(self) -> tuple[Any, ...]:
        return Outputs, (self.tokens,)


class Drafts:
    """For the newer runner, which takes drafts from its device: those that the scheduler chose."""

    def __init__(self, tokens: dict[str, list[int]]) -> None:
        self.tokens = tokens
        install()

    def __reduce__(self) -> tuple[Any, ...]:
        return Drafts, (self.tokens,)


def _rebuild(packed: list[mask_rows.Packed], width: int, *rest: Any) -> Rows:
    install()
    return Rows(mask_rows.unpack(packed, width), *rest)


@functools.cache
def install() -> None:
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

    from maskd_client.engines.vllm._versions import HAS_OLDER_RUNNER

    if HAS_OLDER_RUNNER:
        _hook_older_runner()
    else:
        from vllm.v1.worker.cpu.structured_outputs import CPUStructuredOutputsWorker

        _hook_newer_runner(CPUStructuredOutputsWorker)
    _hook_newer_runner(StructuredOutputsWorker)
    _hook_drafts()


def _hook_drafts() -> None:
    import torch
    from vllm.utils.torch_utils import async_tensor_h2d
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    stock = GPUModelRunner.update_requests

    @functools.wraps(stock)
    def update(self: Any, scheduled: Any) -> None:
        stock(self, scheduled)
        if drafts := getattr(scheduled, "maskd_drafts", None):
            held, slots = self.req_states.draft_tokens, self.req_states.req_id_to_index
            padding = [-1] * held.shape[1]
            rows = [
                [slots[key], *(d + padding)[: len(padding)]] for key, d in drafts.tokens.items()
            ]
            sent = async_tensor_h2d(rows, dtype=torch.int64, device=held.device)
            held[sent[:, 0]] = sent[:, 1:].to(held.dtype)

    GPUModelRunner.update_requests = update


def _hook_newer_runner(worker: Any) -> None:
    stock = worker.apply_grammar_bitmask

    @functools.wraps(stock)
    def apply(self: Any, logits: Any, batch: Any, keys: list[str], bitmask: Any) -> None:
        if not isinstance(bitmask, Rows):
            stock(self, logits, batch, keys, bitmask)
        elif not bitmask.is_fixed:
            # Only the device knows which rows are whose.
            stock(self, logits, batch, keys, bitmask.array)
        else:
            first = dict(zip(batch.req_ids, batch.cu_num_logits_np.tolist(), strict=False))
            counted = zip(keys, bitmask.counts, strict=True)
            targets = [row for key, n in counted for row in range(first[key], first[key] + n)]
            mask_rows.apply(logits, targets, bitmask.masks, bitmask.width)

    worker.apply_grammar_bitmask = apply


def _hook_older_runner() -> None:
    from vllm.v1.worker import gpu_model_runner as module

    stock_apply, stock_update = module.apply_grammar_bitmask, module.GPUModelRunner._update_states

    @functools.wraps(stock_apply)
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

    @functools.wraps(stock_update)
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
