"""Loading a Hugging Face model for a command, which says what it waits for."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from maskd import private_daemon
from maskd.cli.console import tell
from maskd.cli.errors import CommandError

if TYPE_CHECKING:
    import maskd_client as mc
    from maskd._api.models import Checkpoint


def add_arguments(parser: argparse.ArgumentParser, what: str = "a hub name or a folder") -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", required=True, metavar="NAME", help=what)
    add("--revision", metavar="NAME", help="the hub's branch, tag or commit")
    add("--dtype", metavar="NAME", help="auto, float32, bfloat16 or float16 (float32 on a CPU)")
    add("--device", metavar="NAME", help="such as cpu or cuda:1 (the GPU, if there is one)")
    add("--target", metavar="ADDRESS", help="a running daemon (default: start a private one)")


def checkpoint(args: argparse.Namespace) -> Checkpoint:
    from maskd._api import models

    if models.is_url(args.model):
        raise CommandError("this needs the model itself, not a server")
    return models.Checkpoint(args.model, args.revision, args.dtype, args.device)


@contextlib.contextmanager
def connected(args: argparse.Namespace) -> Iterator[tuple[mc.Client, Any, Any]]:
    """A client, the model and its tokenizer."""
    from maskd._api import models

    source = checkpoint(args)
    with contextlib.ExitStack() as stack:
        # The daemon starts first, so that it warms up while the model loads.
        if not args.target:
            tell("starting a private daemon")
        target = args.target or stack.enter_context(private_daemon())
        tokenizer, model = load_tokenizer(source), load_model(source)
        with models.connect(target, model, tokenizer, is_private=not args.target) as client:
            yield client, model, tokenizer


def load_tokenizer(source: Checkpoint | str) -> Any:
    from maskd._api.models import Checkpoint, load_tokenizer

    return load_tokenizer(Checkpoint(source) if isinstance(source, str) else source, tell)


def load_model(source: Checkpoint | str) -> Any:
    from maskd._api.models import Checkpoint, load_model

    return load_model(Checkpoint(source) if isinstance(source, str) else source, tell)


def encode_prompt(tokenizer: Any, prompt: str) -> list[int]:
    from maskd_client.engines._local.prompts import hugging_face_encoder

    return hugging_face_encoder(tokenizer).ids(prompt)
