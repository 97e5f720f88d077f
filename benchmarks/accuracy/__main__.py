"""Accuracy on tasks with no mask, with stock xgrammar and with maskd's defaults, all greedy."""

import argparse
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import maskd_client as mc
from benchmarks.accuracy import bfcl, json_object, snips
from benchmarks.accuracy.decoding import Branch, decode
from benchmarks.accuracy.sides import Maskd, Output, Xgrammar
from benchmarks.accuracy.tasks import Task
from maskd.cli import models
from maskd.cli.console import tell
from maskd_client.engines.transformers._packed import can_pack

UNMASKED = "no mask"


def run(
    client: mc.Client, model: Any, tokenizer: Any, tasks: list[Task]
) -> dict[str, list[Output]]:
    sides: dict[str, Callable[[Task], Output]] = {
        UNMASKED: lambda _: Output(),
        "xgrammar": Xgrammar(tokenizer, model.config.vocab_size),
        "maskd": Maskd(client),
    }
    outputs: dict[str, list[Output]] = {name: [] for name in sides}

    def branches() -> Iterator[Branch]:
        for number, task in enumerate(tasks):
            if number % 50 == 0:
                tell(f"task {number + 1} of {len(tasks)}")
            tools = task.function and [{"type": "function", "function": task.function}]
            prompt = tokenizer.apply_chat_template(
                task.messages, tools=tools, add_generation_prompt=True, return_dict=False
            )
            for name, side in sides.items():
                outputs[name].append(side(task))
            yield Branch(prompt, task.max_tokens, [own[-1] for own in outputs.values()])

    decode(model, branches(), client.vocabulary.stop_tokens)
    return outputs


def _text(client: mc.Client, output: Output) -> str:
    tokens = [token for token in output.tokens if token not in client.vocabulary.stop_tokens]
    return client.vocabulary.decode(tokens).decode(errors="replace")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    models.add_arguments(parser)
    add("--snips", type=Path, metavar="FOLDER", help="holds utterances.jsonl")
    add("--bfcl", type=Path, metavar="FOLDER", help="holds simple_python{,_answers}.jsonl")
    add("--json-object", action="store_true", help="prompts for JSON, with no schema")
    add("--every", type=int, default=1, metavar="N", help="take only every Nth task")
    add("--outputs", default=os.devnull, metavar="FILE", help="for each task's texts")
    args = parser.parse_args(arguments)
    sets: dict[str, tuple[Any, list[Task]]] = {}
    if args.snips:
        sets["SNIPS"] = snips, snips.read(args.snips)
    if args.bfcl:
        sets["BFCL"] = bfcl, bfcl.read(args.bfcl)
    if args.json_object:
        sets["json_object"] = json_object, json_object.read()
    if not sets or args.every < 1:
        parser.error("give --snips, --bfcl or --json-object; --every must be at least 1")

    with open(args.outputs, "w") as file, models.connected(args) as (client, model, tokenizer):
        if not can_pack(model):
            parser.error(f"{args.model} is not of a family that runs in packed batches")
        print("| tasks | side | score, % | same text as with no mask | tokens | passes |")
        print("|---|---|---|---|---|---|")
        for name, (kind, all_tasks) in sets.items():
            tasks = all_tasks[:: args.every]
            outputs = run(client, model, tokenizer, tasks)
            texts = {side: [_text(client, o) for o in own] for side, own in outputs.items()}
            for side, own in outputs.items():
                score = kind.score(tasks, texts[side], texts[UNMASKED])
                same = sum(map(str.__eq__, texts[side], texts[UNMASKED]))
                tokens, passes = fmean(len(o.tokens) for o in own), fmean(o.passes for o in own)
                row = f"| {name}, {kind.MEASURE}, {len(tasks)} | {side} | {100 * score:.1f} "
                print(f"{row}| {same} | {tokens:.1f} | {passes:.1f} |", flush=True)
            for index, task in enumerate(tasks):
                line = {"prompt": task.messages[-1]["content"], "expected": task.expected}
                line |= {side: own[index] for side, own in texts.items()}
                print(json.dumps(line, ensure_ascii=False), file=file, flush=True)


if __name__ == "__main__":
    main()
