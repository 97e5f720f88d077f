"""Running the rows that the output file has no result for, and summing up."""

import argparse
import contextlib
import os
from collections import Counter, defaultdict
from typing import Any

import pydantic

import maskd_client as mc
from maskd._api import runner
from maskd._api.outputs import Output
from maskd._api.progress import counting
from maskd._api.result import Result
from maskd._api.settings import Settings
from maskd.cli.batch import exact, fingerprints
from maskd.cli.batch.fingerprints import Fingerprint, Job
from maskd.cli.batch.formats import CHOICES, CONFIDENCE, STEERED, format_for
from maskd.cli.batch.items import Items
from maskd.cli.batch.results import Results
from maskd.cli.batch.resuming import Change, Rerun
from maskd.cli.batch.tables import Layout
from maskd.cli.batch.template import Template
from maskd.cli.batch.validators import Validators
from maskd.cli.console import tell
from maskd.cli.errors import CommandError, with_flags
from maskd.cli.sources import Source, source_for

_MAX_LISTED = 10


def run(args: argparse.Namespace, output: Output, settings: Settings, prompt: str | None) -> int:
    """The exit status."""
    template = None if prompt is None else Template(prompt)
    form = format_for(args.output, _schema_of_values(output))
    validators, layout = Validators(output, form.as_stored), Layout(args.header_line, args.quotes)
    with contextlib.ExitStack() as stack:
        items = Items(args.input, template, args.id_column, args.encoding, layout)
        stack.callback(items.close)
        if os.path.exists(args.output) and os.path.samefile(args.input, args.output):
            raise CommandError("--output is the input file")
        for remark in items.remarks():
            tell(remark)
        results = stack.enter_context(contextlib.closing(Results(args.output, form, items.all)))
        source = stack.enter_context(source_for(args))
        asked = [prompt, args.raw, args.reason_until, sorted(settings.template_variables.items())]
        job = Job(
            fingerprints.of_model(source),
            fingerprints.digest(asked),
            fingerprints.of_grammar(output),
        )
        rerun = Rerun(items, results, job, validators, settings.max_tokens, settings.confidence)
        batch = _Batch(rerun, rerun.plan(may_drop=args.replace), output, settings)
        try:
            batch.run(source)
        except KeyboardInterrupt:
            tell(f"interrupted; the same command goes on from what {args.output} holds")
            raise
    batch.summarize()
    return int(bool(batch.failures))


def _schema_of_values(output: Output) -> Any:
    """As far as it is known."""
    if output.adapter is not None:
        with contextlib.suppress(pydantic.PydanticUserError):
            schema = output.adapter.json_schema(mode="serialization")
            # A type that holds itself is one of its own definitions.
            name = schema.get("$ref", "").removeprefix("#/$defs/")
            return schema["$defs"][name] | {"$defs": schema["$defs"]} if name else schema
    elif isinstance(output.spec, mc.JsonSchema) and not output.spec.extra_properties:
        return output.schema
    return True


