"""The grammar backend: from SGLang's grammar keys to compiled grammars."""

from __future__ import annotations

import functools
from http import HTTPStatus
from typing import Any

from sglang.srt.constrained.base_grammar_backend import BaseGrammarBackend, InvalidGrammarObject
from sglang.srt.constrained.reasoner_grammar_backend import ReasonerGrammarBackend
from sglang.srt.environ import envs
from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.runtime_context import get_serving
from sglang.srt.sampling import grammar_mask

import maskd_client as mc
from maskd_client import _metrics
from maskd_client._transport.connection import logger
from maskd_client.engines._serving import faults
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.service import Service
from maskd_client.engines.sglang import _requests, _versions
from maskd_client.engines.sglang._admission import Admission, Source
from maskd_client.engines.sglang._grammar import Constraint, Shared, Stock
from maskd_client.engines.sglang._plan import Plan, Planning, plan_trees
from maskd_client.engines.sglang._ranks import Ranks
from maskd_client.engines.sglang._slow import SlowRequests


def create(tokenizer: Any, width: int, eos_token_ids: Any) -> Any:
    options, serving, ranks = Options.from_environment(), get_serving(), Ranks()
    if options.fallback and ranks.are_several:
        raise mc.UsageError(
            "MASKD_FALLBACK needs --tp 1, since tensor-parallel ranks could diverge"
        )
    if options.fallback:
        _versions.check(_versions.FOR_THE_FALLBACK)
    if serving.constrained_json_whitespace_pattern:
        raise mc.UsageError("maskd takes no whitespace pattern; set MASKD_WHITESPACE")
    if envs.SGLANG_RUST_SERVER.get():
        logger.warning(
            "SGLang's Rust server builds its own constraints for tool calls. maskd enforces those, "
            "so only the arguments of strict tools are constrained"
        )
    stops = _requests.stop_tokens(tokenizer, eos_token_ids)
    service = Service(options, tokenizer, width, stops)
    if ranks.is_first:
        logger.info("%s", service.describe())
    backend = Backend(service, tokenizer, stops, ranks)
    slow = backend.slow
    grammar_mask._generate_token_bitmask = plan_trees
    if serving.reasoning_parser:
        parser = ReasoningParser(
            serving.reasoning_parser, stream_reasoning=False, tokenizer=tokenizer
        )
        # Without a marker, SGLang warns and applies the grammar from the first token.
        if parser.detector.get_think_end_token_ids(tokenizer):
            strict = serving.enable_strict_thinking
            backend = ReasonerGrammarBackend(backend, parser, tokenizer, strict)
    # Turn SGLang's grammar cache off: it would keep a transient failure, on some ranks only. maskd
    # caches grammars itself.
    backend.set_cache = lambda key, value: None
    backend.maskd_admission = Admission(service, backend)
    backend.maskd_slow_requests = slow
    return backend


class Backend(Planning, BaseGrammarBackend):  # type: ignore[misc]
    is_support_token_filter = True

    def __init__(
        self, service: Service, tokenizer: Any, stops: frozenset[int], ranks: Ranks
    ) -> None:
        super().__init__()
        self.service, self.stop_tokens, self.ranks = service, stops, ranks
        self._tokenizer, self.slow = tokenizer, SlowRequests()
        self._shared = Shared(service, stops, ranks, self.allocate_vocab_mask)

    def allocate_vocab_mask(self, vocab_size: int, batch_size: int, device: Any) -> Plan:
        return Plan(self.service, self.ranks, self.slow, batch_size)

    def set_token_filter(
        self,
        vocab_mask: Plan,
        token_ids: list[int],
        batch_idx: int,
        is_allowed: bool = True,
        reset_vocab_mask: bool = True,
    ) -> None:
        vocab_mask.filter(batch_idx, tuple(token_ids), is_allowed, reset_vocab_mask)

    def dispatch_json(self, key_string: Source) -> Any:
        return self._finish("json", key_string)

    def dispatch_regex(self, key_string: Source) -> Any:
        return self._finish("regex", key_string)

    def dispatch_ebnf(self, key_string: Source) -> Any:
        return self._finish("ebnf", key_string)

    def dispatch_structural_tag(self, key_string: Source) -> Any:
        return self._finish("structural_tag", key_string)

    def _finish(self, kind: str, source: Source) -> Any:
        try:
            return Constraint(self._shared, source.compiling.result(), source.sender)
        except mc.MaskdError as failure:
            error = failure
        if faults.status_of(error) is HTTPStatus.BAD_REQUEST:
            if self.ranks.is_first:
                source.sender.report(source.request_id, HTTPStatus.BAD_REQUEST, logger)
            return InvalidGrammarObject(self.service.options.explain(error, "custom_params"))
        if self.service.may_fall_back(error):
            stock = getattr(self._stock, f"dispatch_{kind}")(str(source))
            if not isinstance(stock, InvalidGrammarObject):
                _metrics.count("fallbacks")
                return Stock(self._shared, stock)
            reason = stock.error_message
            error = mc.DaemonUnavailable(f"{error}, and the fallback cannot serve this: {reason}")
        # SGLang reports a failed compile as the caller's fault, so fail the request at its first
        # token instead.
        _metrics.count("unavailable")
        return Constraint(self._shared, error, source.sender)

    @functools.cached_property
    def _stock(self) -> Any:
        from sglang.srt.constrained.xgrammar_backend import XGrammarGrammarBackend

        return XGrammarGrammarBackend(
            self._tokenizer,
            vocab_size=self.service.width,
            model_eos_token_ids=sorted(self.stop_tokens),
            any_whitespace=not get_serving().constrained_json_disable_any_whitespace,
            max_whitespace_cnt=get_serving().constrained_json_max_whitespace_cnt,
        )
