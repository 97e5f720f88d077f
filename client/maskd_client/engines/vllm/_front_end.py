"""Hooks in vLLM's API server process, where maskd's compile replaces vLLM's grammar check."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import Any

from vllm.logger import init_logger
from vllm.v1.engine import FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.engine.output_processor import RequestState
from vllm.v1.structured_output import backend_xgrammar

import maskd_client as mc
from maskd_client import _metrics
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service
from maskd_client.engines.vllm import _relay, _requests, _tool_calls, _versions

log = init_logger("vllm.maskd")

_FLAG = f"{__package__}.Scheduler"

stock_check = backend_xgrammar.validate_xgrammar_grammar


def install(is_ours: Callable[[object], bool]) -> None:
    """The hooks act only in an engine whose scheduler class satisfies `is_ours`."""
    prepare, generate, add = InputProcessor.__init__, AsyncLLM.generate, LLMEngine.add_request

    @functools.wraps(prepare)
    def prepare_with_maskd(self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        prepare(self, vllm_config, *args, **kwargs)
        self.maskd, self.maskd_options = None, _prepare(vllm_config, is_ours)

    for engine in (AsyncLLM, LLMEngine):
        engine.__init__ = _then_connect(engine.__init__)

    @functools.wraps(generate)
    async def generate_with_maskd(
        self: Any, prompt: Any, sampling_params: Any, request_id: str, *args: Any, **kwargs: Any
    ) -> AsyncIterator[Any]:
        if compiling := _compile(self, sampling_params, request_id):
            with contextlib.suppress(mc.MaskdError):
                await asyncio.wrap_future(compiling)
            _admit(self, compiling, sampling_params)
        # Closing the generator aborts the request's other choices (n > 1).
        async with contextlib.aclosing(
            generate(self, prompt, sampling_params, request_id, *args, **kwargs)
        ) as outputs:
            async for output in outputs:
                for choice in output.outputs if compiling else ():
                    if choice.finish_reason == "error":
                        _requests.raise_if_failed(choice.stop_reason)
                yield output

    @functools.wraps(add)
    def add_with_maskd(
        self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if compiling := _compile(self, params, request_id):
            _admit(self, compiling, params)
        return add(self, request_id, prompt, params, *args, **kwargs)

    complete = RequestState._new_completion_output

    @functools.wraps(complete)
    def complete_with_maskd(self: Any, token_ids: Any, finish_reason: Any, stop_reason: Any) -> Any:
        """Reports a steered output as "length". Any earlier, its stop token would be printed."""
        if stop_reason == _requests.STEERED:
            finish_reason = FinishReason.LENGTH
        return complete(self, token_ids, finish_reason, stop_reason)

    RequestState._new_completion_output = complete_with_maskd
    InputProcessor.__init__ = prepare_with_maskd
    AsyncLLM.generate = generate_with_maskd
    LLMEngine.add_request = add_with_maskd


def _prepare(config: Any, is_ours: Callable[[object], bool]) -> Options | None:
    """Runs before vLLM starts its other processes. None if maskd compiles nothing here."""
    if not is_ours(config.scheduler_config.scheduler_cls):
        log.warning("MASKD_TARGET is set, but maskd is off: pass --scheduler-cls %s", _FLAG)
        return None
    options = Options.from_environment()
    _versions.check_config(config, options)
    _relay.listen()
    if options.shadow:
        return None
    backend_xgrammar.validate_xgrammar_grammar = lambda sampling_params: None
    _tool_calls.install()
    return options


def _then_connect(start: Callable[..., None]) -> Callable[..., None]:
    """Connects after the engine has started: vLLM may fork, and gRPC does not survive a fork."""

    @functools.wraps(start)
    def start_with_maskd(self: Any, *args: Any, **kwargs: Any) -> None:
        start(self, *args, **kwargs)
        inputs, width = self.input_processor, self.vllm_config.model_config.get_vocab_size()
        if inputs.maskd_options is not None:
            inputs.maskd = Service(
                inputs.maskd_options, inputs.tokenizer, width, compiles_only=True
            )

    return start_with_maskd


def _compile(engine: Any, params: Any, request_id: str) -> Future[mc.Grammar] | None:
    service, given = engine.input_processor.maskd, getattr(params, "structured_outputs", None)
    if service is None or given is None or given.all_constraints_none():
        return None
    return _requests.compile_for(service, engine.vllm_config, params, request_id)


def _admit(engine: Any, compiling: Future[mc.Grammar], params: Any) -> None:
    service, error = engine.input_processor.maskd, compiling.exception()
    if service.may_fall_back(error):
        stock_check(params)
    elif error is not None:
        if isinstance(error, mc.DaemonError):
            _metrics.count("unavailable")
        _requests.raise_if_failed(_requests.stop_reason(error, service.options))
