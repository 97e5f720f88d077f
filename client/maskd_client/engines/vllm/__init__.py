"""The vLLM plug-in: `--scheduler-cls maskd_client.engines.vllm.Scheduler`, and MASKD_TARGET."""

import os
from typing import Any

__all__ = ["Scheduler"]

_registered = False


def _register() -> None:
    """vLLM calls it in every process, whether or not maskd is wanted."""
    global _registered
    if os.environ.get("MASKD_TARGET") and not _registered:
        from maskd_client.engines.vllm import _front_end, _versions

        _versions.check()
        _front_end.install(Scheduler)
        _registered = True


def Scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    """Makes vLLM's scheduler, synchronous or not as configured, with maskd in it."""
    from maskd_client import UsageError
    from maskd_client.engines._serving.options import Options

    options = Options.from_environment()
    if not _registered:
        raise UsageError("maskd's plug-in did not load: add `maskd` to VLLM_PLUGINS, or unset that")
    from maskd_client.engines.vllm import _scheduler, _shadow, _versions

    _versions.check_config(vllm_config, options)
    mixin = _shadow.Shadow if options.shadow else _scheduler.Masking
    base = _versions.stock_scheduler(vllm_config)
    return type("MaskdScheduler", (mixin, base), {})(options, vllm_config=vllm_config, **arguments)
