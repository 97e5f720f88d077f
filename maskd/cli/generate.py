"""Generate one constrained output, or one for each row of a file, with a model or a server."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from typing import TYPE_CHECKING, Any

from maskd.cli import models, specs
from maskd.cli.errors import CommandError, positive_float, positive_int, text_encoding, whole_number
from maskd.cli.files import read_data, read_text

if TYPE_CHECKING:
    import maskd_client as mc
    from maskd._api.settings import Settings

_WITH_INPUT = ("id_column", "encoding", "header_line", "quotes", "replace", "batch_size")
_NOT_WITH_A_SERVER = ("dtype", "device", "reason_until", "explain", "sampler")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The output alone goes to stdout. The exit status is 0 only if it is complete."
    parser.add_argument(
        "prompt",
        nargs="?",
        metavar="PROMPT",
        help="the prompt, or - to read it from stdin; with --input, {name} stands for a column",
    )
    models.add_arguments(parser, "a hub name, a folder, or a vLLM or SGLang server's URL")
    add = parser.add_argument
    add("--served-model", metavar="NAME", help="which of the server's models, if it has several")
    add("--enable-thinking", action=argparse.BooleanOptionalAction, help="for the chat template")
    add("--chat-template-kwargs", type=_json_object, metavar="JSON", help="its other options")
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
    add("--header-line", type=positive_int, metavar="N", help="where a CSV's header is")
    add("--quotes", choices=["csv", "text"], help="whether quotes enclose cells, or are plain text")
    add(
        "--replace", action="store_true", help="drop results that are for other rows or another job"
    )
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
    add("--retries", type=whole_number, metavar="N", help="ask again with a validator's message")
    add("--confidence", action="store_true", help="give the probability of each field and choice")
    add("--explain", action="store_true", help="show where the grammar overruled the model")
    add("--sampler", choices=["cars", "asap"], help="sample without the masks' distortion")
    add("--samples", type=positive_int, metavar="N", help="with --sampler: N outputs (1)")
    specs.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from maskd._api.outputs import read_output

    _check_flags(args)
    output, settings = read_output(_read_spec(args)), _settings(args)
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    if args.input is None:
        from maskd.cli.one_prompt import run as run_one

        run_one(args, output, settings, prompt)
        return 0
    from maskd.cli.batch.run import run as run_batch

    return run_batch(args, output, settings, prompt)


def _check_flags(args: argparse.Namespace) -> None:
    from maskd._api.models import is_url

    def refuse(names: tuple[str, ...], reason: str) -> None:
        for name in filter(vars(args).get, names):
            raise CommandError(f"--{name.replace('_', '-')} {reason}")

    if args.thinking_tokens is not None and args.reason_until is None:
        raise CommandError("--thinking-tokens goes with --reason-until")
    if args.sampler:
        refuse(("explain", "retries", "confidence"), "does not go with --sampler")
    else:
        refuse(("samples",), "goes with --sampler")
    if (args.input is None) != (args.output is None):
        raise CommandError("--input and --output go together")
    if args.input is not None and (args.sampler or args.explain):
        raise CommandError("--sampler and --explain take one prompt, not --input")
    if args.input is None:
        refuse(_WITH_INPUT, "and the other flags for a file go with --input")
    if args.input is None and args.prompt is None:
        raise CommandError("give a prompt, or --input and --output")
    if is_url(args.model):
        refuse(_NOT_WITH_A_SERVER, "needs the model itself, not a server")
    else:
        refuse(("served_model",), "goes with a server's URL as --model")


def _settings(args: argparse.Namespace) -> Settings:
    import maskd_client as mc
    from maskd._api.settings import NAMES, Settings

    given = {name: getattr(args, name) for name in NAMES if getattr(args, name) is not None}
    if args.reason_until is not None:
        given["others"] = {"reasoning": mc.Reasoning(args.reason_until, args.thinking_tokens)}
    return Settings(**given)


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")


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
