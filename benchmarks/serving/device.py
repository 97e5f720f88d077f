"""A GPU as a clock. It takes the place of vLLM's executor, and yields recorded documents.

A forward pass takes time but no CPU. Masks are not sent to a worker or applied, on any side.
"""

import time
from concurrent.futures import Future
from typing import Any

from vllm.v1.outputs import ModelRunnerOutput

# About an 8B model on an H100.
PASS_SECONDS = 0.005
TOKEN_SECONDS = 25e-6
PROMPT_TOKENS = 32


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
    def __init__(self) -> None:
        # What each request will write, by its id.
        self.documents: dict[str, list[int]] = {}
        self.busy_seconds, self.rows = 0.0, 0
        self._idle_from = 0.0
        self._scheduled: Any = None

    def execute_model(self, scheduled: Any, non_block: bool = False) -> Future[Any]:
        if not (tokens := scheduled.total_num_scheduled_tokens):
            return _Result(ModelRunnerOutput(req_ids=[]))
        seconds = PASS_SECONDS + TOKEN_SECONDS * tokens
        self._idle_from = max(self._idle_from, time.perf_counter()) + seconds
        self._scheduled = scheduled
        self.busy_seconds += seconds
        self.rows += len(scheduled.num_scheduled_tokens)
        return _Result(None)

    def sample_tokens(self, masks: Any, non_block: bool = False) -> Any:
        scheduled, cached = self._scheduled, self._scheduled.scheduled_cached_reqs
        before = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        before.update((new.req_id, new.num_computed_tokens) for new in scheduled.scheduled_new_reqs)
        drafts, counts = scheduled.scheduled_spec_decode_tokens, scheduled.num_scheduled_tokens
        sampled = [
            _continue(self.documents[key], before[key] + count - PROMPT_TOKENS, drafts.get(key, []))
            for key, count in counts.items()
        ]
        # Sampling waits for the masks, and the next pass for the sample.
        self._idle_from = max(self._idle_from, time.perf_counter())
        result = _Result(ModelRunnerOutput(list(counts), sampled), self._idle_from)
        return result if non_block else result.result()


def _continue(document: list[int], seen: int, draft: list[int]) -> list[int]:
    """The draft as far as it is right, and one token. `seen` counts the draft's tokens too."""
    if (start := seen - len(draft)) < 0:
        return []
    end = start
    for token in draft:
        if document[end : end + 1] != [token]:
            break
        end += 1
    # Under async scheduling a request gets one more pass after its last token.
    return document[start : end + 1] or document[-1:]
