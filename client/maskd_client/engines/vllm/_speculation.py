"""Turning vLLM's speculative decoding on, where an engine has none and would gain by it."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import BeamSearchParams

from maskd_client.engines._serving.options import Options
from maskd_client.engines.vllm import _modes
from maskd_client.engines.vllm._lengths import MAX_DRAFT

# Carries the reason to the scheduler's process, which is started later.
_WHY_OFF = "MASKD_VLLM_NO_SPECULATION"


def why_off() -> str:
    return os.environ.get(_WHY_OFF, "a configuration that was not made from engine arguments")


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
        drafting.speculative_config = {"method": _modes.METHOD, "num_speculative_tokens": MAX_DRAFT}
        try:
            config = create(drafting, *args, **kwargs)
            reason = _modes.why_no_speculation(config)
        except (ValueError, NotImplementedError, AssertionError) as error:
            reason = f"vLLM's refusal ({error})"
        if reason is None:
            vars(self).update(vars(drafting), speculative_config=None)
            return config
        os.environ[_WHY_OFF] = reason
        return create(self, *args, **kwargs)

    EngineArgs.create_engine_config = create_with_drafts
    _serve_beam_allowlists()


def _serve_beam_allowlists() -> None:
    """vLLM refuses them beside any speculation, but a beam's one-token requests verify no draft."""
    configure = BeamSearchParams.configure_logprobs

    @functools.wraps(configure)
    def configure_without_drafts(self: Any, sampling_params: Any, config: Any) -> None:
        if _modes.has_own_method(config):
            config = copy.copy(config)
            config.speculative_config = None
        configure(self, sampling_params, config)

    BeamSearchParams.configure_logprobs = configure_without_drafts
