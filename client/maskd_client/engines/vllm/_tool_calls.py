"""Tightens the constraints that vLLM's tool parsers derive from a request."""

from __future__ import annotations

import functools
import json
from typing import Any

from vllm.parser import abstract_parser
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers import structural_tag_registry
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel


@functools.cache
def install() -> None:
    resolve = structural_tag_registry.resolve_tool_strictness
    adjust = abstract_parser.DelegatingParser.adjust_request

    @functools.wraps(resolve)
    def resolve_with_maskd(tools: Any, tool_choice: Any, strict_level: Any) -> Any:
        """vLLM leaves the arguments of a required call free unless its tool is `strict`."""
        if "auto" not in (tool_choice, getattr(tool_choice, "mode", None)):
            strict_level = ToolStrictLevel.PARAMETER
        return resolve(tools, tool_choice, strict_level)

    @functools.wraps(adjust)
    def adjust_with_maskd(self: Any, request: Any) -> Any:
        if not request.tools:
            return adjust(self, request)
        if request.tool_choice == "auto" and request.extract_structured_outputs() is not None:
            # Otherwise only the answer's format would apply, and no tool could be called.
            self.tool_strict_level = ToolStrictLevel.PARAMETER
        # Copy the schemas first: vLLM removes the `$defs` from each as it joins them.
        functions = [tool.function for tool in request.tools if hasattr(tool, "function")]
        schemas = {each.name: {"type": "object", **(each.parameters or {})} for each in functions}
        given = request.structured_outputs
        request = adjust(self, request)
        derived = request.structured_outputs
        is_json = derived is not given and derived is not None and derived.json is not None
        if is_json and schemas and (calls := _calls_as_json(request, schemas)):
            tag = json.dumps({"type": "structural_tag", "format": calls})
            request.structured_outputs = StructuredOutputsParams(structural_tag=tag)
        return request

    structural_tag_registry.resolve_tool_strictness = resolve_with_maskd
    abstract_parser.DelegatingParser.adjust_request = adjust_with_maskd


def _calls_as_json(request: Any, schemas: dict[str, Any]) -> dict[str, Any] | None:
    """For a parser with no format of its own, vLLM asks for plain JSON, by one joined schema.

    maskd rewrites that schema as a structural tag for the same text, so that each tool's name comes
    first and its arguments may come in any order.
    """
    arguments = {name: {"type": "json_schema", "json_schema": s} for name, s in schemas.items()}
    if (named := getattr(request.tool_choice, "function", None)) is not None:
        return arguments[named.name]
    if request.tool_choice != "required":
        return None
    calls = {
        "type": "tags_with_separator",
        "tags": [
            {"begin": f'{{"name": {_quoted(name)}, "parameters": ', "content": each, "end": "}"}
            for name, each in arguments.items()
        ],
        "separator": ", ",
        "at_least_one": True,
        "stop_after_first": request.parallel_tool_calls is False,
    }
    return {"type": "tag", "begin": "[", "content": calls, "end": "]"}


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)
