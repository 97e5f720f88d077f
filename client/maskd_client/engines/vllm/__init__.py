"""The vLLM plug-in: `--scheduler-cls maskd_client.engines.vllm.Scheduler`, and MASKD_TARGET."""

import contextlib
import os
from typing import Any

__all__ = ["Scheduler"]

_registered = False


def _register() -> None:
    """vLLM calls it in every process, whether or not maskd is wanted."""
    global _registered
    _register_speculative_method()
    if os.environ.get("MASKD_TARGET") and not _registered:
        from vllm.ray import ray_env

        from maskd_client.engines.vllm import _versions

        _versions.check()
        from maskd_client.engines.vllm import _front_end, _speculation

        _front_end.install(_is_ours)
        if _versions.HAS_CUSTOM_SPECULATORS:
            _speculation.install(_is_ours)
        # With data parallelism, schedulers run in Ray actors, which get only listed variables.
        ray_env.DEFAULT_ENV_VAR_PREFIXES.add("MASKD_")
        _registered = True


def _register_speculative_method() -> None:
    """Runs without MASKD_TARGET too, which GPU workers may lack. Imports nothing of maskd's."""
    with contextlib.suppress(ImportError):
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

        register_speculative_method("maskd", f"{__name__}._method.Method")


def _is_ours(scheduler_cls: object) -> bool:
    return scheduler_cls in (Scheduler, f"{__name__}.Scheduler")


def Scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    """Makes vLLM's scheduler, synchronous or not as configured, with maskd in it."""
    from maskd_client import UsageError
    from maskd_client.engines._serving.options import Options

    options = Options.from_environment()
    if not _registered:
        raise UsageError("maskd's plug-in did not load: add `maskd` to VLLM_PLUGINS, or unset it")
    from maskd_client.engines.vllm import _scheduler, _shadow, _versions

    _versions.check(with_workers=True)
    _versions.check_config(vllm_config, options)
    mixin = _shadow.Shadow if options.shadow else _scheduler.Masking
    base = _versions.stock_scheduler(vllm_config)
    return type("MaskdScheduler", (mixin, base), {})(options, vllm_config=vllm_config, **arguments)
