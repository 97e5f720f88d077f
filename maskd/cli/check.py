"""Compile grammar files, and say how each would be enforced."""

from __future__ import annotations

import argparse
import contextlib
import json
import time
from typing import TYPE_CHECKING, Any

from maskd import private_daemon
from maskd.cli import models, specs
from maskd.cli.errors import CommandError, with_flags

if TYPE_CHECKING:
    import maskd_client as mc

OK, FAILED, UNREADABLE = 0, 1, 2

_WALKS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 if all is well; 1 if a grammar is refused or the text leaves it; "
        "2 if a file cannot be read or the check cannot run."
    )
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="JSON or YAML with a schema, tools, a response_format or a structural tag; "
        "or a .ebnf, .gbnf, .lark or .regex file",
    )
    add("--text", help="an output to follow through each grammar")
    add("--json", action="store_true", help="print a JSON list, with an entry per file")
    add("--tokenizer", metavar="NAME", help="a hub name or a folder (default: a token per byte)")
    add("--target", metavar="ADDRESS", help="a running daemon (default: start a private one)")
    specs.add_arguments(parser)
    parser.set_defaults(failure_status=UNREADABLE)


def run(args: argparse.Namespace) -> int:
    import maskd_client as mc
    from maskd._bytewise import connect_bytewise

    reports = []
    with contextlib.ExitStack() as stack:
        target = args.target or stack.enter_context(private_daemon())
        if args.tokenizer:
            client = mc.connect(target, models.load_tokenizer(args.tokenizer))
        else:
            client = connect_bytewise(target)
        stack.enter_context(client)
        for path in args.files:
            reports.append({"file": path, **_check(client, path, args)})
            if not args.json:
                print(_render(reports[-1]), flush=True)
    if args.json:
        print(json.dumps(reports, indent=2))
    if any(report["status"] == "unreadable" for report in reports):
        return UNREADABLE
    return OK if all(report["status"] == "ok" for report in reports) else FAILED


def _check(client: mc.Client, path: str, args: argparse.Namespace) -> dict[str, Any]:
    import maskd_client as mc
    from maskd._walks import Walker
    from maskd.cli.trace import trace

    try:
        spec = specs.from_file(path, args)
        began = time.perf_counter()
        grammar = client.compile(spec, args.backend)
        report: dict[str, Any] = {
            "status": "ok",
            "backend": grammar.backend,
            "exact": grammar.exact,
            "unenforced": list(map(_problem, grammar.unenforced)),
            "compile_seconds": time.perf_counter() - began,
            "forced_unit": "tokens" if args.tokenizer else "bytes",
        }
        traced = None if args.text is None else trace(client, grammar, args.text)
    except CommandError as error:
        return {"status": "unreadable", "error": {"message": str(error)}}
    except mc.GrammarError as error:
        return {"status": "refused", "error": _problem(error)}

    if traced is not None and traced["accepted"]:
        return report | {"forced_share": traced.pop("forced_share"), "text": traced}
    walker = Walker(client)
    walks = [walker.walk(grammar, seed, limit=300) for seed in range(_WALKS)]
    report["forced_share"] = sum(w.forced for w in walks) / max(1, sum(w.tokens for w in walks))
    return report if traced is None else report | {"status": "text_rejected", "text": traced}


def _problem(error: mc.GrammarError) -> dict[str, Any]:
    fields = {name: getattr(error, name) for name in ("pointer", "keyword", "tool")}
    return {"message": with_flags(error), **fields}


def _render(report: dict[str, Any]) -> str:
    if "error" in report:
        return f"{report['file']}: {report['status']}: {report['error']['message']}"
    lines = [
        f"{report['file']}: {'exact' if report['exact'] else 'not exact'}, {report['backend']}, "
        f"compiled in {1000 * report['compile_seconds']:.0f} ms, "
        f"{report['forced_share']:.0%} of {report['forced_unit']} forced"
    ]
    lines += [f"  checked at the end: {problem['message']}" for problem in report["unenforced"]]
    if text := report.get("text"):
        if text["accepted"]:
            lines.append("  the text is accepted")
        elif "violation" in text:
            lines.append(f"  the text fails at the end: {text['violation']}")
        else:
            found = json.dumps(text["found"], ensure_ascii=False) if text["found"] else "its end"
            lines.append(
                f"  the text leaves the grammar at line {text['line']}, column {text['column']}: "
                f"found {found}, expected {', '.join(text['expected'])}"
            )
    return "\n".join(lines)
