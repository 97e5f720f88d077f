"""Slot filling, where every key is optional.

The data is from sonos/nlu-benchmark at b86ac7f1, 60 utterances for each of 7 intents. Each line of
`utterances.jsonl` has an `intent`, a `text` and its `slots`. An intent's first two are the examples
in its prompt. F1 is over pairs of a slot and its value, without case.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.accuracy.tasks import Task, objects_in, read_lines

MEASURE = "slot F1"
_EXAMPLES = 2
_INSTRUCTION = (
    "Extract the slots of the user's request as a JSON object. Copy each value from the request, "
    "and leave out the slots that it does not mention. The slots are: {}."
)


def read(folder: Path) -> list[Task]:
    """An intent's first utterances are the examples for its others."""
    intents: dict[str, list[Any]] = defaultdict(list)
    for utterance in read_lines(folder / "utterances.jsonl"):
        intents[utterance["intent"]].append(utterance)
    tasks = []
    for utterances in intents.values():
        names = sorted({name for utterance in utterances for name in utterance["slots"]})
        properties = {name: {"type": "string"} for name in names}
        schema = {"type": "object", "properties": properties, "additionalProperties": False}
        start = [{"role": "system", "content": _INSTRUCTION.format(", ".join(names))}]
        for example in utterances[:_EXAMPLES]:
            answer = json.dumps(example["slots"], ensure_ascii=False)
            start.append({"role": "user", "content": example["text"]})
            start.append({"role": "assistant", "content": answer})
        for utterance in utterances[_EXAMPLES:]:
            messages = [*start, {"role": "user", "content": utterance["text"]}]
            tasks.append(Task(messages, 120, schema, expected=utterance["slots"]))
    return tasks


def score(tasks: list[Task], texts: list[str], _unmasked: list[str]) -> float:
    """F1 over all pairs of a slot and its value."""
    right = total = 0
    for task, text in zip(tasks, texts, strict=True):
        written, expected = pairs(next(objects_in(text), {})), pairs(task.expected)
        right += len(written & expected)
        total += len(written) + len(expected)
    return 2 * right / total


def pairs(slots: dict[str, Any]) -> set[tuple[str, str]]:
    filled = {name: value for name, value in slots.items() if value not in (None, "")}
    return {(name, str(value).strip().casefold()) for name, value in filled.items()}
