"""Hooks in vLLM's GPU workers, which apply masks, receive forced spans, and improve drafts.

They are installed when a worker starts. A worker on another machine need not have loaded the
plug-in, so the first message that needs them installs them too.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from maskd_client._drafts.layout import Briefing
from maskd_client._masks.mask import Mask, to_bitmask
from maskd_client.engines._serving import masks as engine_masks
from maskd_client.engines.vllm import _first_choices, _modes
from maskd_client.engines.vllm._lengths import MAX_TOKENS

if TYPE_CHECKING:
    from maskd_client.engines.vllm._drafter import Drafter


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
        self.briefing: Briefing | None = None
        self.watched: _first_choices.Watched = {}

    def __reduce__(self) -> tuple[Any, ...]:
        rest = self.counts, self.stride, self.has_fixed_logits_rows
        packed = engine_masks.pack(self.masks), self.width
        return _rebuild, (*packed, self.briefing, self.watched, *rest)

    def select(self, indexes: list[int]) -> BatchMasks:
        """The masks of these requests."""
        by_request = self.by_request()
        masks = [mask for index in indexes for mask in by_request[index]]
        counts = [self.counts[index] for index in indexes]
        selected = BatchMasks(masks, counts, self.stride, self.has_fixed_logits_rows)
        selected.watched = self.watched
        return selected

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


class OutputTokens:
    """For the V1 model runner: every output token of the requests that have jumped.

    Unpickling one installs the hooks in the GPU worker that receives it.
    """

    def __init__(self, tokens: dict[str, list[int]]) -> None:
        self.tokens = tokens
        install()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tokens,)


def _rebuild(
    packed: list[engine_masks.Packed],
    width: int,
    briefing: Briefing | None,
    watched: _first_choices.Watched,
    *rest: Any,
) -> BatchMasks:
    install()
    rebuilt = BatchMasks(engine_masks.unpack(packed, width), *rest)
    rebuilt.briefing, rebuilt.watched = briefing, watched
    return rebuilt


def start(runner: Any) -> None:
    """Readies a model runner of an engine with maskd's scheduler, before it loads its model."""
    from maskd_client.engines.vllm._versions import HAS_CUSTOM_SPECULATORS

    install()
    runner.maskd_is_used, config = True, runner.vllm_config
    if HAS_CUSTOM_SPECULATORS and config.speculative_config and not _modes.why_no_drafts(config):
        _drafter(runner)


@functools.cache
def install() -> None:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

    from maskd_client.engines.vllm._versions import HAS_CUSTOM_SPECULATORS, HAS_OLDER_RUNNER

    if HAS_OLDER_RUNNER:
        _hook_v1_runner()
    else:
        from vllm.v1.worker.cpu.structured_outputs import CPUStructuredOutputsWorker

        _hook_v2_runner(CPUStructuredOutputsWorker)
    _hook_v2_runner(StructuredOutputsWorker)
    _hook_sharding()
    _hook_profiling(GPUModelRunner)
    if HAS_CUSTOM_SPECULATORS:
        _hook_drafts(GPUModelRunner)
        _hook_warm_up()


def _drafter(runner: Any) -> Drafter:
    from maskd_client.engines.vllm._drafter import Drafter

    if not hasattr(runner, "maskd_drafter"):
        runner.maskd_drafter = Drafter(runner.vllm_config, runner.speculator, runner.req_states)
    drafter: Drafter = runner.maskd_drafter
    return drafter


def _max_logits_rows(config: Any) -> int:
    requests = config.scheduler_config.max_num_seqs
    rows: int = requests * (1 + config.num_speculative_tokens)
    if _modes.has_own_method(config) and (most := _modes.most_requests(config)):
        return min(rows, max(requests, MAX_TOKENS, *((1 + n) * m for n, m in most.items())))
    return rows


def _hook_profiling(runner: Any) -> None:
    """vLLM gives the KV cache all the memory that its profiling run leaves."""
    stock = runner.profile_run

    @functools.wraps(stock)
    def profile_run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "maskd_is_used", False):
            model, rows = self.vllm_config.model_config, _max_logits_rows(self.vllm_config)
            engine_masks.prepare(self.device, model.get_vocab_size(), rows, model.head_dtype)
            if hasattr(self, "maskd_drafter"):
                _ = self.maskd_drafter.on_device
        return stock(self, *args, **kwargs)

    runner.profile_run = profile_run


