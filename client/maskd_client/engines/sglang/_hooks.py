"""The plug-in's hooks in SGLang. They change nothing when another grammar backend is chosen."""

from __future__ import annotations

import copy
import os
from functools import partial
from http import HTTPStatus
from typing import Any

from maskd_client import UsageError
from maskd_client._transport.connection import logger
from maskd_client.engines._serving import calls, faults, own_daemon
from maskd_client.engines._serving.options import Options
from maskd_client.engines.sglang import NAME, _versions
from maskd_client.engines.sglang._requests import is_twin


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    manager = "constrained.grammar_manager.GrammarManager"
    parser = "function_call.function_call_parser.FunctionCallParser"
    chat = "entrypoints.openai.serving_chat.OpenAIServingChat"
    for target, hook in {
        f"{manager}.__init__": _begin_shadowing,
        f"{manager}.process_req_with_grammar": _pass_request_to_admission,
        # Called once a request has its grammar.
        f"{manager}._apply_request_reasoning_config": _pass_request_to_grammar,
        "managers.req.Req.request_finish": _blame,
        f"{chat}.__init__": partial(_for_tool_calls, "connect"),
        f"{chat}._process_messages": partial(_for_tool_calls, "constrain"),
        **{
            f"entrypoints.openai.{name}": partial(_for_tool_calls, "add_names")
            for name in (
                "protocol.ChatCompletionRequest.to_sampling_params",
                "protocol.ResponsesRequest.to_sampling_params",
                "serving_completions.OpenAIServingCompletion._build_sampling_params",
            )
        },
        f"{parser}.get_structure_constraint": partial(_for_tool_calls, "tighten"),
        f"{chat}._template_turn_grammar": _constrain_turns,
        "speculative.spec_info.SpeculativeAlgorithm.create_worker": _add_drafts,
        **{
            f"managers.scheduler.Scheduler.{name}": partial(_pass_to_slow_requests, name)
            for name in ("run_batch", "process_batch_result", "get_next_batch_to_run")
        },
    }.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)

    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    # The first step in resolving the flags, so nothing has read the algorithm's name yet.
    register_resolution_hook("validate_removed_options")(_resolve_the_flags)


def _is_chosen() -> bool:
    from sglang.srt.runtime_context import get_exec

    return bool(get_exec().kernel.grammar_backend == NAME)


def _is_shadow() -> bool:
    """Whatever the backend. Without the variable, no other of maskd's is read."""
    return bool(os.environ.get("MASKD_SHADOW")) and Options.from_environment().shadow


def _drafts_alone(server_args: Any) -> bool:
    """Whether the user passed MASKD. `server_args` keeps that name after it resolves to NGRAM."""
    return bool((server_args.speculative_algorithm or "").lower() == NAME)


def _resolve_the_flags(server_args: Any, stock: Any) -> None:
    is_chosen = server_args.grammar_backend == NAME
    if is_chosen or _is_shadow():
        own_daemon.target_for(Options.from_environment())
    _resolve_the_algorithm(server_args)
    if is_chosen and _is_shadow():
        _versions.check(_versions.FOR_THE_FLAG)
        from sglang.srt.arg_groups.overrides import declare_resolution

        declare_resolution(server_args, NAME, grammar_backend="xgrammar")
    stock(server_args)


def _begin_shadowing(stock: Any, manager: Any, scheduler: Any) -> None:
    stock(manager, scheduler)
    if _is_shadow():
        _versions.check(_versions.FOR_MASKS)
        _versions.check(_versions.FOR_SHADOW)
        from maskd_client.engines.sglang import _shadow

        manager.maskd_shadow = _shadow.create(scheduler)


