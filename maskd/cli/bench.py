"""Compare maskd with xgrammar, llguidance and glrmask in process, in one run."""

from __future__ import annotations

import argparse
import json
import os
import random
import sys
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maskd import private_daemon
from maskd.bench import extraction, report
from maskd.cli import models
from maskd.cli.console import tell
from maskd.cli.errors import CommandError, positive_int

if TYPE_CHECKING:
    from maskd.bench.corpus import Case

_BATCHES = (1, 4, 16, 64, 256)
_PARTS = ("steps", "apply", "volume", "first-mask", "scaling", "grammar-files", "model")
_VERSIONS = ("maskd", "xgrammar", "llguidance", "glrmask", "torch", "grpcio")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", choices=_PARTS, action="append", help="run this part; repeatable (default: all)")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="where to apply masks (cpu)")
    add("--plot", type=Path, metavar="FILE", help="draw the CPU per step, as SVG or PNG")
    add(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="also write the results as JSON; without FILE to stdout, the tables to stderr",
    )
    add("--model", default=extraction.MODEL, metavar="NAME", help="default: %(default)s")
    add("--rounds", type=positive_int, default=3, metavar="N", help="timed model rounds (3)")
    add(
        "--corpus",
        type=Path,
        metavar="DIR",
        help="schemas in MaskBench's format; with --only grammar-files, grammar files and their "
        "cases.jsonl (built-in ones)",
    )
    add("--schemas", type=positive_int, default=100, metavar="N", help="sample this many (100)")
    add("--tokenizer", metavar="NAME", help="for the step figures (Llama 3, or else the model's)")
    add(
        "--batch",
        type=positive_int,
        action="append",
        metavar="N",
        help="repeatable (1 4 16 64 256)",
    )
    add("--steps", type=positive_int, default=300, metavar="N", help="steps per figure (300)")


def run(args: argparse.Namespace) -> None:
    parts = set(args.only or (["apply"] if args.device == "cuda" else _PARTS))
    grammars = args.corpus if parts == {"grammar-files"} else None
    cases = [] if grammars else _read_cases(args)
    _check_needs(args, parts)
    setup = {name: _version(name) or "absent" for name in _VERSIONS}
    results: dict[str, Any] = {"setup": {**setup, "cores": os.cpu_count()}}
    if parts != {"model"}:
        results |= _measure_without_model(args, parts - {"model"}, cases, grammars)
    if "model" in parts:
        results["model"] = _measure_model(args)
    print(report.render(results), file=sys.stderr if args.json == "-" else sys.stdout)
    if args.json == "-":
        print(json.dumps(results, indent=2))
    try:
        if args.json and args.json != "-":
            Path(args.json).write_text(json.dumps(results, indent=2) + "\n")
        if args.plot:
            from maskd.bench import plot

            plot.draw(results["steps"], args.plot)
    except OSError as error:
        raise CommandError(f"cannot write {error.filename}: {error.strerror}") from None


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _check_needs(args: argparse.Namespace, parts: set[str]) -> None:
    """Fails before the run, which takes minutes, if something that it needs is missing."""
    import torch

    if args.device == "cuda" and not torch.cuda.is_available():
        raise CommandError("--device cuda needs a GPU, and torch finds none")
    if args.plot and ("steps" not in parts or args.plot.suffix not in (".svg", ".png")):
        raise CommandError("--plot needs the part steps, and a file ending in .svg or .png")
    if args.plot and not _version("matplotlib"):
        raise CommandError("--plot needs matplotlib: install maskd's extra `bench`")


def _read_cases(args: argparse.Namespace) -> list[Case]:
    from maskd.bench import corpus

    try:
        cases = corpus.read_folder(args.corpus) if args.corpus else corpus.built_in()
    except ValueError as error:
        raise CommandError(str(error)) from None
    cases = [case for case in cases if case.documents]
    return random.Random(0).sample(cases, min(len(cases), args.schemas))


def _load_tokenizer(args: argparse.Namespace) -> Any:
    from maskd.bench import llama3

    if args.tokenizer:
        return models.load_tokenizer(args.tokenizer)
    try:
        return llama3.load()
    except OSError as error:
        tell(f"{error}. Using the tokenizer of {args.model}")
        return models.load_tokenizer(args.model)


def _measure_without_model(
    args: argparse.Namespace, parts: set[str], cases: list[Case], grammars: Path | None
) -> dict[str, Any]:
    from maskd.bench import suite

    tokenizer = _load_tokenizer(args)
    try:
        batches = args.batch or _BATCHES
        return suite.measure(parts, tokenizer, cases, batches, args.steps, args.device, grammars)
    except ValueError as error:
        raise CommandError(str(error)) from None


def _measure_model(args: argparse.Namespace) -> dict[str, Any]:
    from maskd._api.models import connect
    from maskd.bench.model import measure

    tokenizer, model = models.load_tokenizer(args.model), models.load_model(args.model)
    prompts = [models.encode_prompt(tokenizer, prompt) for prompt in extraction.PROMPTS]
    with private_daemon() as target, connect(target, model, tokenizer, is_private=True) as client:
        return {"name": args.model, **measure(client, model, tokenizer, prompts, args.rounds)}
