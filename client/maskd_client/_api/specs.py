"""The kinds of grammar, and the handle of a compiled one."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from maskd_client._api import functions, python_types
from maskd_client._errors import GrammarError
from maskd_client._wire.proto import maskd_pb2 as pb

Whitespace = Literal["auto", "spaced", "compact", "flexible"]
KeyOrder = Literal["auto", "schema", "any"]

_WHITESPACE = {
    "auto": pb.WHITESPACE_AUTO,
    "spaced": pb.WHITESPACE_SPACED,
    "compact": pb.WHITESPACE_COMPACT,
    "flexible": pb.WHITESPACE_FLEXIBLE,
}
_KEY_ORDERS = {
    "auto": pb.KEY_ORDER_AUTO,
    "schema": pb.KEY_ORDER_UNSPECIFIED,
    "any": pb.KEY_ORDER_ANY,
}


class Spec:
    """The base of the grammar kinds. `Client.compile` takes any of them."""

    def _message(self) -> pb.Grammar:
        raise NotImplementedError


@dataclass(frozen=True)
class JsonSchema(Spec):
    """A document that satisfies a schema, given as a dict, JSON text or a Python type.

    `whitespace` is "auto" (the model chooses a layout, and keeps to it within each object),
    "spaced" (as `json.dumps`), "compact" or "flexible" (bounded runs anywhere). Unless
    `extra_properties` is set, an object that lists properties and is silent on others gets only
    the names that the schema gives. With `best_effort`, what masks cannot enforce is not refused,
    but checked when the output ends. `key_order` is "auto" (required keys as `properties` lists
    them, optional ones anywhere), "schema" (all as listed) or "any".
    """

    schema: Any
    whitespace: Whitespace = "auto"
    extra_properties: bool = False
    best_effort: bool = False
    key_order: KeyOrder = "auto"

    def _message(self) -> pb.Grammar:
        is_type = python_types.is_type(self.schema)
        schema = python_types.schema_of(self.schema) if is_type else self.schema
        return pb.Grammar(json_schema=_json_text(schema), schema_options=_options(self))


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
    """A grammar in llama.cpp's GBNF or xgrammar's EBNF, starting at the rule `root`."""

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
class Substring(Spec):
    """A verbatim quote: any unbroken part of this text, of one character or more."""

    text: str

    def _message(self) -> pb.Grammar:
        return pb.Grammar(substring=self.text)


@dataclass(frozen=True)
class StructuralTag(Spec):
    """An xgrammar structural tag: a dict, JSON text, or xgrammar's own object.

    The options are those of JsonSchema, and apply to each schema in it.
    """

    spec: Any
    whitespace: Whitespace = "auto"
    extra_properties: bool = False
    best_effort: bool = False
    key_order: KeyOrder = "auto"

    def _message(self) -> pb.Grammar:
        return pb.Grammar(structural_tag=_json_text(self.spec), schema_options=_options(self))


@dataclass(frozen=True)
class Tools(Spec):
    """Tool calls, from the fields of the same names in an OpenAI request.

    A tool may also be a Python function, whose type hints give its parameters, and `tool_choice`
    may be that function.

    `format` is the model family whose syntax to use, as xgrammar or one of vLLM's tool parsers
    names it. The default writes `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, as Qwen
    models do. With a `response_format`, the output is calls or an answer of that form. The other
    options are those of JsonSchema, but keys come in any order by default.
    """

    tools: Any
    tool_choice: Any = "auto"
    _: KW_ONLY
    parallel_tool_calls: bool = True
    format: str = "qwen_3"
    whitespace: Whitespace = "auto"
    extra_properties: bool = False
    best_effort: bool = False
    key_order: KeyOrder = "any"
    response_format: Any = None

    def _message(self) -> pb.Grammar:
        answer = from_response_format(self.response_format)
        if isinstance(answer, StructuralTag):
            raise GrammarError("with tools, a response_format is text, json_object or json_schema")
        listed, choice = [self.tools] if callable(self.tools) else self.tools, self.tool_choice
        if isinstance(listed, list | tuple):
            listed = [functions.to_tool(tool) if callable(tool) else tool for tool in listed]
        if callable(choice):
            choice = {"type": "function", "function": {"name": functions.name_of(choice)}}
        tools = pb.Tools(
            tools=_json_text(listed),
            tool_choice=json.dumps(choice, default=_plain),
            parallel_tool_calls=self.parallel_tool_calls,
            format=self.format,
            answer_schema=answer._message().json_schema if answer else "",
        )
        return pb.Grammar(tools=tools, schema_options=_options(self))


def from_response_format(response_format: Any, **options: Any) -> Spec | None:
    """The grammar for OpenAI's `response_format`; None for plain text.

    `options` are those of JsonSchema. Raises GrammarError.
    """
    if isinstance(response_format, type):
        return JsonSchema(response_format, **options)
    try:
        given = json.loads(_json_text(response_format))
    except (TypeError, ValueError) as error:
        raise GrammarError(f"bad response_format: {error}") from error
    if given is None:
        return None
    kind = given.get("type") if isinstance(given, dict) else None
    if kind == "text":
        return None
    if kind == "json_object":
        return JsonSchema({"type": "object"}, **options)
    if kind == "structural_tag":
        return StructuralTag(given, **options)
    if kind != "json_schema":
        raise GrammarError(
            "response_format needs a type: text, json_object, json_schema or structural_tag"
        )
    # Chat Completions nests the schema one level deeper than the Responses API.
    holder = given.get("json_schema", given)
    if not isinstance(holder, Mapping) or holder.get("schema") is None:
        raise GrammarError("a response_format of type json_schema needs json_schema.schema")
    return JsonSchema(holder["schema"], **options)


@dataclass(frozen=True)
class Grammar:
    """A compiled grammar. It stays usable after the daemon's cache has dropped it."""

    id: str
    backend: str
    # What its masks let through, to be checked when an output ends. Only with best_effort.
    unenforced: tuple[GrammarError, ...] = field(compare=False)
    _tokenizer_id: str = field(repr=False)
    _source: pb.Grammar = field(repr=False, compare=False)
    # If it was compiled as steerable: the least `max_tokens` that it can be opened with.
    min_tokens: int | None = None
    _tenant: str = field(default="", repr=False, compare=False)
    _name: str = field(default="", repr=False, compare=False)

    @property
    def exact(self) -> bool:
        """Whether the masks alone make every output valid."""
        return not self.unenforced


def to_message(spec: Spec, backend: str, best_effort: bool) -> pb.Grammar:
    if not isinstance(spec, Spec):
        raise GrammarError(
            f"expected a grammar such as JsonSchema(...) or Regex(...), not {type(spec).__name__}"
        )
    try:
        message = spec._message()
        message.backend = "" if backend == "auto" else backend
        message.schema_options.best_effort |= best_effort
    except (TypeError, ValueError, RecursionError) as error:
        if isinstance(error, GrammarError) and error.tool:
            raise
        raise GrammarError(f"bad {type(spec).__name__}: {error}") from error
    return message


def _options(spec: JsonSchema | StructuralTag | Tools) -> pb.SchemaOptions:
    if spec.whitespace not in _WHITESPACE:
        raise ValueError(f"whitespace is {spec.whitespace!r}, not one of {list(_WHITESPACE)}")
    if spec.key_order not in _KEY_ORDERS:
        raise ValueError(f"key_order is {spec.key_order!r}, not one of {list(_KEY_ORDERS)}")
    return pb.SchemaOptions(
        whitespace=_WHITESPACE[spec.whitespace],
        extra_properties=spec.extra_properties,
        best_effort=spec.best_effort,
        key_order=_KEY_ORDERS[spec.key_order],
    )


def _json_text(value: Any) -> str:
    if isinstance(value, str):
        return value.removeprefix("\ufeff")
    return json.dumps(value, allow_nan=False, default=_plain)


def _plain(value: Any) -> Any:
    """Engines and SDKs hold their requests as pydantic objects."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"a {type(value).__name__} is not JSON serializable")
