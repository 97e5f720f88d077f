"""Beam search makes a request of each token, so the scheduler never sees its constraint."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.logger import init_logger

from maskd_client import _metrics

logger = init_logger("vllm.maskd")


def install(is_on: Callable[[], bool]) -> None:
    def report(owner: type, name: str, is_constrained: Callable[[Any], bool], effect: str) -> None:
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def with_maskd(self: Any, *args: Any, **kwargs: Any) -> Any:
            if is_on() and is_constrained(self):
                _metrics.count("unconstrained:beam_search")
                logger.warning_once("beam search bypasses maskd: %s", effect)
            return stock(self, *args, **kwargs)

        setattr(owner, name, with_maskd)

    for request in (ChatCompletionRequest, CompletionRequest):
        report(
            request,
            "to_beam_search_params",
            lambda given: given.extract_structured_outputs() is not None,
            "vLLM enforces neither a response format nor tool calls under it",
        )
    report(
        BeamSearchOfflineMixin,
        "_init_beam_search_structured_output",
        lambda llm: True,
        "vLLM's own backend enforces the constraint",
    )
