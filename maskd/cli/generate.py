"""Generate with a Hugging Face model: one constrained output, or one for each row of a file."""

from __future__ import annotations

import argparse
import itertools
import sys
from typing import TYPE_CHECKING, Any

from maskd.cli import models, specs
from maskd.cli.errors import CommandError, positive_float, positive_int, text_encoding, whole_number
from maskd.cli.files import read_data, read_text
from maskd.cli.printing import Printer, wants_color

if TYPE_CHECKING:
    import maskd_client as mc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The output alone goes to stdout. The exit status is 0 only if it is complete."
    parser.add_argument(
        "prompt",
        nargs="?",
        metavar="PROMPT",
        help="the prompt, or - to read it from stdin; with --input, {name} stands for a column",
    )
    models.add_arguments(parser)
    kind = parser.add_argument_group("grammar").add_mutually_exclusive_group(required=True)
    kind.add_argument(
        "--schema", metavar="FILE", help="a JSON Schema, a response_format or module:Class"
    )
    kind.add_argument("--tools", metavar="FILE", help="a tool list, or a request that has one")
    kind.add_argument("--json", action="store_true", help="any JSON value")
    kind.add_argument("--regex", metavar="PATTERN", help="a regular expression")
    kind.add_argument("--choice", action="append", metavar="TEXT", help="one option; repeatable")
    kind.add_argument("--ebnf", metavar="FILE", help="a grammar in GBNF or xgrammar's EBNF")
    kind.add_argument("--lark", metavar="FILE", help="a Lark grammar")
    kind.add_argument("--structural-tag", metavar="FILE", help="an xgrammar structural tag")
    kind.add_argument("--grammar", metavar="FILE", help="any file that `maskd check` takes")
    add = parser.add_argument_group("a file at a time").add_argument
    add("--input", metavar="FILE", help="rows in JSON Lines or CSV")
    add("--output", metavar="FILE", help="results, as .jsonl or .csv; a rerun resumes it")
    add("--id-column", metavar="NAME", help="the column to carry through (id, or the row's number)")
    add("--encoding", type=text_encoding, metavar="NAME", help="the input's, if it is not Unicode")
    add("--batch-size", type=positive_int, metavar="N", help="rows at a time (16)")
    add = parser.add_argument
    add("--max-tokens", type=positive_int, metavar="N", help="most tokens to generate (1024)")
    add("--temperature", type=positive_float, metavar="T", help="sample (default: greedy)")
    add("--seed", type=int, metavar="N", help="make sampling repeatable")
    add("--raw", action="store_true", help="do not apply the model's chat template")
    add(
        "--color",
        choices=["auto", "always", "never"],
        default="auto",
        help="highlight forced tokens (auto: on a terminal)",
    )
    add = parser.add_argument_group("quality").add_argument
    add("--reason-until", metavar="TEXT", help="leave the output free until this marker")
    add("--thinking-tokens", type=whole_number, metavar="N", help="force the marker after N tokens")
    add("--steer", action="store_true", help="complete the output within --max-tokens")
    add("--explain", action="store_true", help="show where the grammar overruled the model")
    add("--sampler", choices=["cars", "asap"], help="sample without the masks' distortion")
    add("--samples", type=positive_int, metavar="N", help="with --sampler: N outputs (1)")
    specs.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    import maskd_client as mc
    from maskd._api.outputs import read_output

    _check_flags(args)
    output, reasoning = read_output(_read_spec(args)), None
    if args.reason_until is not None:
        reasoning = mc.Reasoning(args.reason_until, args.thinking_tokens)
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    if args.input is not None:
        from maskd.cli.batch.run import run as run_batch

        return run_batch(args, output, prompt, reasoning)
    with models.connected(args) as (client, model, tokenizer):
        grammar = specs.compile_for_generation(client, output.spec, args)
        ids = models.encode_prompt(tokenizer, prompt, chat=not args.raw)
        (_sample if args.sampler else _generate)(args, client, model, ids, grammar, reasoning)
    return 0


