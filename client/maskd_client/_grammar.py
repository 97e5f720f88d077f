"""The kinds of grammar, and the handle of a compiled one."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from maskd_client._errors import GrammarError
from maskd_client._proto import maskd_pb2 as pb

_WHITESPACE = {
    "spaced": pb.WHITESPACE_SPACED,
    "compact": pb.WHITESPACE_COMPACT,
    "flexible": pb.WHITESPACE_FLEXIBLE,
}


class Spec:
    """The base of the grammar kinds. `Client.compile` takes any of them."""

    def _message(self) -> pb.Grammar:
        raise NotImplementedError


@dataclass(frozen=True)
class JsonSchema(Spec):
    """A document that satisfies a schema, given as a dict or as JSON text.

    `whitespace` is "spaced" (as `json.dumps`), "compact" or "flexible" (bounded runs).
    Unless `extra_properties` is set, an object that lists properties and is silent on
    others gets only the names that the schema gives.
    """

    schema: Any
    whitespace: Literal["spaced", "compact", "flexible"] = "spaced"
    extra_properties: bool = False

    def _message(self) -> pb.Grammar:
        if self.whitespace not in _WHITESPACE:
            raise ValueError(f"whitespace is {self.whitespace!r}, not one of {list(_WHITESPACE)}")
        schema = pb.JsonSchema(
            schema=_json_text(self.schema),
            whitespace=_WHITESPACE[self.whitespace],
            extra_properties=self.extra_properties,
        )
        return pb.Grammar(json_schema=schema)


@dataclass(frozen=True)
class Json(Spec):
    """Any JSON value, with flexible whitespace."""

    def _message(self) -> pb.Grammar:
        return JsonSchema(True, whitespace="flexible")._message()


@dataclass(frozen=True)
class Regex(Spec):
    """Text that a regular expression matches from start to end."""

    text: str

    def _message(self) -> pb.Grammar:
        return pb.Grammar(regex=self.text)


@dataclass(frozen=True)
class Choice(Spec):
    """Exactly one of these strings."""

    strings: Iterable[str]

    def __post_init__(self) -> None:
        if isinstance(self.strings, str):
            raise GrammarError("Choice takes a list of strings, not one string")
        object.__setattr__(self, "strings", tuple(self.strings))

    def _message(self) -> pb.Grammar:
        return pb.Grammar(choice=pb.Choice(strings=self.strings))


@dataclass(frozen=True)
class Ebnf(Spec):
    """A grammar in xgrammar's EBNF, starting at the rule `root`."""

    text: str

    def _message(self) -> pb.Grammar:
        return pb.Grammar(ebnf=self.text)


@dataclass(frozen=True)
class Lark(Spec):
    """A grammar in Lark syntax, starting at the rule `start`."""

    text: str

    def _message(self) -> pb.Grammar:
        return pb.Grammar(lark=self.text)


@dataclass(frozen=True)
class StructuralTag(Spec):
    """An xgrammar structural tag: a dict, JSON text, or xgrammar's own object."""

    spec: Any

    def _message(self) -> pb.Grammar:
        dump = getattr(self.spec, "model_dump_json", None)
        return pb.Grammar(structural_tag=dump() if dump else _json_text(self.spec))


@dataclass(frozen=True)
class Grammar:
    """A compiled grammar. It stays usable after the daemon's cache has dropped it."""

    id: str
    backend: str
    _tokenizer_id: str = field(repr=False)
    _source: pb.Grammar = field(repr=False, compare=False)


def to_message(spec: Spec, backend: str) -> pb.Grammar:
    if not isinstance(spec, Spec):
        raise GrammarError(
            f"expected a grammar such as JsonSchema(...) or Regex(...), not {type(spec).__name__}"
        )
    try:
        message = spec._message()
        message.backend = "" if backend == "auto" else backend
    except (TypeError, ValueError, RecursionError) as error:
        raise GrammarError(f"bad {type(spec).__name__}: {error}") from error
    return message


def _json_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, allow_nan=False)
