"""Function calling, from the Berkeley Function Calling Leaderboard's `simple_python` set.

The data is `simple_python.jsonl` and `simple_python_answers.jsonl`, from ShishirPatil/gorilla at
6ea57973. An output is right if it has one call, with each argument among its possible answers.
"""

import re
from pathlib import Path
from typing import Any

from benchmarks.accuracy.tasks import Task, objects_in, read_lines

MEASURE = "accuracy"
_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
# Among a parameter's possible answers, it means that the parameter may be left out.
_ABSENT = ""


def read(folder: Path) -> list[Task]:
    lines = read_lines(folder / "simple_python_answers.jsonl")
    answers = {line["id"]: line["ground_truth"] for line in lines}
    tasks = []
    for line in read_lines(folder / "simple_python.jsonl"):
        [messages], [function], [answer] = line["question"], line["function"], answers[line["id"]]
        schema = _as_json_schema(function["parameters"])
        function = function | {"parameters": schema}
        tasks.append(Task(messages, 200, schema, function, answer[function["name"]]))
    return tasks


def _as_json_schema(described: dict[str, Any]) -> dict[str, Any]:
    """The set has Python's names for types."""
    schema: dict[str, Any] = described | {"type": _TYPES.get(described["type"], described["type"])}
    if schema["type"] == "any":
        del schema["type"]
    if "items" in schema:
        schema["items"] = _as_json_schema(schema["items"])
    if "properties" in schema:
        schema["properties"] = {k: _as_json_schema(v) for k, v in schema["properties"].items()}
    return schema


def score(tasks: list[Task], texts: list[str], _unmasked: list[str]) -> float:
    return sum(map(is_right, tasks, texts)) / len(tasks)


def is_right(task: Task, text: str) -> bool:
    """Whether the text has one call, with each argument among its possible answers."""
    assert task.function is not None
    calls = [next(objects_in(part), {}) for part in text.split("<tool_call>")[1:]]
    if [call.get("name") for call in calls] != [task.function["name"]]:
        return False
    arguments = calls[0].get("arguments")
    if not isinstance(arguments, dict) or not _matches(arguments, task.expected, task.schema):
        return False
    return set(task.schema["required"]) <= set(arguments) <= set(task.schema["properties"])


def _matches(value: Any, answer: Any, schema: dict[str, Any]) -> bool:
    if isinstance(value, dict) and isinstance(answer, dict):
        schemas = schema.get("properties", {})
        return all(_ABSENT in answer[key] for key in answer if key not in value) and all(
            any(_matches(each, one, schemas.get(key, {})) for one in answer.get(key, ()))
            for key, each in value.items()
        )
    if isinstance(value, list) and isinstance(answer, list):
        items = [schema.get("items", {})] * len(value)
        return len(value) == len(answer) and all(map(_matches, value, answer, items))
    if isinstance(value, str) and isinstance(answer, str):
        return _plain(value) == _plain(answer)
    if isinstance(value, float) and schema.get("type") == "integer":
        return False
    return bool(value == answer) and isinstance(value, bool) == isinstance(answer, bool)


def _plain(text: str) -> str:
    """BFCL compares strings without case, spaces and some punctuation."""
    return re.sub(r"[-_ ,./*^]", "", text.lower()).replace("'", '"')