def _check_flags(args: argparse.Namespace) -> None:
    if args.thinking_tokens is not None and args.reason_until is None:
        raise CommandError("--thinking-tokens goes with --reason-until")
    if (args.samples and not args.sampler) or (args.sampler and args.explain):
        raise CommandError("--samples goes with --sampler, and --explain does not")
    if (args.input is None) != (args.output is None):
        raise CommandError("--input and --output go together")
    if args.input is not None and (args.sampler or args.explain):
        raise CommandError("--sampler and --explain take one prompt, not --input")
    if args.input is None and (args.id_column or args.batch_size or args.encoding):
        raise CommandError("--id-column, --encoding and --batch-size go with --input")
    if args.input is None and args.prompt is None:
        raise CommandError("give a prompt, or --input and --output")


def _generate(
    args: argparse.Namespace,
    client: mc.Client,
    model: Any,
    prompt: list[int],
    grammar: mc.Grammar,
    reasoning: mc.Reasoning | None,
) -> None:
    from maskd._api.models import set_seed
    from maskd_client.engines.transformers import generate

    set_seed(args.seed)
    printer = Printer(client, reasoning, wants_color(args.color))
    [result] = generate(
        client,
        model,
        [prompt],
        grammar,
        reasoning=reasoning,
        steer=args.steer,
        pressure=args.explain,
        on_tokens=None if args.explain else printer.stream,
        do_sample=args.temperature is not None,
        **_given(temperature=args.temperature, max_new_tokens=args.max_tokens),
    )
    if args.explain:
        printer.explain(result)
    else:
        print(flush=True)
    if result.error is not None:
        raise result.error
    if result.steered:
        print("the output is complete, but was steered to fit --max-tokens", file=sys.stderr)
    elif result.finish_reason != "stop":
        raise CommandError(
            f"the output is incomplete after {len(result.tokens)} tokens; "
            "raise --max-tokens, or pass --steer"
        )
    printer.summarize(result)


def _sample(
    args: argparse.Namespace,
    client: mc.Client,
    model: Any,
    prompt: list[int],
    grammar: mc.Grammar,
    reasoning: mc.Reasoning | None,
) -> None:
    from maskd_client.engines.transformers import sample

    seed = None if args.seed is None else args.seed % 2**32
    options = _given(temperature=args.temperature, max_tokens=args.max_tokens, seed=seed)
    results = sample(
        client, model, prompt, grammar, method=args.sampler, reasoning=reasoning, **options
    )
    passes = 0
    for result in itertools.islice(results, args.samples or 1):
        Printer(client, reasoning, color=False).stream(0, result.tokens, forced=False)
        print(flush=True)
        passes += result.forward_passes
    print(f"{passes} forward passes", file=sys.stderr)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _read_spec(args: argparse.Namespace) -> mc.Spec:
    import maskd_client as mc

    if args.grammar is not None:
        return specs.from_file(args.grammar, args)
    if args.schema is not None or args.tools is not None:
        spec = specs.from_file(args.schema or args.tools, args)
        if isinstance(spec, mc.Tools) != (args.tools is not None):
            raise CommandError("give a tool list with --tools, and a schema with --schema")
        return spec
    if args.structural_tag is not None:
        return mc.StructuralTag(read_data(args.structural_tag), **specs.schema_options(args))
    if specs.schema_options(args) or args.tool_format:
        raise CommandError("those options go with --schema, --tools or --structural-tag")
    if args.regex is not None:
        return mc.Regex(args.regex)
    if args.choice is not None:
        return mc.Choice(args.choice)
    if args.ebnf is not None:
        return mc.Ebnf(read_text(args.ebnf))
    if args.lark is not None:
        return mc.Lark(read_text(args.lark))
    return mc.Json()
