"""From a request with tools to a frame with a part for each tool."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from maskd.grammar import cfg, nesting, parts
from maskd.grammar.arguments.layout import How
from maskd.grammar.parts import Frame, Part
from maskd.grammar.readers.source import Vocabulary
from maskd.grammar.spec import XGRAMMAR, Problem, Refused, Spec, read_json
from maskd.grammar.tools import custom, formats, frame, request

# So that a custom tool's grammar is the same object each time, and its part is found again.
_read_custom = lru_cache(64)(custom.read)


class Setting(NamedTuple):
    """What lowering needs from outside this package."""

    max_nesting: int
    is_special_token: Callable[[str], bool]
    # For the extensions of Lark that only a library can read.
    read_lark: Callable[[str], cfg.Rule]
    vocabulary: Vocabulary


def lower(spec: Spec, setting: Setting) -> tuple[Frame, str]:
    """Also returns the text in which it names special tokens. Raises Refused."""
    asked = request.read(spec)
    form = formats.find(asked.format, setting.is_special_token, setting.vocabulary.tokens)
    how = How(form.argument_style, is_tool=True)
    calls = [_call(tool, spec, how, f"part{n}", setting) for n, tool in enumerate(asked.tools)]
    answer = None
    if asked.answer and asked.mode in ("auto", "none"):
        nesting.check(Spec("json_schema", asked.answer), setting.max_nesting)
        text = json.dumps(read_json(asked.answer, "schema of the response_format"))
        # A parser would find a call even inside one of its strings.
        answer = parts.from_arguments(text, spec, How(how.style.as_json), "answer", "")
    return frame.write(form, asked, calls, answer), form.mentions


def _call(tool: request.Tool, spec: Spec, how: How, name: str, setting: Setting) -> Part:
    try:
        nesting.check(Spec("json_schema", tool.schema), setting.max_nesting)
        if tool.grammar is not None:
            nesting.check(Spec(*tool.grammar), setting.max_nesting)
            how = how._replace(
                input=_read_custom(*tool.grammar, setting.read_lark, spec.backend == XGRAMMAR)
            )
    except Refused as refusal:
        raise Refused(refusal.problem._replace(tool=tool.name)) from None
    part = parts.from_arguments(tool.schema, spec, how, name, tool.name)
    if part.style.syntax != how.style.syntax:
        raise Refused(Problem("in this format its parameters must be an object", tool=tool.name))
    return part
