"""Loading a Hugging Face model for a command, which says what it waits for."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from maskd import private_daemon
from maskd.cli.console import tell

if TYPE_CHECKING:
    import maskd_client as mc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="a hub name or a folder")
    add("--target", metavar="ADDRESS", help="a running daemon (default: start a private one)")


@contextlib.contextmanager
def connected(args: argparse.Namespace) -> Iterator[tuple[mc.Client, Any, Any]]:
    """A client, the model and its tokenizer."""
    from maskd._api import models

    with contextlib.ExitStack() as stack:
        # The daemon starts first, so that it warms up while the model loads.
        if not args.target:
            tell("starting a private daemon")
        target = args.target or stack.enter_context(private_daemon())
        tokenizer, model = load_tokenizer(args.model), load_model(args.model)
        with models.connect(target, model, tokenizer, is_private=not args.target) as client:
            yield client, model, tokenizer


def load_tokenizer(name: str) -> Any:
    from maskd._api import models

    return models.load_tokenizer(name, tell)


def load_model(name: str) -> Any:
    from maskd._api import models

    return models.load_model(name, tell)


def encode_prompt(tokenizer: Any, prompt: str, chat: bool = True) -> list[int]:
    from maskd_client.engines._local.prompts import hugging_face_encoder

    return hugging_face_encoder(tokenizer).ids(prompt, raw=not chat)
