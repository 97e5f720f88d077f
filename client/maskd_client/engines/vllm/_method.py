"""maskd's speculative method: vLLM's look-up drafter, with a draft length that can change.

Only vLLM imports it, in each process that reads the engine's configuration.
"""

from __future__ import annotations

import functools
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.ngram.config import NgramSpeculatorConfig

from maskd_client.engines.vllm import _modes
from maskd_client.engines.vllm._lengths import LENGTHS

# The longest match wins, so short ones only add drafts where there would be none.
_MATCH_TOKENS = 1, 6
_ANY_BATCH = 1 << 20
# Beyond this, the requests' tokens stay in host memory, so as not to shrink the KV cache.
_MAX_LENGTH_ON_DEVICE = 1 << 17


class Method(NgramSpeculatorConfig):  # type: ignore[misc]
    @classmethod
    def configure(cls, spec: Any) -> None:
        if spec.prompt_lookup_min is None and spec.prompt_lookup_max is None:
            spec.prompt_lookup_min, spec.prompt_lookup_max = _MATCH_TOKENS
        super().configure(spec)
        model, longest = spec.target_model_config, spec.num_speculative_tokens
        # Mamba's layers capture graphs for one length only.
        if spec.num_speculative_tokens_per_batch_size or _modes.is_recurrent(model):
            return
        schedule, first = [], 1
        for length, most in LENGTHS.items():
            schedule.append((first, most, longest if first == 1 else min(length, longest)))
            first = most + 1
        spec.num_speculative_tokens_per_batch_size = [*schedule, (first, _ANY_BATCH, 0)]

    @property
    def prefer_dense_token_history(self) -> bool:
        return bool(self.spec_config.target_model_config.max_model_len <= _MAX_LENGTH_ON_DEVICE)


def _capture_shorter_drafts_too() -> None:
    """vLLM takes a batch's size to fix its length, so a small server would get just one."""
    stock = VllmConfig.get_decode_cudagraph_query_lens

    @functools.wraps(stock)
    def query_lengths(self: Any, decode_query_len: int) -> dict[int, int]:
        lengths: dict[int, int] = stock(self, decode_query_len)
        if _modes.has_own_method(self) and (most := _modes.most_requests(self)):
            seqs = self.scheduler_config.max_num_seqs
            return {1 + n: min(seqs, requests) for n, requests in most.items()} | {1: seqs}
        return lengths

    VllmConfig.get_decode_cudagraph_query_lens = query_lengths


_capture_shorter_drafts_too()
