"""A speculative method with no drafter, since maskd's drafts come from the scheduler.

Only vLLM imports it, and only in the processes that need it.
"""

from __future__ import annotations

from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from maskd_client._wire.layout import INVALID_TOKEN


class Speculator(BaseSpeculator):  # type: ignore[misc]
    def __init__(self, config: Any, device: torch.device) -> None:
        shape = config.scheduler_config.max_num_seqs, config.num_speculative_tokens
        self._nothing = torch.full(shape, INVALID_TOKEN, dtype=torch.int64, device=device)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        pass

    def capture(self) -> None:
        pass

    def propose(self, input_batch: Any, *_: Any, **__: Any) -> torch.Tensor:
        return self._nothing[: input_batch.num_reqs]
