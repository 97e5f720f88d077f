"""A request's body, read as vLLM or SGLang would read it with maskd in them."""

import argparse
import contextlib
import json
from dataclasses import replace
from typing import Any, NamedTuple

import maskd_client as mc
from maskd.cli import specs
from maskd_client.engines._serving import senders
from maskd_client.engines._serving.options import Options

Body = dict[str, Any]

_SIGNS_OF_A_SCHEMA = {"type", "properties", "$schema", "$ref", "anyOf", "oneOf", "allOf", "enum"}
_SIGNS = {"model", "messages", "input", "prompt", "tools", "functions", "response_format"}
_SIGNS |= {"structured_outputs", "sampling_params", "text", "regex", "ebnf"}
_OF_SGLANG = {"custom_params", "regex", "ebnf", "json_schema"}
# Where the Batch APIs and gateways' logs keep a request.
_ENVELOPES = ("body", "params", "request", "request_body")
_ANTHROPIC_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Request(NamedTuple):
    # None if it constrains nothing.
    spec: mc.Spec | None
    backend: str
    warnings: list[str]


class Server:
    """Its options are the MASKD_* variables, and then the command's flags."""

    def __init__(self, args: argparse.Namespace) -> None:
        flags = specs.schema_options(args)
        flags |= {} if args.backend == "auto" else {"backend": args.backend}
        self._options = replace(Options.from_environment(), **flags)
        self._format = {"format": args.tool_format} if args.tool_format else {}

    def read(self, body: Body) -> Request:
        """Raises GrammarError or UsageError where the server would answer with a 400."""
        extra = body.get(field := self._field(body)) or _inner(body, "sampling_params").get(
            "extra_args"
        )
        if not isinstance(extra or {}, dict):
            raise mc.UsageError(f"{field} must be an object")
        options = self._options.for_request(extra)
        compact = bool(_inner(body, "structured_outputs").get("disable_any_whitespace"))
        answer = _answer(body, options, compact)
        return Request(
            self._calls(body, options, answer) or answer, options.backend, _ignored(body)
        )

    def explain(self, body: Body, error: Exception) -> str:
        return self._options.explain(error, self._field(body))

    def _field(self, body: Body) -> str:
        is_sglang = self._format.get("format", "").startswith("sglang:") or _OF_SGLANG & body.keys()
        return "custom_params" if is_sglang and "vllm_xargs" not in body else "vllm_xargs"

    def _calls(self, body: Body, options: Options, answer: mc.Spec | None) -> mc.Spec | None:
        tools, (choice, is_parallel) = _tools(body), _choice(body)
        if not tools or choice == "none":
            return None
        is_sglang = self._field(body) == "custom_params"
        if choice != "auto":
            if answer is not None and is_sglang:
                raise mc.UsageError("SGLang refuses a forced tool call beside another constraint")
            answer = None
        elif answer is None:
            is_strict = any((_inner(t, "function") or t).get("strict") for t in tools if t)
            if not (options.auto_tools or is_strict):
                return None
        elif is_sglang or not isinstance(answer, mc.JsonSchema):
            return None
        schema = answer.schema if isinstance(answer, mc.JsonSchema) else None
        return mc.Tools(
            tools,
            choice,
            parallel_tool_calls=is_parallel,
            response_format=None if answer is None else {"type": "json_schema", "schema": schema},
            **self._format,
            **options.for_schemas(False, for_calls=answer is None),
        )


def body_in(data: Any) -> Body | None:
    """None unless it is a request, or holds one."""
    if not isinstance(data, dict):
        return None
    for envelope in _ENVELOPES:
        inside = data.get(envelope)
        if isinstance(inside, str):
            with contextlib.suppress(ValueError):
                inside = json.loads(inside)
        if (body := body_in(inside)) is not None:
            return body
    is_request = _SIGNS & data.keys() and not _SIGNS_OF_A_SCHEMA & data.keys()
    if not is_request:
        return None
    # The arguments of the `openai` client, and the engines' own APIs for generating.
    return data | _inner(data, "extra_body") | _inner(data, "sampling_params")


def name_of(body: Body) -> str:
    """As the server's logs and metrics will have it."""
    given = _inner(body, "vllm_xargs") | _inner(body, "custom_params")
    return str(senders.with_name(given, body)[senders.NAME])


def _answer(body: Body, options: Options, compact: bool) -> mc.Spec | None:
    """The constraint that is not on calls."""
    for_json, for_tags = options.for_schemas(compact), options.for_schemas(compact, for_calls=True)
    form = body.get("response_format") or _inner(body, "text").get("format")
    form = form or _inner(body, "output_config").get("format") or body.get("output_format")
    is_tag = isinstance(form, dict) and form.get("type") == "structural_tag"
    if spec := mc.from_response_format(form, **for_tags if is_tag else for_json):
        return spec
    given = {k: v for k, v in (body | _inner(body, "structured_outputs")).items() if v is not None}
    match given:
        case {"json": schema} | {"json_schema": schema}:
            return mc.JsonSchema(schema, **for_json)
        case {"json_object": True}:
            return mc.JsonSchema({"type": "object"}, **for_json)
        case {"regex": regex}:
            return mc.Regex(regex)
        case {"choice": [*strings]}:
            return mc.Choice(strings)
        case {"grammar": str(text)} | {"ebnf": str(text)}:
            return (mc.Ebnf if "::=" in text else mc.Lark)(text)
        case {"structural_tag": tag}:
            return mc.StructuralTag(tag, **for_tags)
    if body.get("structured_outputs") is not None:
        raise mc.GrammarError(
            "structured_outputs needs one of json, json_object, regex, choice, grammar and "
            "structural_tag"
        )
    return None


def _tools(body: Body) -> list[Any]:
    """Those that the model is shown: a namespace is flattened, and built-in tools are left out."""
    given, tools = body.get("tools") or body.get("functions") or [], []
    if not isinstance(given, list) or not all(isinstance(tool, dict) for tool in given):
        raise mc.GrammarError("tools must be a list of objects")
    for tool in given:
        if "input_schema" in tool:
            tools.append({key: value for key, value in tool.items() if key != "type"})
        elif tool.get("type") == "namespace":
            tools += [t | {"name": f"{tool.get('name')}__{t.get('name')}"} for t in _tools(tool)]
        elif tool.get("type") in (None, "function", "custom"):
            tools.append(tool)
    return tools


def _choice(body: Body) -> tuple[Any, bool]:
    """In the words of Chat Completions, and whether there may be several calls."""
    if not body.get("tools"):
        return body.get("function_call") or "auto", False
    choice, theirs = body.get("tool_choice") or "auto", _inner(body, "tool_choice")
    if theirs.get("type") == "tool":
        choice = {"type": "function", "name": theirs.get("name")}
    choice = _ANTHROPIC_CHOICES.get(str(theirs.get("type")), choice)
    is_single = body.get("parallel_tool_calls") is False or theirs.get("disable_parallel_tool_use")
    return choice, not is_single


def _ignored(body: Body) -> list[str]:
    """Fields of older servers. A caller who sends one gets free text."""
    successors = {name: "structured_outputs" for name in body if name.startswith("guided_")}
    successors |= {"functions": "tools"}
    return [
        f"the engines ignore {name!r}, so it constrains nothing; use {successor!r}"
        for name, successor in successors.items()
        if body.get(name) and name != "guided_decoding_backend"
    ]


def _inner(body: Body, key: str) -> Body:
    return found if isinstance(found := body.get(key), dict) else {}
