"""Whether `maskd.generate`'s confidence tells right slots from wrong ones."""

import argparse
import itertools
from pathlib import Path
from statistics import fmean
from typing import Any

import maskd
from benchmarks.accuracy import snips
from benchmarks.accuracy.tasks import Task

# A slot's confidence, and whether it is right.
Slots = list[tuple[float, bool]]

_BANDS = (0.0, 0.25, 0.5, 0.75, 1.0)


def rated_slots(model: Any, tasks: list[Task], **options: Any) -> Slots:
    slots = []
    for schema, group in itertools.groupby(tasks, lambda task: task.schema):
        own = list(group)
        prompts, limit = [task.messages for task in own], own[0].max_tokens
        results = maskd.generate(
            model, prompts, schema, confidence=True, max_tokens=limit, **options
        )
        for task, result in zip(own, results, strict=True):
            for name, value in snips.pairs(result.value or {}):
                is_right = (name, value) in snips.pairs(task.expected)
                slots.append(((result.confidence or {})[name], is_right))
    return slots


def area_under_roc(slots: Slots) -> float:
    """The chance that a right slot has a higher confidence than a wrong one."""
    right, wrong = ([share for share, is_right in slots if is_right == x] for x in (True, False))
    return fmean((a > b) + (a == b) / 2 for a in right for b in wrong)


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a hub name, a folder or a server's URL")
    add("--snips", required=True, type=Path, metavar="FOLDER", help="holds utterances.jsonl")
    add("--every", type=int, default=1, metavar="N", help="take only every Nth utterance")
    args = parser.parse_args()
    tasks = snips.read(args.snips)[:: args.every]
    slots = rated_slots(args.model, tasks, progress=True)
    print("| confidence | slots | right, % |\n|---|---|---|")
    for low, high in itertools.pairwise(_BANDS):
        if band := [is_right for share, is_right in slots if low < share <= high]:
            print(f"| {low} to {high} | {len(band)} | {100 * fmean(band):.0f} |")
    print(f"| all | {len(slots)} | {100 * fmean(is_right for _, is_right in slots):.0f} |")
    print(f"\n{len(tasks)} utterances; area under the ROC curve {area_under_roc(slots):.2f}")


if __name__ == "__main__":
    main()
