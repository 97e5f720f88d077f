"""The SGLang plug-in: `--grammar-backend maskd`, and MASKD_TARGET."""

import copy
from typing import Any

__all__: list[str] = []

NAME = "maskd"

_MANAGER = "sglang.srt.constrained.grammar_manager"
# Called once a request has its grammar.
_ON_GRAMMAR = "GrammarManager._apply_request_reasoning_config"
_ON_REQUEST = "GrammarManager.process_req_with_grammar"


def _register() -> None:
    """SGLang calls it in every process, and only logs what it raises, so the checks come later."""
    from sglang.srt.constrained.base_grammar_backend import register_grammar_backend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_grammar_backend_choices

    register_grammar_backend(NAME, _create)
    add_grammar_backend_choices([NAME])
    HookRegistry.register(
        "sglang.srt.function_call.function_call_parser.FunctionCallParser.get_structure_constraint",
        _constrain_calls,
        HookType.AROUND,
    )
    HookRegistry.register(f"{_MANAGER}.{_ON_REQUEST}", _note_the_request, HookType.AROUND)
    HookRegistry.register(f"{_MANAGER}.{_ON_GRAMMAR}", _show_the_request, HookType.AROUND)


def _create(server_args: Any, tokenizer: Any, vocab_size: int, eos_token_ids: Any) -> Any:
    import sglang

    from maskd_client.engines._serving.hooks import require

    hooks = {
        _MANAGER: f"{_ON_GRAMMAR} {_ON_REQUEST} GrammarManager._active_sync_groups",
        "sglang.srt.sampling.grammar_mask": "_generate_token_bitmask",
        "sglang.srt.constrained.reasoner_grammar_backend": "ReasonerGrammarBackend",
        "sglang.srt.layers.dp_attention": "get_dp_tp_group",
    }
    require("SGLang", sglang.__version__, ["1.0"], hooks)
    from maskd_client.engines.sglang._backend import create

    return create(tokenizer, vocab_size, eos_token_ids)


def _note_the_request(stock: Any, manager: Any, request: Any) -> Any:
    """SGLang shows a backend only the grammar's text, but a request may set options too."""
    if admission := getattr(manager.grammar_backend, "maskd_admission", None):
        admission.request = request
        admission.is_only_rank = manager.pp_size == 1 and not manager._active_sync_groups()
    return stock(manager, request)


def _show_the_request(stock: Any, manager: Any, request: Any) -> None:
    stock(manager, request)
    # A reasoning parser wraps the grammar.
    grammar = getattr(request.grammar, "grammar", request.grammar)
    if hasattr(grammar, "serve_with_maskd"):
        grammar.serve_with_maskd(request)


def _constrain_calls(stock: Any, parser: Any, tool_choice: Any, *args: Any, **kwargs: Any) -> Any:
    from sglang.srt.environ import ToolStrictLevel
    from sglang.srt.runtime_context import get_exec

    if get_exec().kernel.grammar_backend == NAME:
        # SGLang gives tool_choice="auto" a grammar only if the backend is called xgrammar.
        if "allow_auto_structural_tag" in kwargs:
            kwargs["allow_auto_structural_tag"] = True
        # It leaves the arguments of a required call free unless its tool is `strict`.
        if tool_choice not in ("auto", "none"):
            parser = copy.copy(parser)
            parser.tool_strict_level = ToolStrictLevel.PARAMETER
    return stock(parser, tool_choice, *args, **kwargs)
