"""One file's report, as `--json` prints it, and as lines for a reader."""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import maskd_client as mc
from maskd._api.outputs import read_output
from maskd._walks import Walker
from maskd.cli import classes, mistakes, specs
from maskd.cli.checking.flags import flags_that_accept
from maskd.cli.checking.losses import losses
from maskd.cli.checking.pieces import pieces
from maskd.cli.checking.refusals import every_refusal
from maskd.cli.checking.requests import Body, Server, body_in
from maskd.cli.checking.spelling import misspellings
from maskd.cli.checking.trace import trace
from maskd.cli.errors import CommandError, with_flags
from maskd.cli.files import read_data
from maskd.grammar.spec import PASSED_OVER
from maskd.server.logs import about

Report = dict[str, Any]
# Words a refusal, with advice that its reader can follow.
Explain = Callable[[Exception], str]

_WALKS = 8
_GRAMMARS = (".ebnf", ".gbnf", ".lark", ".regex")


class Checker:
    def __init__(self, client: mc.Client, args: argparse.Namespace) -> None:
        self.server, self._client, self._args = Server(args), client, args

    def file(self, path: str) -> Report:
        try:
            is_data = not classes.is_reference(path) and Path(path).suffix.lower() not in _GRAMMARS
            if is_data and (body := body_in(read_data(path))) is not None:
                return self.request(body)
            output = read_output(specs.from_file(path, self._args))
        except (CommandError, mc.UsageError) as error:
            return unreadable(str(error))
        except mc.GrammarError as error:
            return _refused([_problem(error, with_flags)])
        report = self._grammar(output.spec, self._args.backend, with_flags, walks=True)
        if output.adapter is not None and report.get("text", {}).get("accepted"):
            try:
                output.value(self._args.text)
            except mc.ValidationFailed as error:
                report["text"] = {"accepted": False, "violation": str(error)}
                report["status"] = "text_rejected"
        return report

    def request(self, body: Body, walks: bool = True) -> Report:
        """Random walks take far longer than a compile, and only estimate the forced share."""
        explain = partial(self.server.explain, body)
        try:
            spec, backend, warnings = self.server.read(body)
        except (mc.GrammarError, mc.UsageError) as error:
            return _refused([_problem(error, explain)])
        if spec is None:
            return {"status": "unconstrained", "warnings": warnings}
        report = self._grammar(spec, backend, explain, walks)
        return report | {"warnings": [*warnings, *report["warnings"]]}

    def _grammar(self, spec: mc.Spec, backend: str, explain: Explain, walks: bool) -> Report:
        found = [(*misspellings(piece), *losses(piece)) for piece in pieces(spec)]
        try:
            report = self._compiled(spec, backend, walks)
        except mc.GrammarError as error:
            errors = every_refusal(self._client, spec, backend, error)
            report = _refused([_problem(e, explain) | mistakes.place_of(e, spec) for e in errors])
        return report | {"warnings": [str(problem) for some in found for problem in some]}

    def _compiled(self, spec: mc.Spec, backend: str, walks: bool) -> Report:
        client, text, began = self._client, self._args.text, time.perf_counter()
        grammar = client.compile(spec, backend)
        report: Report = {
            "status": "ok",
            "id": about(grammar.id)["grammar"],
            "backend": grammar.backend,
            "exact": grammar.exact,
            "unenforced": [_problem(gap, str) for gap in grammar.unenforced],
            "compile_seconds": time.perf_counter() - began,
            "forced_unit": "tokens" if self._args.tokenizer else "bytes",
        }
        if text is not None:
            report["text"] = traced = trace(client, grammar, text)
            if traced["accepted"]:
                return report | {"forced_share": traced.pop("forced_share")}
            report["status"] = "text_rejected"
            traced["accepted_with"] = flags_that_accept(client, spec, backend, text)
        if walks:
            walker = Walker(client)
            made = [walker.walk(grammar, seed, limit=300) for seed in range(_WALKS)]
            tokens = max(1, sum(walk.tokens for walk in made))
            report["forced_share"] = sum(walk.forced for walk in made) / tokens
        return report


def unreadable(message: str) -> Report:
    return {"status": "unreadable", "error": {"message": message}}


def has_warnings(report: Report) -> bool:
    """What best effort passes over counts too: a tool may be left out, or part of its schema."""
    return bool(
        report.get("warnings")
        or any(problem.get("passed_over") for problem in report.get("unenforced", ()))
        or any(map(has_warnings, report.get("schemas", ())))
    )


def _refused(problems: list[Report]) -> Report:
    return {"status": "refused", "error": problems[0], "refusals": problems, "warnings": []}


def _problem(error: Exception, explain: Explain) -> Report:
    fields = {name: getattr(error, name, None) for name in ("pointer", "keyword", "tool")}
    if isinstance(error, mc.GrammarError) and error._cause == PASSED_OVER:
        return {"message": error._fact, **fields, "passed_over": True}
    return {"message": explain(error), **fields}


def lines(title: str, report: Report, text: str | None) -> Iterator[tuple[str, str]]:
    """Each with its style. `text` is the one that was followed."""
    if "error" in report:
        for problem in report.get("refusals", [report["error"]]):
            yield f"{title}: {report['status']}: {problem['message']}", "red"
            yield from ((line, "") for line in problem.get("excerpt", ()))
    elif report["status"] == "unconstrained":
        yield f"{title}: the request constrains nothing", ""
    else:
        share = report.get("forced_share")
        yield (
            f"{title}: {'exact' if report['exact'] else 'not exact'}, "
            f"{report['backend']}, grammar {report['id']}, "
            f"compiled in {1000 * report['compile_seconds']:.0f} ms"
            + ("" if share is None else f", {share:.0%} of {report['forced_unit']} forced"),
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
