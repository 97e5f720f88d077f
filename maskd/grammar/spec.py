"""A grammar as a client sent it, and the error that refuses it."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["json_schema", "regex", "choice", "ebnf", "lark", "structural_tag"]
Whitespace = Literal["spaced", "compact", "flexible"]


@dataclass(frozen=True)
class Spec:
    kind: Kind
    text: str = ""
    choices: tuple[str, ...] = ()
    whitespace: Whitespace = "spaced"
    extra_properties: bool = False
    backend: str = ""


class Refused(Exception):
    """The grammar cannot be enforced. The message tells its author why."""