class _Batch:
    def __init__(
        self, rerun: Rerun, changes: dict[int, Change], output: Output, settings: Settings
    ) -> None:
        self._rerun, self._changes, self._output, self._settings = rerun, changes, output, settings
        self._items, self._results = rerun.items.all, rerun.results
        self._left = {n for n, old in enumerate(self._results.placed) if not old or n in changes}
        self._counts = Counter[str]()
        self.failures: dict[int, str] = {}

    def run(self, source: Source) -> None:
        bad = {n: self._items[n].fault for n in sorted(self._left) if self._items[n].fault}
        self._tell_changes()
        with contextlib.ExitStack() as stack:
            model = None
            if len(bad) < len(self._left):
                # Bad rows are listed before the run too, since it may take hours.
                self._list(bad)
                model = stack.enter_context(source.model(self._output, self._settings))
            # Only now that the run can start does the file change.
            rated = [CONFIDENCE, CHOICES] * self._settings.confidence
            extras = rated + [STEERED] * self._settings.steer
            # A server may steer unasked.
            self._results.tidy([*extras, STEERED] if source.is_remote else extras)
            stack.callback(self._results.tidy, extras)
            for index, fault in bad.items():
                self._fail(index, fault)
            if model is not None:
                self._generate(model, self._left - bad.keys())

    def summarize(self) -> None:
        self._list(self.failures)
        counts, failed, total = self._counts, len(self.failures), len(self._items)
        parts = [f"{len(self._left) - failed} done", f"{failed} failed"]
        if earlier := total - len(self._left):
            parts.append(f"{earlier} kept from an earlier run")
        if steered := sum(STEERED in each.extras for each in self._results.placed if each):
            parts.append(f"{steered} steered to fit --max-tokens")
        if counts["retried"]:
            parts.append(f"{counts['retried']} asked again")
        tell(f"{total} rows in {self._results.name}: {', '.join(parts)}")
        if passes := counts["passes"]:
            tell(
                f"{counts['tokens']} tokens, {counts['forced']} forced: {passes} forward passes, "
                f"{counts['tokens'] - passes} saved"
            )

    def _generate(self, model: runner.Model, wanted: set[int]) -> None:
        prompts = enumerate(self._rerun.items.prompts(model.as_text))
        with counting(len(self._items), len(self._items) - len(wanted)) as count:

            def keep(index: int, result: Result) -> None:
                self._keep(index, result)
                count(index in self.failures)

            left = (each for each in prompts if each[0] in wanted)
            runner.run(model, self._output, self._settings, left, keep)

    def _keep(self, index: int, result: Result) -> None:
        if isinstance(result.error, mc.DaemonUnavailable):
            raise CommandError(f"{result.error}; the same command goes on from here")
        self._counts.update(
            tokens=len(result.tokens),
            forced=result.forced_tokens,
            passes=result.forward_passes,
            retried=int(result.attempts > 1),
        )
        try:
            if result.error is not None:
                raise result.error
            value = exact.loads(self._output.as_json(result.text, result.value))
            mark = self._rerun.validators.mark(result.text, value)
            extras: dict[str, Any] = {STEERED: True} if result.steered else {}
            if result.confidence is not None:
                extras |= self._ratings(result, value if mark else None)
            self._add(index, {"value": value, "error": None, **extras}, mark)
        except mc.MaskdError as error:
            self._fail(index, with_flags(error), is_passing=isinstance(error, mc.DaemonError))

    def _ratings(self, result: Result, changed: Any) -> dict[str, Any]:
        """If validators have changed the value, a path must not give away a key that they hid."""
        shares = result.confidence or {}
        if changed is not None:
            known = exact.dumps([self._output.schema, changed])
            shares = {path: p for path, p in shares.items() if _has_only_keys_of(known, path)}
        choices = {path: each for path, each in (result.choices or {}).items() if path in shares}
        return {CONFIDENCE: _rounded(shares), CHOICES: {k: _rounded(v) for k, v in choices.items()}}

    def _fail(self, index: int, reason: str, is_passing: bool = False) -> None:
        if index in self._changes and (is_passing or self._changes[index].is_still_good):
            self.failures[index] = f"{reason}; its earlier result stays"
            return
        self.failures[index] = reason
        self._add(index, {"value": None, "error": f"line {self._items[index].line}: {reason}"})

    def _add(self, index: int, fields: dict[str, Any], mark: str = "") -> None:
        item, limit = self._items[index], self._settings.max_tokens * (STEERED in fields)
        stamp = Fingerprint(item.digest, self._rerun.job, limit, mark)
        self._results.add(index, {"id": item.id, **fields, "fingerprint": str(stamp)})

    def _tell_changes(self) -> None:
        lines = defaultdict[Change, list[int]](list)
        for index, change in self._changes.items():
            lines[change].append(self._items[index].line)
        for change, own in lines.items():
            more = f" and {len(own) - 1} more" if own[1:] else ""
            tell(f"{self._rerun.items.path}, line {own[0]}{more}: done again, since {change.value}")

    def _list(self, reasons: dict[int, str]) -> None:
        for index in sorted(reasons)[:_MAX_LISTED]:
            tell(f"{self._rerun.items.path}, line {self._items[index].line}: {reasons[index]}")
        if len(reasons) > _MAX_LISTED:
            tell(f"and {len(reasons) - _MAX_LISTED} more")


def _has_only_keys_of(text: str, path: str) -> bool:
    keys = [key for key in path.split(".") if key and not (key.isdecimal() and len(key) < 4)]
    return all(f"{exact.dumps(key)}:" in text for key in keys)


def _rounded(shares: dict[Any, float]) -> dict[str, float]:
    return {k if isinstance(k, str) else exact.dumps(k): round(v, 4) for k, v in shares.items()}
