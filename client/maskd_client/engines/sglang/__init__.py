"""The SGLang plug-in: `--grammar-backend maskd`, and MASKD_TARGET."""

from typing import Any

__all__: list[str] = []

NAME = "maskd"

_MANAGER = "sglang.srt.constrained.grammar_manager"
# Called once a request has its grammar.
_ON_GRAMMAR = "GrammarManager._apply_request_reasoning_config"


def _register() -> None:
    """SGLang calls it in every process, and only logs what it raises, so the checks come later."""
    from sglang.srt.constrained.base_grammar_backend import register_grammar_backend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_grammar_backend_choices

    register_grammar_backend(NAME, _create)
    add_grammar_backend_choices([NAME])
    HookRegistry.register(
        "sglang.srt.function_call.function_call_parser.FunctionCallParser.get_structure_constraint",
        _constrain_automatic_calls,
        HookType.AROUND,
    )
    HookRegistry.register(f"{_MANAGER}.{_ON_GRAMMAR}", _show_the_request, HookType.AROUND)


def _create(server_args: Any, tokenizer: Any, vocab_size: int, eos_token_ids: Any) -> Any:
    import sglang

    from maskd_client.engines._serving.hooks import require

    hooks = {
        _MANAGER: _ON_GRAMMAR,
        "sglang.srt.sampling.grammar_mask": "_generate_token_bitmask",
        "sglang.srt.constrained.reasoner_grammar_backend": "ReasonerGrammarBackend",
        "sglang.srt.layers.dp_attention": "get_dp_tp_group",
    }
    require("SGLang", sglang.__version__, ["1.0"], hooks)
    from maskd_client.engines.sglang._backend import create

    return create(tokenizer, vocab_size, eos_token_ids)


def _show_the_request(stock: Any, manager: Any, request: Any) -> None:
    stock(manager, request)
    # A reasoning parser wraps the grammar.
    grammar = getattr(request.grammar, "grammar", request.grammar)
    if hasattr(grammar, "serve_with_maskd"):
        grammar.serve_with_maskd(request)


def _constrain_automatic_calls(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang gives tool_choice="auto" a grammar only if the backend is called xgrammar."""
    from sglang.srt.runtime_context import get_exec

    if "allow_auto_structural_tag" in kwargs and get_exec().kernel.grammar_backend == NAME:
        kwargs["allow_auto_structural_tag"] = True
    return stock(*args, **kwargs)
