"""Measure what a constraint does to a model's accuracy on your tasks."""

from __future__ import annotations

import argparse
import functools
import json
import sys
from typing import TYPE_CHECKING, Any

from maskd.cli import classes, models, specs
from maskd.cli.console import show, table
from maskd.cli.errors import CommandError, positive_int, whole_number
from maskd.cli.files import read_data, read_text

if TYPE_CHECKING:
    import maskd_client as mc
    from maskd._api.outputs import Output
    from maskd.eval.quality import Outcome
    from maskd.eval.tasks import Task

_HEADER = "mode,accuracy,95% interval,valid,truncated,removed mass,passes,seconds"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        'Each line of FILE is like {"prompt": "...", "expected": JSON, "schema": {...}}. '
        'Tasks with the same "group" are also reported apart.'
    )
    add = parser.add_argument
    add("tasks", metavar="FILE", help="tasks in JSON Lines")
    models.add_arguments(parser)
    add("--schema", metavar="FILE", help="a JSON Schema or module:Class, for tasks with none")
    add("--max-tokens", type=positive_int, default=256, metavar="N", help="per output (256)")
    add("--steer", action="store_true", help="complete constrained outputs within --max-tokens")
    add("--reason-until", default="Answer:", metavar="TEXT", help="the marker (%(default)r)")
    add("--thinking-tokens", type=whole_number, metavar="N", help="force it after N (half of all)")
    add("--batch", type=positive_int, default=16, metavar="N", help="tasks at a time (16)")
    add("--json", action="store_true", help="print the figures and every output as JSON")
    specs.add_arguments(parser, tools=False)


def run(args: argparse.Namespace) -> None:
    import maskd_client as mc
    from maskd.eval import tasks as task_files

    output = _read_type(args.schema)
    try:
        schema = output.schema if output else args.schema and read_data(args.schema)
        tasks = task_files.parse(read_text(args.tasks), schema)
    except ValueError as error:
        raise CommandError(f"{args.tasks}: {error}") from None
    thinking = args.max_tokens // 2 if args.thinking_tokens is None else args.thinking_tokens
    reasoning = mc.Reasoning(args.reason_until, thinking)
    with models.connected(args) as (client, model, tokenizer):
        from maskd.eval import quality

        grammars = [_compile(client, task, args) for task in tasks]
        encode = functools.partial(models.encode_prompt, tokenizer)
        runner = quality.Runner(client, model, encode, args.max_tokens, args.steer, reasoning)
        outcomes: dict[str, list[quality.Outcome]] = {mode: [] for mode in quality.MODES}
        for mode, done in outcomes.items():
            while len(done) < len(tasks):
                batch = slice(len(done), len(done) + args.batch)
                ended = runner.run(mode, tasks[batch], grammars[batch])
                for task, outcome in zip(tasks[batch], ended, strict=True):
                    done.append(_validated(outcome, output if task.schema is schema else None))
                print(f"{mode}: {len(done)} of {len(tasks)}", file=sys.stderr)

    def figures(group: str | None) -> dict[str, Any]:
        rows = [row for row, task in enumerate(tasks) if group in (None, task.group)]
        return {mode: quality.summarize([done[n] for n in rows]) for mode, done in outcomes.items()}

    groups = {name: figures(name) for name in dict.fromkeys(task.group for task in tasks) if name}
    if args.json:
        outputs = {mode: [outcome._asdict() for outcome in done] for mode, done in outcomes.items()}
        print(json.dumps({"modes": figures(None), "groups": groups, "outputs": outputs}, indent=2))
    else:
        _show("all", figures(None))
        for name, modes in groups.items():
            print()
            _show(name, modes)


def _read_type(name: str | None) -> Output | None:
    from maskd._api.outputs import as_spec, read_output

    return read_output(as_spec(classes.load(name))) if name and classes.is_reference(name) else None


def _validated(outcome: Outcome, output: Output | None) -> Outcome:
    """An output that a type's own validators reject is neither valid nor correct."""
    import maskd_client as mc

    try:
        if output is not None and outcome.valid:
            output.value(outcome.text)
    except mc.ValidationFailed:
        return outcome._replace(valid=False, correct=False)
    return outcome


def _compile(client: mc.Client, task: Task, args: argparse.Namespace) -> mc.Grammar:
    import maskd_client as mc
    from maskd._api.models import TENANT
    from maskd.eval.tasks import check_expected

    try:
        spec = mc.JsonSchema(task.schema, **specs.schema_options(args))
        grammar = client.compile(spec, args.backend, steerable=args.steer, tenant=TENANT)
        check_expected(task)
    except ValueError as error:
        raise CommandError(f"{args.tasks}: line {task.line}: {error}") from None
    return grammar


def _show(name: str, modes: dict[str, Any]) -> None:
    rows = []
    for mode, row in modes.items():
        low, high = row["interval"]
        rows.append(
            [
                mode,
                f"{row['accuracy']:.0%}",
                f"{low:.0%} to {high:.0%}",
                f"{row['valid']:.0%}",
                f"{row['truncated']:.0%}",
                f"{row['removed_mass']:.2f}",
                f"{row['forward_passes']:.1f}",
                f"{row['seconds']:.2f}",
            ]
        )
    show(f"{name}: {row['tasks']} tasks", table(_HEADER.split(","), rows))
