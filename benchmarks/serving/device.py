"""An H100 with an 8B model, as a clock. It replaces vLLM's executor, and writes recorded outputs.

A forward pass takes time but no CPU. Masks are not sent to a worker or applied, on any side.
The times of a pass and of attention are a fit to NVIDIA's kernel timings in `aiconfigurator-core`
0.12. The others are estimates, and no pass runs eagerly. A real draft model is better on structure
than on values, so the modelled one overstates what a grammar adds to it.
"""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from benchmarks.serving.drafters import Drafting, model_offers

# In seconds. A pass reads the weights or computes its tokens, whichever takes longer.
_WEIGHTS, _TOKEN, _PASS, _CONTEXT_TOKEN = 6.2e-3, 19e-6, 0.4e-3, 0.042e-6
_UNEVEN_PASS, _VERIFYING = 0.7e-3, 0.3e-3
# The worker's CPU time for a pass, which shows only if the device has run out of work.
_PREPARING, _PREPARING_REQUEST = 0.5e-3, 5e-6
# The rest of a prompt is in the prefix cache.
_NEW_PROMPT_TOKENS = 64


class Recorded:
    def __init__(self, request: dict[str, Any], constraints: list[dict[str, str]]) -> None:
        self.prompt: list[int] = request["prompt"]
        self.output: list[int] = request["output"]
        self.constraint = None if (at := request["constraint"]) is None else constraints[at]
        self.text = np.array(self.prompt + self.output, np.int32)
        self.model_offers: NDArray[np.int64] | None = None


@dataclass(slots=True)
class _Running:
    recorded: Recorded
    slot: int = -1
    written: int = 0
    draft: list[int] = field(default_factory=list)


class _Result(Future[Any]):
    def __init__(self, value: Any, ready_at: float = 0) -> None:
        super().__init__()
        self._ready_at = ready_at
        self.set_result(value)

    def result(self, timeout: float | None = None) -> Any:
        if (early := self._ready_at - time.perf_counter()) > 0:
            time.sleep(early)
        return super().result()


class Device:
    def __init__(self, config: Any, drafter: str, has_maskd: bool) -> None:
        self._has_model = drafter == "model"
        self._drafting = config.speculative_config and Drafting(config, drafter, has_maskd)
        self._running: dict[str, _Running] = {}
        self._free_slots = list(range(config.scheduler_config.max_num_seqs))
        self.busy_seconds, self.rows, self.positions = 0.0, 0, 0
        self._idle_from = self._drafted_at = 0.0
        self._scheduled: Any = None
        self._computed: dict[str, int] = {}

    def prepare(self, requests: list[Recorded]) -> None:
        """Does ahead of time what would take the CPU's time but not a real worker's."""
        for request in requests if self._has_model else ():
            if request.model_offers is None:
                request.model_offers = model_offers(request.prompt, request.output)

    def expect(self, request_id: str, recorded: Recorded) -> None:
        self._running[request_id] = _Running(recorded)

    def execute_model(self, scheduled: Any, non_block: bool = False) -> Future[Any]:
        for request_id in scheduled.finished_req_ids:
            if (slot := self._running.pop(request_id).slot) >= 0:
                self._free_slots.append(slot)
        if not scheduled.total_num_scheduled_tokens:
            return _Result(ModelRunnerOutput(req_ids=[]))
        counts, cached = scheduled.num_scheduled_tokens, scheduled.scheduled_cached_reqs
        self._scheduled = scheduled
        self._computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in scheduled.scheduled_new_reqs:
            self._add(new)
        tokens = sum(min(count, _NEW_PROMPT_TOKENS) for count in counts.values())
        is_uneven = len(set(counts.values())) > 1 or bool(scheduled.scheduled_new_reqs)
        drafts = scheduled.scheduled_spec_decode_tokens
        seconds = max(_WEIGHTS, _TOKEN * tokens) + _CONTEXT_TOKEN * sum(self._computed.values())
        seconds += _PASS + _UNEVEN_PASS * is_uneven + _VERIFYING * bool(drafts)
        prepared_at = time.perf_counter() + _PREPARING + _PREPARING_REQUEST * len(counts)
        self._idle_from = max(self._idle_from, prepared_at) + seconds
        self.busy_seconds += seconds
        self.rows += len(counts)
        self.positions += sum(map(len, drafts.values()))
        return _Result(None)

    def sample_tokens(self, masks: Any, non_block: bool = False) -> Any:
        # Sampling waits for the masks, and the next pass for the sample and the drafts.
        sampled_at = max(self._idle_from, time.perf_counter())
        counts = self._scheduled.num_scheduled_tokens
        sampled = [self._sample(request_id, count) for request_id, count in counts.items()]
        seconds = self._draft(sampled, masks) if self._drafting else 0
        self._idle_from = self._drafted_at = sampled_at + seconds
        self.busy_seconds += seconds
        result = _Result(ModelRunnerOutput(list(counts), sampled), sampled_at)
        return result if non_block else result.result()

    def take_draft_token_ids(self) -> Any:
        ids = list(self._scheduled.scheduled_spec_decode_tokens)
        drafts = [self._running[request_id].draft.copy() for request_id in ids]
        return _Result(DraftTokenIds(ids, drafts), self._drafted_at).result()

    def _add(self, new: Any) -> None:
        """A request comes again, with more tokens, when a span has been appended to it."""
        running = self._running[new.req_id]
        self._computed[new.req_id] = new.num_computed_tokens
        running.written = len(new.prefill_token_ids) - len(running.recorded.prompt)
        if self._drafting and running.slot < 0:
            running.slot = self._free_slots.pop()
        if self._drafting:
            known = len(new.prefill_token_ids)
            self._drafting.history[running.slot, :known] = running.recorded.text[:known]

    def _sample(self, request_id: str, count: int) -> list[int]:
        """The draft as far as it is right, and one token."""
        running = self._running[request_id]
        output, start = running.recorded.output, running.written
        if self._computed[request_id] + count < len(running.recorded.prompt):
            return []
        positions = len(self._scheduled.scheduled_spec_decode_tokens.get(request_id, ()))
        end = start
        for drafted, token in zip(running.draft[:positions], output[start:], strict=False):
            if drafted != token:
                break
            end += 1
        running.written = min(end + 1, len(output))
        # Under async scheduling a request gets one more pass after its last token.
        return output[start : end + 1] or output[-1:]

    def _draft(self, sampled: list[list[int]], masks: Any) -> float:
        batch = {key: self._running[key] for key in self._scheduled.num_scheduled_tokens}
        history, lengths, offers = self._drafting.history, self._drafting.lengths, []
        for running, tokens in zip(batch.values(), sampled, strict=True):
            recorded = running.recorded
            end = lengths[running.slot] = len(recorded.prompt) + running.written
            history[running.slot, end - len(tokens) : end] = recorded.text[end - len(tokens) : end]
            if self._has_model and recorded.model_offers is not None:
                offers.append(recorded.model_offers[running.written])
        slots = {key: running.slot for key, running in batch.items()}
        positions, counts = self._scheduled.num_spec_tokens_to_schedule, list(map(len, sampled))
        drafts, seconds = self._drafting.draft(slots, counts, positions, masks, offers)
        for running, draft in zip(batch.values(), drafts, strict=True):
            running.draft = draft
        return float(seconds)
