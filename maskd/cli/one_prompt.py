"""`maskd generate PROMPT`."""

import argparse
import dataclasses
import itertools
import sys
from typing import Any

from maskd._api import runner
from maskd._api.outputs import Output
from maskd._api.result import Result
from maskd._api.settings import Settings
from maskd.cli.batch.exact import as_text
from maskd.cli.console import inert, show, table, tell
from maskd.cli.errors import CommandError
from maskd.cli.printing import Printer, wants_color
from maskd.cli.sources import source_for


def run(args: argparse.Namespace, output: Output, settings: Settings, prompt: str) -> None:
    if not prompt.strip():
        raise CommandError("the prompt is empty")
    with source_for(args) as source, source.model(output, settings) as model:
        if args.sampler:
            _sample(args, model, output, prompt)
        elif source.is_remote:
            _finish(_result(model, output, settings, prompt), output, is_shown=False)
        else:
            _generate(args, model, output, prompt)


def _generate(args: argparse.Namespace, model: Any, output: Output, prompt: str) -> None:
    settings = model.settings
    # A type's validators may change the text, and a retry replaces it.
    is_final = output.adapter is None and not settings.retries
    reasoning, color = settings.others.get("reasoning"), wants_color(args.color)
    printer, streams = (
        Printer(model.client, reasoning, color, is_final),
        is_final and not args.explain,
    )
    watching = {"pressure": args.explain, "on_tokens": printer.stream if streams else None}
    model.settings = dataclasses.replace(settings, others=settings.others | watching)
    result = _result(model, output, settings, prompt)
    if args.explain:
        printer.explain(result)
    elif streams:
        print(flush=True)
    _finish(result, output, is_shown=is_final)
    printer.summarize(result)


def _result(model: runner.Model, output: Output, settings: Settings, prompt: str) -> Result:
    results: list[Result] = []
    runner.run(model, output, settings, [(0, prompt)], lambda _, result: results.append(result))
    return results[0]


def _finish(result: Result, output: Output, is_shown: bool) -> None:
    if result.error is not None:
        raise result.error
    if not is_shown:
        if result.reasoning:
            tell(result.reasoning)
        _print(output, result.text, result.value)
    if result.steered:
        tell("the output is complete, but was steered to fit --max-tokens")
    if result.confidence is not None:
        rows = []
        for path, share in result.confidence.items():
            options = (result.choices or {}).get(path, {}).items()
            listed = ", ".join(
                f"{as_text(o) or 'null'} {p:.2f}" for o, p in itertools.islice(options, 5)
            )
            rows.append([inert(path or "the value"), f"{share:.2f}", inert(listed)])
        show(table(["field", "confidence", "choices"], rows, left=3), stderr=True)


def _print(output: Output, text: str, value: Any) -> None:
    text = output.as_json(text, value) if output.adapter else text
    print(inert(text) if sys.stdout.isatty() else text, flush=True)


def _sample(args: argparse.Namespace, model: Any, output: Output, prompt: str) -> None:
    from maskd_client.engines.transformers import sample

    seed, passes = None if args.seed is None else args.seed % 2**32, 0
    given = {"temperature": args.temperature, "max_tokens": args.max_tokens, "seed": seed}
    options = {name: value for name, value in given.items() if value is not None}
    ids, reasoning = model.encoder.ids(prompt, args.raw), model.settings.others.get("reasoning")
    results = sample(
        model.client,
        model.model,
        ids,
        model.grammar,
        method=args.sampler,
        reasoning=reasoning,
        **options,
    )
    for result in itertools.islice(results, args.samples or 1):
        if result.reasoning:
            tell(result.reasoning)
        _print(output, result.text, output.value(result.text))
        passes += result.forward_passes
    tell(f"{passes} forward passes")
