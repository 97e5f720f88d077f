"""Turning vLLM's speculative decoding on, so that it verifies the scheduler's drafts."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.sampling_params import BeamSearchParams, SamplingParams

from maskd_client.engines._serving.options import Options
from maskd_client.engines.vllm import _worker

log = init_logger("vllm.maskd")

METHOD = "maskd"
MAX_DRAFT = 8
# Up to this many requests, drafts are padded to one length, for which vLLM captures CUDA graphs.
MAX_PADDED_REQUESTS = 4


def install(is_ours: Callable[[Any], bool]) -> None:
    """`is_ours` takes the scheduler class that an engine is given."""
    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_with_drafts(self: Any, *args: Any, **kwargs: Any) -> Any:
        has_drafter = self.speculative_config or self.spec_method or self.spec_model
        options = Options.from_environment() if is_ours(self.scheduler_cls) else None
        if (
            has_drafter
            or options is None
            or options.shadow
            or not (options.spans and options.drafts)
        ):
            return create(self, *args, **kwargs)
        drafting = copy.copy(self)
        drafting.speculative_config = {"method": METHOD, "num_speculative_tokens": MAX_DRAFT}
        try:
            config = create(drafting, *args, **kwargs)
            reason = _ruled_out(config)
        except (ValueError, NotImplementedError, AssertionError) as error:
            reason = str(error)
        if reason is None:
            vars(self).update(vars(drafting), speculative_config=None)
            return config
        config = create(self, *args, **kwargs)
        log.info("maskd leaves speculative decoding off, because of %s", reason)
        return config

    EngineArgs.create_engine_config = create_with_drafts
    _serve_beam_allowlists()


def _serve_beam_allowlists() -> None:
    """vLLM refuses them beside any speculation. Their requests get no drafts from maskd."""
    configure = BeamSearchParams.configure_logprobs

    @functools.wraps(configure)
    def configure_without_drafts(self: Any, sampling_params: Any, config: Any) -> None:
        if is_on(config):
            config = copy.copy(config)
            config.speculative_config = None
        configure(self, sampling_params, config)

    BeamSearchParams.configure_logprobs = configure_without_drafts


def is_on(config: Any) -> bool:
    return getattr(config.speculative_config, "custom_method", None) == METHOD


def _ruled_out(config: Any) -> str | None:
    model, parallel = config.model_config, config.parallel_config
    reasons = {
        "a vLLM that would then refuse logit_bias and min_p": hasattr(
            SamplingParams, "_validate_spec_decode"
        ),
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        # Data-parallel ranks that share experts would all need the same draft lengths.
        "data parallelism over experts": parallel.data_parallel_size > 1 and model.is_moe,
        # Each draft position needs a full copy of the recurrent state, for every request.
        "a model with recurrent state": model.is_hybrid or model.is_attention_free,
        "a model that does not generate": model.runner_type != "generate",
        "a custom worker class": not _worker.is_known(config),
    }
    return next((reason for reason, found in reasons.items() if found), None)
