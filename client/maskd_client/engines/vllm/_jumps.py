"""Jump-forward decoding in vLLM: a span is appended to its request, and takes one forward pass."""

from __future__ import annotations

from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.request import RequestStatus

from maskd_client.engines.vllm import _worker
from maskd_client.engines.vllm._constraint import Constraint

logger = init_logger("vllm.maskd")


class Jumps:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._has_v1_runner = not getattr(scheduler, "use_v2_model_runner", True)
        # The ids of requests with appended tokens that the GPU workers have not been sent.
        self._unsent: set[str] = set()

    def append(self, constraint: Constraint, emitted: list[int]) -> None:
        """Appends the span to the request, and to the tokens that vLLM is about to stream."""
        request, span = constraint.request, constraint.ahead
        # The last token is left to be sampled, so that vLLM ends the request itself.
        count = min(len(span), constraint.limit - request.num_output_tokens - 1)
        # Under async scheduling, the pass in flight will sample the span's first token anyway, so a
        # span of one token gains nothing.
        in_flight = request.num_in_flight_tokens
        if count <= bool(in_flight) or in_flight > 1 or not _may_jump(request):
            return
        # That runner draws a request's random numbers pass by pass, and not by position.
        if constraint.is_seeded and self._has_v1_runner:
            logger.info_once("maskd does no jump-forward decoding for requests with a seed")
            return
        tokens, constraint.ahead = span[:count], span[count:]
        request.append_output_token_ids(tokens)
        emitted += tokens
        self._unsent.add(request.request_id)
        if in_flight:
            request.num_stale_output_tokens, request.drop_stale_output = in_flight, True
            request.num_output_placeholders = request.num_output_placeholder_steps = 0

    def drop_stale_drafts(self, drafted: Any) -> None:
        """Drops the drafts of requests that jumped: they follow the sampled token, not the span."""
        for index, request_id in enumerate(drafted.req_ids):
            if request_id in self._unsent:
                drafted.draft_token_ids[index] = []

    def tell_workers(self, output: Any) -> None:
        """Sends appended spans to the GPU workers.

        Otherwise the model would compute on other tokens, and write well-formed nonsense.
        """
        due = self._unsent.intersection(output.num_scheduled_tokens)
        if not due:
            return
        self._unsent -= due
        scheduler, cached = self._scheduler, output.scheduled_cached_reqs
        requests = [
            scheduler.requests[request_id] for request_id in cached.req_ids if request_id in due
        ]
        if self._has_v1_runner:
            output.maskd_outputs = _worker.OutputTokens(
                {r.request_id: r.output_token_ids[:] for r in requests}
            )
            cached.all_token_ids |= {r.request_id: r.all_token_ids[:] for r in requests}
            return
        # The V2 model runner accepts a running request as a new one, and keeps its KV cache.
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for request in requests:
            blocks = scheduler.kv_cache_manager.get_block_ids(request.request_id)
            data = NewRequestData.from_request(request, blocks, list(request.all_token_ids))
            data.num_computed_tokens = computed[request.request_id]
            output.scheduled_new_reqs.append(data)
        kept = [index for index, request_id in enumerate(cached.req_ids) if request_id not in due]
        for name in ("req_ids", "new_block_ids", "num_computed_tokens", "num_output_tokens"):
            column = getattr(cached, name)
            setattr(cached, name, [column[index] for index in kept])

    def forget(self, request: Any) -> None:
        self._unsent.discard(request.request_id)


def _may_jump(request: Any) -> bool:
    if reason := _unsafe_for(request):
        logger.info_once(f"maskd does no jump-forward decoding for requests with {reason}")
    return not reason and request.status == RequestStatus.RUNNING


def _unsafe_for(request: Any) -> str | None:
    params = request.sampling_params
    if params.num_logprobs is not None or params.prompt_logprobs is not None:
        return "log-probabilities"
    if request.has_encoder_inputs or request.prompt_embeds is not None:
        return "multimodal input"
    if request.resumable:
        return "streaming input"
    if params.repetition_detection is not None:
        return "repetition detection"
    return None
