"""Hooks in vLLM's GPU workers, which apply masks and receive forced spans and drafts.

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
from maskd_client._wire.layout import INVALID_TOKEN
from maskd_client.engines._serving import masks as engine_masks

_WORKERS = ("vllm.v1.worker.gpu_worker.Worker", "vllm.v1.worker.cpu_worker.CPUWorker")


def is_known(config: Any) -> bool:
    return config.parallel_config.worker_cls in _WORKERS


class BatchMasks:
    """Replaces vLLM's bitmask, and turns into that array for any code that uses it as one."""

    def __init__(
        self, masks: list[Mask], counts: list[int], stride: int, has_fixed_logits_rows: bool
    ) -> None:
        """`counts` is each request's number of masks. `array` pads that to `stride`, unless 0.

        `has_fixed_logits_rows` is false under adaptive verification, where the device may verify
        fewer draft tokens than were scheduled.
        """
        self.masks, self.counts, self.width = masks, counts, masks[0].width
        self.stride, self.has_fixed_logits_rows = stride, has_fixed_logits_rows

    def __reduce__(self) -> tuple[Any, ...]:
        rest = self.counts, self.stride, self.has_fixed_logits_rows
        return _rebuild, (engine_masks.pack(self.masks), self.width, *rest)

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


class _TokensByRequest:
    """Unpickling one installs the hooks in the GPU worker that receives it."""

    def __init__(self, tokens: dict[str, list[int]]) -> None:
        self.tokens = tokens
        install()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tokens,)


class OutputTokens(_TokensByRequest):
    """For the V1 model runner: every output token of the requests that have jumped."""


class DraftTokens(_TokensByRequest):
    """For the V2 model runner, which reads drafts from its device: the scheduler's drafts."""


def _rebuild(packed: list[engine_masks.Packed], width: int, *rest: Any) -> BatchMasks:
    install()
    return BatchMasks(engine_masks.unpack(packed, width), *rest)


@functools.cache
def install() -> None:
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

    from maskd_client.engines.vllm._versions import HAS_OLDER_RUNNER

    if HAS_OLDER_RUNNER:
        _hook_v1_runner()
    else:
        from vllm.v1.worker.cpu.structured_outputs import CPUStructuredOutputsWorker

        _hook_v2_runner(CPUStructuredOutputsWorker)
    _hook_v2_runner(StructuredOutputsWorker)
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
            padding = [INVALID_TOKEN] * held.shape[1]
            rows = [
                [slots[request_id], *(d + padding)[: len(padding)]]
                for request_id, d in drafts.tokens.items()
            ]
            sent = async_tensor_h2d(rows, dtype=torch.int64, device=held.device)
            held[sent[:, 0]] = sent[:, 1:].to(held.dtype)

    GPUModelRunner.update_requests = update


def _hook_v2_runner(worker: Any) -> None:
    stock = worker.apply_grammar_bitmask

    @functools.wraps(stock)
    def apply(self: Any, logits: Any, batch: Any, request_ids: list[str], bitmask: Any) -> None:
        if not isinstance(bitmask, BatchMasks):
            stock(self, logits, batch, request_ids, bitmask)
        elif not bitmask.has_fixed_logits_rows:
            # Only the device knows which logits rows belong to which request.
            stock(self, logits, batch, request_ids, bitmask.array)
        else:
            first = dict(zip(batch.req_ids, batch.cu_num_logits_np.tolist(), strict=False))
            counted = zip(request_ids, bitmask.counts, strict=True)
            logits_rows = [
                row
                for request_id, n in counted
                for row in range(first[request_id], first[request_id] + n)
            ]
            engine_masks.apply(logits, logits_rows, bitmask.masks, bitmask.width)

    worker.apply_grammar_bitmask = apply


def _hook_v1_runner() -> None:
    from vllm.v1.worker import gpu_model_runner as module

    stock_apply, stock_update = module.apply_grammar_bitmask, module.GPUModelRunner._update_states

    @functools.wraps(stock_apply)
    def apply(scheduled: Any, grammar: Any, batch: Any, logits: Any) -> None:
        bitmask = grammar.grammar_bitmask
        if not isinstance(bitmask, BatchMasks):
            stock_apply(scheduled, grammar, batch, logits)
            return
        drafts = scheduled.scheduled_spec_decode_tokens
        logits_rows = _ranges(batch.req_ids, drafts)
        positions = _ranges(grammar.structured_output_request_ids, drafts)
        request_ids = [request_id for request_id in positions if request_id in logits_rows]
        masks = [bitmask.masks[at] for request_id in request_ids for at in positions[request_id]]
        masked_rows = [row for request_id in request_ids for row in logits_rows[request_id]]
        engine_masks.apply(logits, masked_rows, masks, bitmask.width)

    @functools.wraps(stock_update)
    def update(self: Any, scheduled: Any) -> Any:
        outputs = getattr(scheduled, "maskd_outputs", None)
        for request_id, tokens in outputs.tokens.items() if outputs else ():
            # The runner re-adds a request that is missing from its batch, with the new tokens.
            self.input_batch.remove_request(request_id)
            self.requests[request_id].output_token_ids[:] = tokens
        return stock_update(self, scheduled)

    module.apply_grammar_bitmask, module.GPUModelRunner._update_states = apply, update


def _ranges(request_ids: Iterable[str], drafts: dict[str, list[int]]) -> dict[str, range]:
    found, start = {}, 0
    for request_id in request_ids:
        found[request_id] = range(start, start := start + 1 + len(drafts.get(request_id, ())))
    return found
