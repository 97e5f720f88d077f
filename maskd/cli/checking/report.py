"""One file's report, as `--json` prints it, and as lines for a reader."""

import argparse
import json
import time
from collections.abc import Iterator
from typing import Any

import maskd_client as mc
from maskd._api.outputs import read_output
from maskd._walks import Walker
from maskd.cli import mistakes, specs
from maskd.cli.checking.defaults import flags_that_accept, narrowings
from maskd.cli.checking.pieces import pieces
from maskd.cli.checking.refusals import every_refusal
from maskd.cli.checking.spelling import misspellings
from maskd.cli.checking.trace import trace
from maskd.cli.errors import CommandError, with_flags
from maskd.grammar.spec import PASSED_OVER
from maskd.server.logs import about

Report = dict[str, Any]

_WALKS = 8


def check(client: mc.Client, path: str, args: argparse.Namespace) -> Report:
    try:
        spec = read_output(specs.from_file(path, args)).spec
    except (CommandError, mc.UsageError) as error:
        return {"status": "unreadable", "error": {"message": str(error)}}
    except mc.GrammarError as error:
        return _refused([_problem(error)])
    found = pieces(spec)
    warnings = [str(problem) for piece in found for problem in misspellings(piece)]
    try:
        report = _compiled(client, spec, args)
    except mc.GrammarError as error:
        errors = every_refusal(client, spec, args.backend, error)
        report = _refused([_problem(each) | mistakes.place_of(each, spec) for each in errors])
    return report | {"warnings": [*warnings, *narrowings(found)]}


def _refused(problems: list[Report]) -> Report:
    return {"status": "refused", "error": problems[0], "refusals": problems}


def _compiled(client: mc.Client, spec: mc.Spec, args: argparse.Namespace) -> Report:
    began = time.perf_counter()
    grammar = client.compile(spec, args.backend)
    report: Report = {
        "status": "ok",
        "id": about(grammar.id)["grammar"],
        "backend": grammar.backend,
        "exact": grammar.exact,
        "unenforced": list(map(_problem, grammar.unenforced)),
        "compile_seconds": time.perf_counter() - began,
        "forced_unit": "tokens" if args.tokenizer else "bytes",
    }
    if args.text is not None:
        report["text"] = traced = trace(client, grammar, args.text)
        if traced["accepted"]:
            return report | {"forced_share": traced.pop("forced_share")}
        report["status"] = "text_rejected"
        traced["accepted_with"] = flags_that_accept(client, spec, args.backend, args.text)
    walker = Walker(client)
    walks = [walker.walk(grammar, seed, limit=300) for seed in range(_WALKS)]
    report["forced_share"] = sum(w.forced for w in walks) / max(1, sum(w.tokens for w in walks))
    return report


def _problem(error: mc.GrammarError) -> Report:
    fields = {name: getattr(error, name) for name in ("pointer", "keyword", "tool")}
    if error._cause == PASSED_OVER:
        return {"message": error._fact, **fields, "passed_over": True}
    return {"message": with_flags(error), **fields}


def lines(report: Report, text: str | None) -> Iterator[tuple[str, str]]:
    """Each with its style. `text` is the one that was followed."""
    if "error" in report:
        for problem in report.get("refusals", [report["error"]]):
            yield f"{report['file']}: {report['status']}: {problem['message']}", "red"
            yield from ((line, "") for line in problem.get("excerpt", ()))
    else:
        yield (
            f"{report['file']}: {'exact' if report['exact'] else 'not exact'}, "
            f"{report['backend']}, grammar {report['id']}, "
            f"compiled in {1000 * report['compile_seconds']:.0f} ms, "
            f"{report['forced_share']:.0%} of {report['forced_unit']} forced",
            "green",
        )
    for problem in report.get("unenforced", ()):
        fate = "passed over" if problem.get("passed_over") else "checked at the end"
        yield f"  {fate}: {problem['message']}", "yellow"
    if text is not None and "text" in report:
        yield from _about_text(report["text"], text)
    for warning in report.get("warnings", ()):
        yield f"  warning: {warning}", "yellow"


def _about_text(traced: Report, text: str) -> Iterator[tuple[str, str]]:
    if traced["accepted"]:
        yield "  the text is accepted", "green"
        return
    if "violation" in traced:
        yield f"  the text fails at the end: {traced['violation']}", "red"
        return
    line, column = traced["line"], traced["column"]
    found = json.dumps(traced["found"], ensure_ascii=False) if traced["found"] else "its end"
    yield (
        f"  the text leaves the grammar at line {line}, column {column}: "
        f"found {found}, expected {', '.join(traced['expected'])}",
        "red",
    )
    yield from ((shown, "") for shown in mistakes.excerpt(text, line, column))
    if traced["accepted_with"]:
        yield f"  it is accepted with {' '.join(traced['accepted_with'])}", ""
