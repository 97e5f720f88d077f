"""The vLLM plug-in: `--scheduler-cls maskd_client.engines.vllm.Scheduler`."""

import contextlib
import functools
import logging
import os
from typing import Any

__all__ = ["Scheduler"]

_registered = _has_hooks = False


def _register() -> None:
    """vLLM calls it in every process, whether or not maskd is wanted."""
    global _registered
    if not _registered:
        _prepare_workers()
    # Either is inherited by the processes of an engine that uses maskd.
    if os.environ.get("MASKD_TARGET") or os.environ.get("MASKD_OWN_DAEMON"):
        _install_hooks()
    elif not _registered:
        # A stock server must start, whatever has become of these in its version.
        with contextlib.suppress(ImportError, AttributeError):
            _wait_to_be_chosen()
    _registered = True


def _wait_to_be_chosen() -> None:
    """Leaves vLLM as it is until an engine is configured with maskd's scheduler."""
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_with_maskd(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(getattr(self, "scheduler_cls", None)):
            return create(self, *args, **kwargs)
        from maskd_client.engines._serving import options, own_daemon

        own_daemon.target_for(options.Options.from_environment())
        if _has_hooks:
            return create(self, *args, **kwargs)
        # One of them wraps this very method.
        _install_hooks()
        return EngineArgs.create_engine_config(self, *args, **kwargs)

    EngineArgs.create_engine_config = create_with_maskd


def _install_hooks() -> None:
    global _has_hooks
    if not _has_hooks:
        from vllm.ray import ray_env

        from maskd_client.engines.vllm import _versions

        _versions.check()
        from maskd_client.engines.vllm import _front_end, _speculation

        _log_through_vllm()
        _front_end.install(_is_ours)
        if _versions.HAS_CUSTOM_SPECULATORS:
            _speculation.install(_is_ours)
        # With data parallelism, schedulers run in Ray actors, which get only listed variables.
        ray_env.DEFAULT_ENV_VAR_PREFIXES.add("MASKD_")
        _has_hooks = True


def _prepare_workers() -> None:
    """Runs without MASKD_TARGET too, which GPU workers may lack. Imports nothing of maskd's."""
    with contextlib.suppress(ImportError, AttributeError):
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        stock = WorkerWrapperBase.init_device

        @functools.wraps(stock)
        def init_device(self: Any) -> None:
            stock(self)
            if _is_ours(self.vllm_config.scheduler_config.scheduler_cls):
                from maskd_client.engines.vllm import _modes, _worker

                if _modes.has_known_workers(self.vllm_config):
                    _worker.start(self.worker.model_runner)

        WorkerWrapperBase.init_device = init_device
    with contextlib.suppress(ImportError):
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

        register_speculative_method("maskd", f"{__name__}._method.Method")


class _ToVllm(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger("vllm.maskd").handle(record)


def _log_through_vllm() -> None:
    """A library of vLLM's API server sets the root logger to errors, which hides our warnings."""
    logger = logging.getLogger("maskd_client")
    logger.setLevel(logger.level or logging.WARNING)
    logger.addHandler(_ToVllm())


def _is_ours(scheduler_cls: object) -> bool:
    return scheduler_cls in (Scheduler, f"{__name__}.Scheduler")


def Scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    """Makes vLLM's scheduler, synchronous or not as configured, with maskd in it."""
    from maskd_client import UsageError
    from maskd_client.engines._serving.options import Options

    options = Options.from_environment()
    if not _registered:
        raise UsageError("maskd's plug-in did not load: add `maskd` to VLLM_PLUGINS, or unset it")
    _install_hooks()
    from maskd_client.engines.vllm import _savings, _scheduler, _shadow, _versions

    _versions.check(with_workers=True)
    _versions.check_config(vllm_config, options)
    mixins = [_shadow.Shadow] if options.shadow else [_savings.Savings, _scheduler.Masking]
    base = _versions.stock_scheduler(vllm_config)
    return type("MaskdScheduler", (*mixins, base), {})(
        options, vllm_config=vllm_config, **arguments
    )
