"""Shadow mode in the scheduler: SGLang's own backend serves, and maskd judges what it wrote."""

from __future__ import annotations

from typing import Any

from sglang.srt.runtime_context import get_parallel
from sglang.srt.sampling.sampling_params import get_request_reasoning_in_grammar

import maskd_client as mc
from maskd_client._transport.connection import logger
from maskd_client.engines._serving import calls, senders
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service
from maskd_client.engines._serving.shadow.judge import SWITCHED, Case, Judge
from maskd_client.engines.sglang import _admission, _requests
from maskd_client.engines.sglang._ranks import Ranks


def create(scheduler: Any) -> Shadow | None:
    """Each batch needs one judge, whatever its ranks."""
    if scheduler.tokenizer is None or get_parallel().pp_rank or not Ranks().is_first:
        return None
    config, tokenizer = scheduler.model_config, scheduler.tokenizer
    stops = _requests.stop_tokens(tokenizer, config.hf_eos_token_id)
    service = Service(Options.from_environment(), tokenizer, config.vocab_size, stops)
    logger.info("%s", service.describe())
    return Shadow(service, stops)


class Shadow:
    def __init__(self, service: Service, stops: frozenset[int]) -> None:
        self.service, self._stops, self._judge = service, stops, Judge(service, logger)

    def process_batch_result(self, stock: Any, scheduler: Any, batch: Any, result: Any) -> Any:
        running = [request for request in batch.reqs if not request.finished()]
        returned = stock(scheduler, batch, result)
        for request in running:
            if request.finished() and (case := self._case(request)):
                self._judge.submit(case)
        return returned

    def _case(self, request: Any) -> Case | None:
        params, salt = request.sampling_params, request._user_cache_salt
        extra = params.custom_params or {}
        found = extra.get(SWITCHED)
        if not isinstance(found, dict):
            found = _requests.constraint_in(lambda name: getattr(params, name))
        # SGLang runs one pass for a request that it has refused, too.
        if not found or getattr(request.finished_reason, "status_code", None):
            return None
        kind, source = str(found.get("kind")), str(found.get("source"))

        def spec_for(options: Options) -> mc.Spec:
            if found.get("refusal"):
                raise mc.GrammarError("the request's tool parser would refuse it")
            return _admission._spec(kind, source, options)

        from_start = calls.includes_reasoning(source) or get_request_reasoning_in_grammar(extra)
        start = request.reasoning_tokens if request.require_reasoning and not from_start else 0
        stops, can_ban = _requests.sampling_of(request, self._stops, self.service.client)
        return Case(
            request.rid,
            senders.of(self.service.options, extra, salt, source),
            spec_for,
            extra,
            salt,
            list(request.output_ids_through_stop),
            lambda: start,
            stops,
            params.max_new_tokens,
            not can_ban,
        )
