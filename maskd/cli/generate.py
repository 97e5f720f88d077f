"""Generate one constrained output with a Hugging Face model."""

from __future__ import annotations

import argparse
import codecs
import contextlib
import os
import sys
from typing import TYPE_CHECKING

from maskd import private_daemon
from maskd.cli import models, specs
from maskd.cli.errors import CommandError, positive_float, positive_int
from maskd.cli.files import read_data, read_text

if TYPE_CHECKING:
    import maskd_client as mc

_HIGHLIGHT, _PLAIN = "\x1b[1;36m", "\x1b[0m"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The output alone goes to stdout. The exit status is 0 only if it is complete."
    parser.add_argument("prompt", metavar="PROMPT", help="the prompt, or - to read it from stdin")
    parser.add_argument("--model", required=True, metavar="NAME", help="a hub name or a folder")
    kind = parser.add_argument_group("grammar").add_mutually_exclusive_group(required=True)
    kind.add_argument("--schema", metavar="FILE", help="a JSON Schema or a response_format")
    kind.add_argument("--tools", metavar="FILE", help="a tool list, or a request that has one")
    kind.add_argument("--json", action="store_true", help="any JSON value")
    kind.add_argument("--regex", metavar="PATTERN", help="a regular expression")
    kind.add_argument("--choice", action="append", metavar="TEXT", help="one option; repeatable")
    kind.add_argument("--ebnf", metavar="FILE", help="a grammar in xgrammar's EBNF")
    kind.add_argument("--lark", metavar="FILE", help="a Lark grammar")
    kind.add_argument("--structural-tag", metavar="FILE", help="an xgrammar structural tag")
    add = parser.add_argument
    add("--target", metavar="ADDRESS", help="a running daemon (default: start a private one)")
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
    specs.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    import maskd_client as mc

    spec = _read_spec(args)
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    with contextlib.ExitStack() as stack:
        # The daemon starts first, so that it warms up while the model loads.
        target = args.target or stack.enter_context(private_daemon())
        tokenizer, model = models.load_tokenizer(args.model), models.load_model(args.model)
        stop_tokens = {
            *_listed(tokenizer.eos_token_id),
            *_listed(model.generation_config.eos_token_id),
        }
        width = models.logits_width(model)
        client = stack.enter_context(mc.connect(target, tokenizer, width, stop_tokens))

        grammar = client.compile(spec, args.backend)
        for problem in grammar.unenforced:
            print(f"checked at the end: {problem}", file=sys.stderr)

        import transformers

        from maskd_client.engines.transformers import generate

        if args.seed is not None:
            transformers.set_seed(args.seed % 2**32)
        options = {"do_sample": args.temperature is not None}
        options |= {"temperature": args.temperature} if args.temperature else {}
        options |= {"max_new_tokens": args.max_tokens} if args.max_tokens else {}
        ids = models.encode_prompt(tokenizer, prompt, chat=not args.raw)
        printer = _Printer(client.vocabulary, stop_tokens, _wants_color(args.color))
        [result] = generate(client, model, [ids], grammar, on_tokens=printer.show, **options)
    print()

    if result.error is not None:
        raise result.error
    count, passes = len(result.tokens), result.forward_passes
    if result.finish_reason != "stop":
        raise CommandError(f"the output is incomplete after {count} tokens; raise --max-tokens")
    forced = printer.paint(f"{result.forced_tokens} forced")
    summary = f"{count} tokens, {forced}: {passes} forward passes, {count - passes} saved"
    print(summary, file=sys.stderr)


class _Printer:
    def __init__(self, vocabulary: mc.Vocabulary, stop_tokens: set[int], color: bool) -> None:
        self._vocabulary, self._stop_tokens, self._color = vocabulary, stop_tokens, color
        # A character may be split across tokens.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def paint(self, text: str) -> str:
        return f"{_HIGHLIGHT}{text}{_PLAIN}" if self._color else text

    def show(self, _: int, tokens: list[int], forced: bool) -> None:
        shown = [token for token in tokens if token not in self._stop_tokens]
        text = self._decoder.decode(self._vocabulary.decode(shown))
        print(self.paint(text) if forced else text, end="", flush=True)


def _wants_color(choice: str) -> bool:
    if choice == "auto":
        return sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return choice == "always"


def _listed(tokens: int | list[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else tokens or []


def _read_spec(args: argparse.Namespace) -> mc.Spec:
    import maskd_client as mc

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
