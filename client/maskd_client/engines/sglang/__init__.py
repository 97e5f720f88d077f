"""The SGLang plug-in: `--grammar-backend maskd`."""

from typing import Any

__all__: list[str] = []

NAME = "maskd"


def _register() -> None:
    """SGLang calls it in every process, and only logs what it raises, so the checks come later."""
    from sglang.srt.constrained.base_grammar_backend import register_grammar_backend
    from sglang.srt.server_args import add_grammar_backend_choices

    from maskd_client.engines.sglang import _hooks

    register_grammar_backend(NAME, _create)
    add_grammar_backend_choices([NAME])
    _hooks.register()


def _create(server_args: Any, tokenizer: Any, vocab_size: int, eos_token_ids: Any) -> Any:
    from maskd_client.engines.sglang import _versions

    _versions.check(_versions.FOR_MASKS)
    from maskd_client.engines.sglang._backend import create

    return create(tokenizer, vocab_size, eos_token_ids)
