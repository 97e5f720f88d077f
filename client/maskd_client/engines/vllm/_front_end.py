"""Hooks in vLLM's API server process, where maskd's compile replaces vLLM's grammar check."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future
from http import HTTPStatus
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.exceptions import VLLMValidationError
from vllm.logger import init_logger
from vllm.parser.parser_manager import ParserManager
from vllm.v1.engine import FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.engine.output_processor import RequestState
from vllm.v1.structured_output import backend_xgrammar

import maskd_client as mc
from maskd_client import _metrics
from maskd_client.engines._serving import own_daemon, senders
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service
from maskd_client.engines._serving.shadow.judge import SWITCHED
from maskd_client.engines.vllm import _beams, _relay, _requests, _shadow, _tool_calls, _versions

logger = init_logger("vllm.maskd")

_FLAG = f"{__package__}.Scheduler"

stock_check = backend_xgrammar.validate_xgrammar_grammar
# Set while one of maskd's engines checks a request. The process may have stock engines too.
_skips_stock_check = contextvars.ContextVar("maskd_skips_stock_check", default=False)
# The input processor of the engine that started last. vLLM makes its parsers after their engine.
_latest: Callable[[], Any] = lambda: None  # noqa: E731


def install(is_ours: Callable[[object], bool]) -> None:
    """The hooks act only in an engine whose scheduler class satisfies `is_ours`."""
    prepare, generate, add = InputProcessor.__init__, AsyncLLM.generate, LLMEngine.add_request

    @functools.wraps(prepare)
    def prepare_with_maskd(self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        prepare(self, vllm_config, *args, **kwargs)
        self.maskd = self.maskd_parsers = None
        self.maskd_options = _prepare(vllm_config, is_ours)

    for engine in (AsyncLLM, LLMEngine):
        engine.__init__ = _then_connect(engine.__init__)

    @functools.wraps(generate)
    async def generate_with_maskd(
        self: Any, prompt: Any, sampling_params: Any, request_id: str, *args: Any, **kwargs: Any
    ) -> AsyncIterator[Any]:
        report = functools.partial(_report, self, prompt, sampling_params, request_id)
        if _is_shadow(self.input_processor):
            sampling_params = _shadow.marked(sampling_params, kwargs)
        if compiling := _compile(self, prompt, sampling_params, request_id):
            with contextlib.suppress(mc.MaskdError):
                await asyncio.wrap_future(compiling)
            _admit(self, compiling, sampling_params, report)
        # Closing the generator aborts the request's other choices (n > 1).
        async with contextlib.aclosing(
            generate(self, prompt, sampling_params, request_id, *args, **kwargs)
        ) as outputs:
            async for output in outputs:
                for choice in output.outputs if compiling else ():
                    if choice.finish_reason == "error":
                        _requests.raise_if_failed(choice.stop_reason, report)
                yield output

    @functools.wraps(add)
    def add_with_maskd(
        self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if _is_shadow(self.input_processor):
            params = _shadow.marked(params, kwargs)
        if compiling := _compile(self, prompt, params, request_id):
            report = functools.partial(_report, self, prompt, params, request_id)
            _admit(self, compiling, params, report)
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
    _replace_stock_check()
    _extend_parsers()
    for request in (ChatCompletionRequest, CompletionRequest, ResponsesRequest):
        request.to_sampling_params = _with_names(request.to_sampling_params)
    _beams.install(lambda: _parsers() is not None)


def _with_names(convert: Callable[..., Any]) -> Callable[..., Any]:
    """Of a request, only its sampling parameters reach the scheduler."""

    @functools.wraps(convert)
    def convert_with_maskd(self: Any, *args: Any, **kwargs: Any) -> Any:
        params, switched = convert(self, *args, **kwargs), vars(self).get(SWITCHED)
        if _parsers() is not None and (switched or params.structured_outputs is not None):
            params.extra_args = senders.with_name(params.extra_args, self)
            params.extra_args |= {SWITCHED: switched} if switched else {}
        return params

    return convert_with_maskd


def _is_shadow(inputs: Any) -> bool:
    return inputs.maskd_options is not None and bool(inputs.maskd_options.shadow)


def _replace_stock_check() -> None:
    validate = InputProcessor._validate_params

    @functools.wraps(validate)
    def validate_with_maskd(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _skipping_stock_check(self.maskd_options is not None and not _is_shadow(self)):
            return validate(self, *args, **kwargs)

    @functools.wraps(stock_check)
    def check(sampling_params: Any) -> None:
        if not _skips_stock_check.get():
            stock_check(sampling_params)

    InputProcessor._validate_params = validate_with_maskd
    backend_xgrammar.validate_xgrammar_grammar = check


@contextlib.contextmanager
def _skipping_stock_check(skips: bool = True) -> Iterator[None]:
    token = _skips_stock_check.set(skips)
    try:
        yield
    finally:
        _skips_stock_check.reset(token)


def _extend_parsers() -> None:
    get = ParserManager.get_parser

    @functools.wraps(get)
    def get_with_maskd(tool_parser_name: Any = None, *args: Any, **kwargs: Any) -> Any:
        stock, parsers = get(tool_parser_name, *args, **kwargs), _parsers()
        return stock if parsers is None else parsers.extend(stock, tool_parser_name)

    ParserManager.get_parser = staticmethod(get_with_maskd)


def _parsers() -> _tool_calls.Parsers | None:
    return getattr(_latest(), "maskd_parsers", None)


def _prepare(config: Any, is_ours: Callable[[object], bool]) -> Options | None:
    """Runs before vLLM starts its other processes. None for a stock engine."""
    if not is_ours(config.scheduler_config.scheduler_cls):
        if os.environ.get("MASKD_TARGET"):
            logger.warning("MASKD_TARGET is set, but maskd is off: pass --scheduler-cls %s", _FLAG)
        return None
    options = Options.from_environment()
    _versions.check_config(config, options)
    _relay.listen()
    own_daemon.target_for(options)
    return options


def _then_connect(start: Callable[..., None]) -> Callable[..., None]:
    """Connects after the engine has started: vLLM may fork, and gRPC does not survive a fork."""

    @functools.wraps(start)
    def start_with_maskd(self: Any, *args: Any, **kwargs: Any) -> None:
        global _latest
        start(self, *args, **kwargs)
        inputs, width = self.input_processor, self.vllm_config.model_config.get_vocab_size()
        if inputs.maskd_options is not None:
            inputs.maskd = Service(
                inputs.maskd_options, inputs.tokenizer, width, compiles_only=True
            )
            inputs.maskd_parsers = _tool_calls.Parsers(inputs.maskd, _skipping_stock_check)
            logger.info("%s", inputs.maskd.describe())
            # vLLM's engines have no common hook for their end.
            weakref.finalize(self, inputs.maskd.close)
        _latest = weakref.ref(inputs)

    return start_with_maskd


def _compile(engine: Any, prompt: Any, params: Any, request_id: str) -> Future[mc.Grammar] | None:
    service, given = engine.input_processor.maskd, getattr(params, "structured_outputs", None)
    if service is None or service.options.shadow or given is None or given.all_constraints_none():
        return None
    return _requests.compile_for(service, engine.vllm_config, params, request_id, _salt(prompt))


def _salt(prompt: Any) -> Any:
    if isinstance(prompt, Mapping):
        return prompt.get("cache_salt") or _salt(prompt.get("decoder_prompt"))
    return getattr(prompt, "cache_salt", None)


def _report(engine: Any, prompt: Any, params: Any, request_id: str, status: HTTPStatus) -> None:
    options = engine.input_processor.maskd_options
    _requests.sender_of(options, params, _salt(prompt)).report(request_id, status, logger)


def _admit(
    engine: Any, compiling: Future[mc.Grammar], params: Any, report: Callable[[HTTPStatus], None]
) -> None:
    service, error = engine.input_processor.maskd, compiling.exception()
    if service.may_fall_back(error):
        try:
            stock_check(params)
            return
        except (VLLMValidationError, ValueError) as refusal:
            error = mc.DaemonUnavailable(f"{error}, and the fallback cannot serve this: {refusal}")
    if error is not None:
        if isinstance(error, mc.DaemonError):
            _metrics.count("unavailable")
        _requests.raise_if_failed(_requests.stop_reason(error, service.options), report)