def _resolve_the_algorithm(server_args: Any) -> None:
    """MASKD is NGRAM without its corpus. Under a name of its own, SGLang would expect a model."""
    if _drafts_alone(server_args):
        _versions.check(_versions.FOR_THE_FLAG)
        from sglang.srt.arg_groups.overrides import declare_resolution

        if server_args.grammar_backend != NAME:
            raise UsageError("--speculative-algorithm MASKD needs --grammar-backend maskd")
        has_drafts = Options.from_environment().spans and not _is_shadow()
        declare_resolution(
            server_args,
            NAME,
            speculative_algorithm="NGRAM" if has_drafts else None,
            # Wider trees rule out most attention backends with paged KV caches.
            speculative_ngram_max_bfs_breadth=1,
        )


def _add_drafts(stock: Any, algorithm: Any, server_args: Any) -> Any:
    worker = stock(algorithm, server_args)
    if not (_is_chosen() and algorithm.is_ngram() and Options.from_environment().spans):
        return worker
    _versions.check(_versions.FOR_MASKS | _versions.FOR_DRAFTS)
    from maskd_client.engines.sglang._drafts import drafting

    return drafting(worker, has_corpus=not _drafts_alone(server_args))


def _pass_request_to_admission(stock: Any, manager: Any, request: Any) -> Any:
    """SGLang shows a backend only the grammar's text, but a request may set options too."""
    if admission := getattr(manager.grammar_backend, "maskd_admission", None):
        admission.request = request
        admission.is_only_rank = manager.pp_size == 1 and not manager._active_sync_groups()
    return stock(manager, request)


def _pass_request_to_grammar(stock: Any, manager: Any, request: Any) -> None:
    stock(manager, request)
    # A reasoning parser wraps the grammar.
    grammar = getattr(request.grammar, "grammar", request.grammar)
    if hasattr(grammar, "serve_with_maskd"):
        tag = request.sampling_params.structural_tag
        if grammar is not request.grammar and calls.includes_reasoning(tag):
            request.grammar.set_reasoning_in_grammar()
        grammar.serve_with_maskd(request)


def _pass_to_slow_requests(name: str, stock: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    backend = scheduler.grammar_manager.grammar_backend
    if slow := getattr(backend, "maskd_slow_requests", None):
        return getattr(slow, name)(stock, scheduler, *args, **kwargs)
    shadow = getattr(scheduler.grammar_manager, "maskd_shadow", None)
    if shadow and name == "process_batch_result":
        return shadow.process_batch_result(stock, scheduler, *args, **kwargs)
    return stock(scheduler, *args, **kwargs)


def _blame(stock: Any, request: Any, reason: Any) -> Any:
    """SGLang makes a 500 of whatever a grammar raises, though the request may be at fault."""
    grammar = getattr(request.grammar, "grammar", request.grammar)
    error = grammar.error if hasattr(grammar, "serve_with_maskd") else None
    if (
        error is not None
        and getattr(reason, "status_code", None) == HTTPStatus.INTERNAL_SERVER_ERROR
    ):
        reason.status_code = faults.status_of(error)
        reason.err_type = reason.status_code.phrase.replace(" ", "") + "Error"
        if grammar.shared.ranks.is_first:
            grammar.sender.report(request.rid, reason.status_code, logger)
    return stock(request, reason)


def _for_tool_calls(name: str, stock: Any, *args: Any, **kwargs: Any) -> Any:
    if not (_is_chosen() or _is_shadow()):
        return stock(*args, **kwargs)
    from maskd_client.engines.sglang import _front_end

    return getattr(_front_end, name)(stock, *args, **kwargs)


def _constrain_turns(stock: Any, chat: Any) -> Any:
    """Some models have a grammar for every turn, but SGLang applies it only under xgrammar."""
    if chat.tokenizer_manager.config_value("grammar_backend") == NAME or is_twin.get():
        chat = copy.copy(chat)
        chat.tokenizer_manager = _AsXgrammar(chat.tokenizer_manager)
    return stock(chat)


class _AsXgrammar:
    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def config_value(self, name: str) -> Any:
        return "xgrammar" if name == "grammar_backend" else self._manager.config_value(name)
