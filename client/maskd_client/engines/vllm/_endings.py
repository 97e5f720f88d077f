"""Holding a request's last output back until the daemon has validated it.

vLLM ends the request as usual, so its place in the batch and its KV cache are free meanwhile.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.v1.engine import EngineCoreOutputs, FinishReason

from maskd_client.engines._serving.ending import Ending
from maskd_client.engines._serving.options import Options
from maskd_client.engines.vllm import _requests

# An output, and its log-probabilities if vLLM keeps them apart from it.
_Output = tuple[Any, Any]


@dataclass
class _Held:
    ending: Ending
    client_index: int
    outputs: list[_Output] = field(default_factory=list)


class Endings:
    def __init__(self, options: Options) -> None:
        self._options = options
        self.held: dict[str, _Held] = {}

    def begin(self, request: Any, ending: Ending) -> None:
        self.held[request.request_id] = _Held(ending, request.client_index)

    def exchange(self, by_client: dict[int, Any]) -> None:
        """Takes out the outputs that await their verdict, and puts in those that have it."""
        for index in {held.client_index for held in self.held.values()}:
            batch = by_client.get(index) or EngineCoreOutputs()
            passing: list[_Output] = []
            for output, logprobs in _unpack(batch):
                held = self.held.get(output.request_id)
                (held.outputs if held else passing).append((output, logprobs))
            due = [k for k, h in self.held.items() if h.client_index == index and h.ending.ready()]
            for request_id in due:
                passing += self._judged(self.held.pop(request_id))
            if due or len(passing) != len(batch.outputs):
                by_client[index] = _pack(batch, passing)

    def _judged(self, held: _Held) -> list[_Output]:
        """A request that goes on, as with `ignore_eos`, learns of the error at its next token."""
        if error := held.ending.error():
            for output, _ in held.outputs:
                if output.finish_reason is not None:
                    output.finish_reason = FinishReason.ERROR
                    output.stop_reason = _requests.stop_reason(error, self._options)
        return held.outputs


def _unpack(batch: Any) -> list[_Output]:
    # Up to vLLM 0.35, each output carries its own log-probabilities.
    if (packed := getattr(batch, "packed_logprobs", None)) is None:
        return [(output, None) for output in batch.outputs]
    return [(output, packed.slice_request(index)) for index, output in enumerate(batch.outputs)]


def _pack(batch: Any, outputs: list[_Output]) -> Any:
    batch.outputs = [output for output, _ in outputs]
    if given := [rows for _, rows in outputs if rows is not None]:
        counts = [0 if rows is None else len(rows.logprobs) for _, rows in outputs]
        batch.packed_logprobs = type(given[0])(
            _stacked([rows.logprob_token_ids for rows in given]),
            _stacked([rows.logprobs for rows in given]),
            np.concatenate([rows.sampled_token_ranks for rows in given]),
            np.cumsum([0, *counts[:-1]]).tolist(),
        )
    return batch


def _stacked(tables: list[Any]) -> Any:
    """Each pass has as many columns as its most demanding request. A request reads only its own."""
    width = max(table.shape[1] for table in tables)
    return np.concatenate([np.pad(t, [(0, 0), (0, width - t.shape[1])]) for t in tables])
