"""Running the rows that the output file has no result for, and summing up."""

import argparse
import contextlib
import hashlib
import os
from collections import Counter

import maskd_client as mc
from maskd._api.models import set_seed
from maskd._api.outputs import Output
from maskd._api.progress import counting
from maskd._api.runner import BATCH_SIZE, MAX_TOKENS, Result, Runner, decoding
from maskd.cli import models, specs
from maskd.cli.batch.formats import format_for
from maskd.cli.batch.items import Item, prompt_of, read_items
from maskd.cli.batch.results import Results
from maskd.cli.batch.rows import read_input
from maskd.cli.batch.template import Template
from maskd.cli.console import tell
from maskd.cli.errors import CommandError, with_flags
from maskd_client._api.specs import to_message
from maskd_client.engines._local.prompts import hugging_face_encoder

_MAX_LISTED = 10


def run(
    args: argparse.Namespace, output: Output, prompt: str | None, reasoning: mc.Reasoning | None
) -> int:
    """The exit status."""
    spec, template = output.spec, None if prompt is None else Template(prompt)
    closed = spec.schema if isinstance(spec, mc.JsonSchema) and not spec.extra_properties else None
    form = format_for(args.output, closed)
    text = read_input(args.input, args.encoding)
    items = read_items(args.input, text, template, args.id_column, _job(args, spec))
    if os.path.exists(args.output) and os.path.samefile(args.input, args.output):
        raise CommandError("--output is the input file")

    with contextlib.closing(Results(args.output, form, items)) as results:
        batch = _Batch(args, results, len(items), [item for item in items if not results.has(item)])
        try:
            batch.run(output, template, reasoning)
        except KeyboardInterrupt:
            tell(f"interrupted; the same command goes on from what {args.output} holds")
            raise
        results.tidy()
    batch.summarize()
    return int(bool(batch.failures))


def _job(args: argparse.Namespace, spec: mc.Spec) -> str:
    """What a result depends on.

    Limits and sampling are left out, so that a rerun may change them for the rows that failed.
    """
    grammar = to_message(spec, "auto", False).SerializeToString(deterministic=True)
    digest = hashlib.sha256(grammar).hexdigest()
    return f"{os.path.normpath(args.model)} {args.raw} {args.reason_until!r} {digest}"


class _Batch:
    def __init__(
        self, args: argparse.Namespace, results: Results, total: int, left: list[Item]
    ) -> None:
        self._args, self._results, self._total, self._left = args, results, total, left
        self._counts = Counter[str]()
        self.failures: dict[int, str] = {}

    def run(
        self, output: Output, template: Template | None, reasoning: mc.Reasoning | None
    ) -> None:
        args, good = self._args, [item for item in self._left if not item.fault]
        bad = {item.line: item.fault for item in self._left if item.fault}
        if not good:
            self._begin()
            return
        # Bad rows are listed before the run too, since it may take hours.
        self._list(bad)
        with models.connected(args) as (client, model, tokenizer):
            grammar = specs.compile_for_generation(client, output.spec, args)
            encoder = hugging_face_encoder(tokenizer)
            set_seed(args.seed)
            self._begin()

            def encode(item: Item) -> list[int]:
                return encoder.ids(prompt_of(item.cells, template, encoder.as_text), args.raw)

            with counting(self._total, self._total - len(good)) as count:

                def keep(index: int, result: Result) -> None:
                    self._keep(good[index], result)
                    count(result.error is not None)

                size, limit = args.batch_size or BATCH_SIZE, args.max_tokens or MAX_TOKENS
                options = decoding(args.temperature) | {"steer": args.steer, "reasoning": reasoning}
                Runner(
                    client, model, grammar, encode, output.plain, size, limit, options, keep
                ).run(good)

    def summarize(self) -> None:
        self._list(self.failures)
        counts, failed = self._counts, len(self.failures)
        parts = [f"{len(self._left) - failed} done", f"{failed} failed"]
        if earlier := self._total - len(self._left):
            parts.append(f"{earlier} kept from an earlier run")
        if counts["steered"]:
            parts.append(f"{counts['steered']} steered to fit --max-tokens")
        tell(f"{self._total} rows in {self._args.output}: {', '.join(parts)}")
        if tokens := counts["tokens"]:
            tell(
                f"{tokens} tokens, {counts['forced']} forced: {counts['passes']} forward passes, "
                f"{tokens - counts['passes']} saved"
            )

    def _begin(self) -> None:
        self._results.tidy()
        for item in self._left:
            if item.fault:
                self._fail(item, item.fault)

    def _keep(self, item: Item, result: Result) -> None:
        if isinstance(result.error, mc.DaemonUnavailable):
            raise CommandError(f"{result.error}; the same command goes on from here")
        self._counts.update(
            tokens=len(result.tokens),
            forced=result.forced_tokens,
            passes=result.forward_passes,
            steered=int(result.steered),
        )
        if result.error is None:
            self._results.add(item, result.value, None)
        else:
            self._fail(item, with_flags(result.error))

    def _fail(self, item: Item, reason: str) -> None:
        self.failures[item.line] = reason
        self._results.add(item, None, f"line {item.line}: {reason}")

    def _list(self, reasons: dict[int, str]) -> None:
        for line in sorted(reasons)[:_MAX_LISTED]:
            tell(f"{self._args.input}, line {line}: {reasons[line]}")
        if len(reasons) > _MAX_LISTED:
            tell(f"and {len(reasons) - _MAX_LISTED} more, each with its error in the output")
