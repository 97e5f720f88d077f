"""Prompts with expected answers, in JSON Lines."""

import json
from typing import Any, NamedTuple

from maskd.grammar.schema.validator import validator_for


class Task(NamedTuple):
    line: int
    prompt: str
    expected: Any
    schema: Any
    group: str


def parse(text: str, schema: Any) -> list[Task]:
    """`schema` is for the tasks that have none. Raises ValueError, which names the line."""
    tasks = []
    # Not splitlines, which also cuts at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                tasks.append(_task(number, json.loads(line), schema))
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not one JSON object: {error.msg}") from None
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
    if not tasks:
        raise ValueError("it has no tasks")
    return tasks


def check_expected(task: Task) -> None:
    """For a schema that has compiled."""
    if error := next(validator_for(task.schema).iter_errors(task.expected), None):
        raise ValueError(f"the expected answer does not fit the schema: {error.message}")


def _task(number: int, row: Any, schema: Any) -> Task:
    if not isinstance(row, dict) or not isinstance(row.get("prompt"), str) or "expected" not in row:
        raise ValueError('a task is an object with the text "prompt" and the answer "expected"')
    if (schema := row.get("schema", schema)) is None:
        raise ValueError('it has no "schema"; add one, or pass --schema')
    return Task(number, row["prompt"], row["expected"], schema, str(row.get("group", "")))
