"""How vLLM configures maskd's speculative method."""

from __future__ import annotations

from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from maskd_client.engines.vllm._speculation import MAX_PADDED_REQUESTS, METHOD

_ANY_BATCH = 1 << 20


class Method(SpeculatorConfig):  # type: ignore[misc]
    speculator_class = f"{__package__}._speculator.Speculator"

    @classmethod
    def default_model(cls, spec: Any) -> str:
        return METHOD

    @classmethod
    def configure(cls, spec: Any) -> None:
        super().configure(spec)
        # vLLM captures a CUDA graph for each draft length listed here, so batches with no draft
        # keep theirs.
        spec.num_speculative_tokens_per_batch_size = [
            (1, MAX_PADDED_REQUESTS, spec.num_speculative_tokens),
            (MAX_PADDED_REQUESTS + 1, _ANY_BATCH, 0),
        ]
