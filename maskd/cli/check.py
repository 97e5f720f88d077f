"""Compile grammar files, and say how each would be enforced, or all that is wrong with it."""

from __future__ import annotations

import argparse
import contextlib
import json
from typing import TYPE_CHECKING

from maskd import private_daemon
from maskd.cli import models, specs
from maskd.cli.console import show_styled

if TYPE_CHECKING:
    import maskd_client as mc

OK, FAILED, UNREADABLE = 0, 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 if all is well, whatever the warnings; 1 if a grammar is refused or the "
        "text leaves it; 2 if a file cannot be read or the check cannot run."
    )
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="JSON or YAML with a schema, tools, a response_format, a structural tag or a whole "
        "request; a .ebnf, .gbnf, .lark or .regex file; or module:Class",
    )
    add("--text", help="an output to follow through each grammar")
    add("--json", action="store_true", help="print a JSON list, with an entry per file")
    add("--tokenizer", metavar="NAME", help="a hub name or a folder (default: a token per byte)")
    add("--target", metavar="ADDRESS", help="a running daemon (default: start a private one)")
    specs.add_arguments(parser)
    parser.set_defaults(failure_status=UNREADABLE)


def run(args: argparse.Namespace) -> int:
    from maskd.cli.checking.report import check, lines

    reports = []
    with contextlib.ExitStack() as stack:
        target = args.target or stack.enter_context(private_daemon())
        client = stack.enter_context(_connect(target, args))
        for path in args.files:
            reports.append({"file": path, **check(client, path, args)})
            if not args.json:
                show_styled(lines(reports[-1], args.text))
    if args.json:
        print(json.dumps(reports, indent=2))
    if any(report["status"] == "unreadable" for report in reports):
        return UNREADABLE
    return OK if all(report["status"] == "ok" for report in reports) else FAILED


def _connect(target: str, args: argparse.Namespace) -> mc.Client:
    import maskd_client as mc
    from maskd._api.models import configured_width, patience
    from maskd._bytewise import bytewise_vocabulary

    options = patience(is_private=not args.target)
    if not args.tokenizer:
        return mc.connect(target, bytewise_vocabulary(), **options)
    # A grammar's id covers the width of the logits, so it must be the one that an engine sends.
    tokenizer = models.load_tokenizer(args.tokenizer)
    return mc.connect(target, tokenizer, configured_width(args.tokenizer), **options)
