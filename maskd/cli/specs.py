"""From a file and a command's flags to a grammar."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maskd.cli import classes
from maskd.cli.console import tell
from maskd.cli.errors import CommandError
from maskd.cli.files import read_data, read_text
from maskd.cli.mistakes import place_of

if TYPE_CHECKING:
    import maskd_client as mc

_RESPONSE_FORMATS = ("json_schema", "json_object", "structural_tag")
_TOOL_SCHEMAS = {"parameters", "inputSchema", "input_schema"}
_SIGNS_OF_A_SCHEMA = {"type", "properties", "$schema", "$ref", "anyOf", "oneOf", "allOf", "enum"}
_SIGNS_OF_A_REQUEST = {"response_format", "messages", "tools", "model", "input"}


def add_arguments(parser: argparse.ArgumentParser, tools: bool = True) -> None:
    add = parser.add_argument_group("grammar options").add_argument
    add(
        "--whitespace",
        choices=["auto", "spaced", "compact", "flexible"],
        help="the layout of JSON (auto)",
    )
    add("--extra-properties", action="store_true", help="allow names that a schema does not give")
    add("--best-effort", action="store_true", help="check at the end what masks cannot enforce")
    add(
        "--key-order",
        choices=["auto", "schema", "any"],
        help="the order of an object's keys (auto; any for tool calls)",
    )
    if tools:
        add("--tool-format", metavar="FAMILY", help="the syntax of tool calls (qwen_3)")
    add(
        "--backend",
        choices=["auto", "xgrammar", "llguidance"],
        default="auto",
        help="the grammar library (auto)",
    )


def schema_options(args: argparse.Namespace) -> dict[str, Any]:
    """The schema options that were given on the command line."""
    names = ("whitespace", "extra_properties", "best_effort", "key_order")
    return {name: getattr(args, name) for name in names if getattr(args, name)}


def from_file(path: str, args: argparse.Namespace) -> mc.Spec:
    """The name tells EBNF, Lark, a regex or a `module:Class`. Otherwise the content decides."""
    import maskd_client as mc

    if classes.is_reference(path):
        return _from_object(classes.load(path), path, args)
    match Path(path).suffix.lower():
        case ".ebnf" | ".gbnf":
            return mc.Ebnf(read_text(path))
        case ".lark":
            return mc.Lark(read_text(path))
        case ".regex":
            return mc.Regex(read_text(path).removesuffix("\n"))
    return _from_data(read_data(path), path, args)


def _from_object(value: Any, path: str, args: argparse.Namespace) -> mc.Spec:
    from maskd._api.outputs import as_spec

    if isinstance(value, dict | list):
        return _from_data(value, path, args)
    return as_spec(value, **schema_options(args))


def _from_data(data: Any, path: str, args: argparse.Namespace) -> mc.Spec:
    import maskd_client as mc

    options = schema_options(args)
    if isinstance(data, list):
        data = {"tools": data}
    if not isinstance(data, dict):
        return mc.JsonSchema(data if isinstance(data, bool) else [data], **options)
    is_schema = bool(_SIGNS_OF_A_SCHEMA & data.keys())
    if not is_schema:
        data = _as_chat_request(data)
    if data.get("type") in ("function", "custom") or (
        not is_schema and _TOOL_SCHEMAS & data.keys()
    ):
        data, is_schema = {"tools": [data]}, False
    if not is_schema and data.get("tools"):
        options |= {"format": args.tool_format} if args.tool_format else {}
        options |= {"response_format": data.get("response_format")}
        parallel = data.get("parallel_tool_calls") is not False
        choice = data.get("tool_choice", "auto")
        return mc.Tools(data["tools"], choice, parallel_tool_calls=parallel, **options)
    if not is_schema and data.keys() & _SIGNS_OF_A_REQUEST:
        spec = mc.from_response_format(data.get("response_format"), **options)
    elif data.get("type") in _RESPONSE_FORMATS:
        spec = mc.from_response_format(data, **options)
    elif not is_schema and isinstance(data.get("schema"), dict):
        # Taken as a schema, this would allow anything.
        spec = mc.JsonSchema(data["schema"], **options)
    else:
        spec = mc.JsonSchema(data, **options)
    if spec is None:
        raise CommandError(f"{path} is a request that constrains nothing")
    return spec


def _as_chat_request(data: dict[str, Any]) -> dict[str, Any]:
    """From a line of the Batch API, the Responses API, or the older `functions`."""
    match data:
        case {"url": str(), "body": dict(body)}:
            return _as_chat_request(body)
        case {"text": {"format": form}}:
            return {"response_format": form, **data}
        case {"functions": [_, *_] as functions} if not data.get("tools"):
            choice = data.get("function_call", "auto")
            return data | {"tools": functions, "tool_choice": choice, "parallel_tool_calls": False}
    return data


def compile_for_generation(
    client: mc.Client, spec: mc.Spec, args: argparse.Namespace
) -> mc.Grammar:
    import maskd_client as mc
    from maskd._api.models import TENANT

    try:
        steerable = bool(args.steer or args.sampler)
        grammar = client.compile(spec, args.backend, steerable=steerable, tenant=TENANT)
    except mc.GrammarError as error:
        if place := place_of(error, spec):
            path = args.grammar or args.ebnf or args.lark or args.schema
            raise CommandError("\n".join([f"{path}: {error}", *place["excerpt"]])) from None
        raise
    for problem in grammar.unenforced:
        tell(f"checked at the end: {problem}")
    return grammar
