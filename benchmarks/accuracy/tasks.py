"""What the sets of tasks have in common."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Task:
    messages: list[dict[str, str]]
    max_tokens: int
    # The answer's schema or, with a `function`, that of its arguments.
    schema: dict[str, Any]
    # A tool, in OpenAI's form.
    function: dict[str, Any] | None = None
    expected: Any = None


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines() if line.strip()]


def objects_in(text: str) -> Iterator[dict[str, Any]]:
    """The JSON objects in a text, so that an unmasked model loses nothing by chatting."""
    end = 0
    while (start := text.find("{", end)) >= 0:
        end = start + 1
        with contextlib.suppress(json.JSONDecodeError):
            found, end = json.JSONDecoder().raw_decode(text, start)
            yield found
