"""Which of drafts and appended spans a vLLM configuration can have without being the worse for it.

Each `why_...` gives the reason against, or None.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

METHOD = "maskd"

_WORKERS = ("vllm.v1.worker.gpu_worker.Worker", "vllm.v1.worker.cpu_worker.CPUWorker")
LOOK_UPS = ("ngram", "ngram_gpu", "suffix")
# These keep nothing that depends on which tokens were verified, beyond what they read back.
_MODELS = ("eagle", "eagle3", "mtp", "draft_model", "dflash", "dspark", "dfly")


def has_known_workers(config: Any) -> bool:
    return config.parallel_config.worker_cls in _WORKERS


def has_own_method(config: Any) -> bool:
    return getattr(config.speculative_config, "custom_method", None) == METHOD


def is_recurrent(model: Any) -> bool:
    return bool(model.is_hybrid or model.is_attention_free)


def most_requests(config: Any) -> dict[int, int]:
    """For each draft length of maskd's method, the most requests. Empty if the length is fixed."""
    speculation = config.speculative_config
    schedule = sorted(speculation.num_speculative_tokens_per_batch_size or ())
    return {min(n, speculation.num_speculative_tokens): most for _, most, n in schedule if n}


def why_no_speculation(config: Any) -> str | None:
    """Against turning speculation on. `config` has it on."""
    from vllm.sampling_params import SamplingParams
    from vllm.triton_utils import HAS_TRITON

    model = config.model_config
    reasons = {
        "a vLLM that would then refuse logit_bias and min_p": hasattr(
            SamplingParams, "_validate_spec_decode"
        ),
        # Each draft position needs a full copy of the recurrent state, for every request.
        "a model with recurrent state": is_recurrent(model),
        "a model that does not generate": model.runner_type != "generate",
        "data parallelism over experts": _shares_experts(config),
        "kernels that are built for other drafters": config.kernel_config.monokernel
        or any(name.startswith("MiniMaxM3") for name in model.architectures),
        "a model runner without Triton": not HAS_TRITON,
    }
    return _first(reasons) or why_no_drafts(config) or _why_attention_suffers(config)


def why_no_drafts(config: Any) -> str | None:
    """Against changing the drafts of the speculation that is configured."""
    speculation = config.speculative_config
    reasons = {
        f"the drafter {speculation.method}": speculation.method not in LOOK_UPS + _MODELS,
        # Rejection sampling would judge maskd's token by the replaced token's probability.
        "probabilistic drafts": speculation.draft_sample_method != "greedy",
        "adaptive verification": speculation.enable_adaptive_verification,
        "pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        "a custom worker class": not has_known_workers(config),
    }
    return _first(reasons)


def why_no_appending(scheduler: Any) -> str | None:
    config = scheduler.vllm_config
    speculation, graphs = config.speculative_config, config.compilation_config.cudagraph_mode
    can_drop_drafts = speculation is None or (
        most_requests(config)
        if has_own_method(config)
        else speculation.method == "ngram" and not config.scheduler_config.async_scheduling
    )
    reasons = {
        "pipeline parallelism": scheduler.use_pp,
        # One rank's uneven pass takes every rank out of its full CUDA graph.
        "data parallelism over experts": _shares_experts(config),
        "CUDA graphs for decoding only": graphs.name == "FULL_DECODE_ONLY",
        "a KV connector": scheduler.connector is not None,
        "per-token outputs": scheduler.return_sampling_mask or scheduler.aux_output_connector,
        "the drafter": not can_drop_drafts,
        # Adding a request again resets its count of accepted drafts, which locates that state.
        "recurrent state with a history": scheduler.has_mamba_layers
        and (speculation is not None or getattr(config.cache_config, "use_replayssm", False)),
        "recurrent state in the older model runner": scheduler.has_mamba_layers
        and not getattr(scheduler, "use_v2_model_runner", True),
        "a custom worker class": not has_known_workers(config),
    }
    return _first(reasons)


def attention_fault(config: Any) -> str | None:
    """What speculation would cost the attention backend that vLLM selects."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.attention.selector import get_attn_backend
    from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec

    model, parallel, cache = config.model_config, config.parallel_config, config.cache_config
    heads, kv_heads = model.get_num_attention_heads(parallel), model.get_num_kv_heads(parallel)
    size, is_sparse = model.get_head_size(), hasattr(model.hf_text_config, "index_topk")
    with set_current_vllm_config(config):
        backend = get_attn_backend(
            size,
            model.dtype,
            cache.cache_dtype,
            model.use_mla,
            use_sparse=is_sparse,
            num_heads=heads,
        )
        spec = (MLAAttentionSpec if model.use_mla else AttentionSpec)(
            block_size=cache.block_size, num_kv_heads=kv_heads, head_size=size, dtype=model.dtype
        )
        support = backend.get_builder_cls().get_cudagraph_support(config, spec)
        has_full_graphs = config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        if has_full_graphs and support == AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE:
            return f"{backend.get_name()}, which would lose its full CUDA graphs"
        if backend.get_name() == "FLASHINFER":
            from vllm.utils.flashinfer import can_use_trtllm_attention

            has_trtllm = all(can_use_trtllm_attention(heads, kv_heads, p) for p in (False, True))
            if parallel.decode_context_parallel_size > 1 or not has_trtllm:
                return "FlashInfer's own kernels, which would wait for the GPU in every pass"
    return None


def _why_attention_suffers(config: Any) -> str | None:
    from vllm.model_executor.models.registry import _run_in_subprocess
    from vllm.platforms import current_platform

    try:
        if current_platform.is_cpu():
            return attention_fault(config)
        # Importing a backend can take a CUDA context, which the API server must not have.
        fault: str | None = _run_in_subprocess(functools.partial(attention_fault, config))
        return fault
    except Exception as error:
        return f"an attention backend that could not be foreseen ({str(error)[-200:].strip()})"


def _shares_experts(config: Any) -> bool:
    return bool(config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe)


def _first(reasons: Mapping[str, object]) -> str | None:
    return next((reason for reason, found in reasons.items() if found), None)
