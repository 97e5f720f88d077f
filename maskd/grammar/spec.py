"""A grammar as a client sent it, and the error that refuses it."""

import json
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Kind = Literal[
    "json_schema", "regex", "choice", "ebnf", "lark", "structural_tag", "tools", "substring"
]
Whitespace = Literal["auto", "spaced", "compact", "flexible"]
KeyOrder = Literal["auto", "schema", "any"]

XGRAMMAR, LLGUIDANCE = "xgrammar", "llguidance"
# Two causes of a Problem: best effort would take the grammar, or it went on without this part.
UNENFORCEABLE, PASSED_OVER = "unenforceable", "passed_over"
# A third: no value can satisfy the schema.
CONTRADICTION = "contradiction"
_ADVICE = {
    UNENFORCEABLE: ", or pass best_effort=True to have it checked when the output ends",
    PASSED_OVER: " (best effort goes on without it)",
}


@dataclass(frozen=True)
class Spec:
    """`whitespace`, `extra_properties`, `best_effort` and `key_order` apply to all its schemas."""

    kind: Kind
    text: str = ""
    choices: tuple[str, ...] = ()
    whitespace: Whitespace = "auto"
    extra_properties: bool = False
    best_effort: bool = False
    backend: str = ""
    steerable: bool = False
    key_order: KeyOrder = "auto"
    # Set by the daemon where a worker could not follow the grammar: no cfg.Unordered is written.
    plain_rules: bool = False


class Problem(NamedTuple):
    """Something that cannot be enforced: why, what to do, and where if it is in a schema."""

    reason: str
    pointer: str | None = None
    keyword: str = ""
    tool: str = ""
    # For programs, which never read the reason. The protocol's Problem lists the values.
    cause: str = ""
    # Where it is in a GBNF or Lark file, counted from 1. 0 if that is not known.
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        return self.fact + _ADVICE.get(self.cause, "")

    @property
    def fact(self) -> str:
        where = [f"tool {self.tool!r}"] if self.tool else []
        if self.pointer is not None:
            where.append(f"{self.keyword or 'the schema'} at #{self.pointer}")
        return ": ".join([*where, self.reason])


class Refused(Exception):
    def __init__(self, problem: Problem | str, cause: str = "") -> None:
        super().__init__(problem)
        self.problem = Problem(problem, cause=cause) if isinstance(problem, str) else problem


def read_json(text: str, what: str) -> Any:
    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(f"{number} is not a finite number")
        return value

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if result.setdefault(key, value) != value:
                raise ValueError(f"the key {key!r} appears twice, with different values")
        return result

    try:
        return json.loads(text, parse_constant=finite, parse_float=finite, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise Refused(f"the {what} is not valid JSON: {error}{_hint(text, error.pos)}") from None
    except ValueError as error:
        raise Refused(f"the {what} is not valid JSON: {error}") from None


def _hint(text: str, position: int) -> str:
    rest = text[position : position + 3]
    if rest.startswith(("//", "/*", "#")):
        return "; JSON has no comments"
    if rest == "```":
        return "; remove the Markdown fence"
    if rest.startswith(("}", "]")) and text[:position].rstrip().endswith(","):
        return "; remove the comma before it"
    return f"; found {rest[:1]!r}" if rest else "; it ends too early"