def _hook_warm_up() -> None:
    """vLLM would keep memory for the logits of the longest draft in the largest batch."""
    from vllm.v1.worker.gpu import warmup

    stock = warmup._cap_num_warmup_reqs

    @functools.wraps(stock)
    def cap(model_runner: Any, num_reqs: int, num_tokens_per_req: int) -> int:
        config = model_runner.vllm_config
        if _modes.has_own_method(config) and num_tokens_per_req > 1:
            rows_each = 1 + config.num_speculative_tokens
            num_reqs = min(num_reqs, -(-_max_logits_rows(config) // rows_each))
        capped: int = stock(model_runner, num_reqs, num_tokens_per_req)
        return capped

    warmup._cap_num_warmup_reqs = cap


def _hook_drafts(runner: Any) -> None:
    stock_prepare, stock_sample = runner.prepare_inputs, runner.sample

    @functools.wraps(stock_prepare)
    def prepare_inputs(self: Any, *args: Any, **kwargs: Any) -> Any:
        batch = stock_prepare(self, *args, **kwargs)
        self.maskd_input_ids = None
        if batch.num_draft_tokens and hasattr(self, "maskd_drafter") and _drafter(self).looks_up:
            # The sampler skips a position with no draft token, but a model cannot embed its -1.
            self.maskd_input_ids = batch.input_ids.clone()
            batch.input_ids.clamp_(min=0)
        return batch

    @functools.wraps(stock_sample)
    def sample(self: Any, hidden_states: Any, input_batch: Any, grammar_output: Any) -> Any:
        masks = grammar_output and grammar_output.grammar_bitmask
        if isinstance(masks, BatchMasks) and masks.briefing is not None:
            _drafter(self).brief(masks.briefing)
        if (input_ids := getattr(self, "maskd_input_ids", None)) is not None:
            input_batch = dataclasses.replace(input_batch, input_ids=input_ids)
        return stock_sample(self, hidden_states, input_batch, grammar_output)

    runner.prepare_inputs, runner.sample = prepare_inputs, sample


def _hook_sharding() -> None:
    """vLLM would expand every mask to pick out those of its own rank's requests."""
    from vllm.v1.worker.gpu.sample import batch_shard

    stock = batch_shard._shard_grammar_output

    @functools.wraps(stock)
    def shard(grammar_output: Any, *args: Any) -> Any:
        masks, ids = grammar_output.grammar_bitmask, grammar_output.structured_output_request_ids
        if not isinstance(masks, BatchMasks) or not masks.stride:
            return stock(grammar_output, *args)
        owned = set(args[-1])
        kept = [index for index, request_id in enumerate(ids) if request_id in owned]
        return type(grammar_output)([ids[at] for at in kept], masks.select(kept)) if kept else None

    batch_shard._shard_grammar_output = shard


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
            with _first_choices.watch(bitmask.watched, logits, batch):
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
        with _first_choices.watch_v1(bitmask.watched, logits, logits_rows):
            engine_masks.apply(logits, masked_rows, masks, bitmask.width)

    @functools.wraps(stock_update)
    def update(self: Any, scheduled: Any) -> Any:
        outputs = getattr(scheduled, "maskd_outputs", None)
        for request_id, tokens in outputs.tokens.items() if outputs else ():
            # The runner re-adds a request that is missing from its batch, with the new tokens.
            self.input_batch.remove_request(request_id)
            self.requests[request_id].output_token_ids[:] = tokens
        return stock_update(self, scheduled)

    _hook_profiling(module.GPUModelRunner)
    module.apply_grammar_bitmask, module.GPUModelRunner._update_states = apply, update


def _ranges(request_ids: Iterable[str], drafts: dict[str, list[int]]) -> dict[str, range]:
    found, start = {}, 0
    for request_id in request_ids:
        found[request_id] = range(start, start := start + 1 + len(drafts.get(request_id, ())))
    return found
