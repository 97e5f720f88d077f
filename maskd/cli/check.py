"""Say how grammars and requests would be enforced, or all that is wrong with them."""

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
        "A request is read as a server would read it: with the MASKD_* variables, these flags, "
        "and then its own options. Exit status: 0 if all is well; 1 if a grammar is refused, the "
        "text leaves it, or --strict finds a warning; 2 if a file cannot be read or the check "
        "cannot run."
    )
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="JSON or YAML with a schema, tools, a response_format, a structural tag or a whole "
        "request; a JSON Lines log of requests; a .ebnf, .gbnf, .lark or .regex file; "
        "or module:Class",
    )
    add("--text", help="an output to follow through each grammar")
    add("--strict", action="store_true", help="exit with 1 if there is a warning")
    add("--json", action="store_true", help="print a JSON list, with an entry per file")
    add("--tokenizer", metavar="NAME", help="a hub name or a folder (default: a token per byte)")
    add("--target", metavar="ADDRESS", help="a running daemon (default: start a private one)")
    specs.add_arguments(parser)
    parser.set_defaults(failure_status=UNREADABLE)


def run(args: argparse.Namespace) -> int:
    from maskd.cli.checking import logs
    from maskd.cli.checking.report import Checker, has_warnings, lines

    reports = []
    with contextlib.ExitStack() as stack:
        target = args.target or stack.enter_context(private_daemon())
        checker = Checker(stack.enter_context(_connect(target, args)), args)
        for path in args.files:
            found = logs.check(checker, path) if logs.is_log(path) else checker.file(path)
            reports.append(report := {"file": path, **found})
            if args.json:
                continue
            is_log = "schemas" in report
            show_styled(logs.lines(report, args.text) if is_log else lines(path, report, args.text))
    if args.json:
        print(json.dumps(reports, indent=2))
    if any(report["status"] == "unreadable" for report in reports):
        return UNREADABLE
    if args.strict and any(map(has_warnings, reports)):
        return FAILED
    return OK if all(report["status"] in ("ok", "unconstrained") for report in reports) else FAILED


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
