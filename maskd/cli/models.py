"""Loading a Hugging Face model for a command."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from maskd import private_daemon
from maskd.cli.errors import CommandError

if TYPE_CHECKING:
    import maskd_client as mc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="a hub name or a folder")
    add("--target", metavar="ADDRESS", help="a running daemon (default: start a private one)")


@contextlib.contextmanager
def connected(args: argparse.Namespace) -> Iterator[tuple[mc.Client, Any, Any]]:
    """A client, the model and its tokenizer."""
    import maskd_client as mc

    with contextlib.ExitStack() as stack:
        # The daemon starts first, so that it warms up while the model loads.
        target = args.target or stack.enter_context(private_daemon())
        tokenizer, model = load_tokenizer(args.model), load_model(args.model)
        stops = {*_listed(tokenizer.eos_token_id), *_listed(model.generation_config.eos_token_id)}
        with mc.connect(target, tokenizer, logits_width(model), stops) as client:
            yield client, model, tokenizer


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else tokens or []


def load_tokenizer(name: str) -> Any:
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot load the tokenizer of {name}: {error}") from None


def load_model(name: str) -> Any:
    import torch
    import transformers

    transformers.utils.logging.disable_progress_bar()
    on_gpu = torch.cuda.is_available()
    try:
        # Most CPUs are slower in half precision.
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype="auto" if on_gpu else torch.float32
        )
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot load the model {name}: {error}") from None
    return model.to("cuda") if on_gpu else model


def logits_width(model: Any) -> int:
    return int(model.config.get_text_config().vocab_size)


def encode_prompt(tokenizer: Any, prompt: str, chat: bool = True) -> list[int]:
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return list(tokenizer.encode(text, add_special_tokens=False))
    return list(tokenizer.encode(prompt))
