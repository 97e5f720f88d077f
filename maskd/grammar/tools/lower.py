"""From a request with tools to a frame with a part for each tool."""

import json
from collections.abc import Callable
from typing import NamedTuple

from maskd._memo import SOME, remember
from maskd.grammar import cfg, nesting, parts
from maskd.grammar.arguments.layout import How
from maskd.grammar.arguments.lenient import ANY_OBJECT, passed_over
from maskd.grammar.parts import Frame, Part
from maskd.grammar.readers.source import Vocabulary
from maskd.grammar.schema.lower import is_coarse
from maskd.grammar.spec import Problem, Refused, Spec, read_json
from maskd.grammar.tools import custom, formats, frame, request

# So that a custom tool's grammar is the same object each time, and its part is found again.
_read_custom = remember(SOME)(custom.read)


class Setting(NamedTuple):
    """What lowering needs from outside this package."""

    max_nesting: int
    is_special_token: Callable[[str], bool]
    # For the extensions of Lark that only a library can read.
    read_lark: Callable[[str], cfg.Rule]
    vocabulary: Vocabulary


def lower(spec: Spec, setting: Setting) -> tuple[Frame, list[Part], str]:
    """Also returns its parts, and the text in which it names special tokens. Raises Refused."""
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
    left_out = list(asked.left_out)
    while True:
        try:
            written = frame.write(form, asked, calls, answer)
            break
        except Refused as refusal:
            # The format cannot hold this tool's name.
            kept = [part for part in calls if part.tool != refusal.problem.tool]
            if (
                not spec.best_effort
                or len(kept) == len(calls)
                or not (kept or asked.mode == "auto")
            ):
                raise
            calls, asked = kept, asked if kept else asked._replace(mode="none")
            left_out.append(refusal.problem)
    found = [slot.part for slot in written.slots]
    if left_out:
        # It has no place in the frame, and only carries the reasons.
        found.append(Part(cfg.Rule([()]), "left_out", tuple(map(passed_over, left_out)), "{}"))
    return written, found, form.mentions


def _call(tool: request.Tool, spec: Spec, how: How, name: str, setting: Setting) -> Part:
    """With best effort, what cannot be read of a tool is left free."""
    schema, problems = tool.schema, list(tool.problems)

    def refuse(problem: Problem) -> None:
        problems.append(problem._replace(tool=tool.name))
        if not spec.best_effort:
            raise Refused(problems[-1]) from None

    try:
        nesting.check(Spec("json_schema", schema), setting.max_nesting)
        if tool.grammar is not None:
            nesting.check(Spec(*tool.grammar), setting.max_nesting)
            how = how._replace(
                input=_read_custom(*tool.grammar, setting.read_lark, is_coarse(spec))
            )
    except Refused as refusal:
        refuse(refusal.problem)
        schema = schema if tool.grammar else json.dumps(ANY_OBJECT)
    part = parts.from_arguments(schema, spec, how, name, tool.name)
    if part.style.syntax != how.style.syntax:
        refuse(Problem("in this format its parameters must be an object"))
        part = parts.from_arguments(json.dumps(ANY_OBJECT), spec, how, name, tool.name)
        part = part._replace(schema=schema)
    if not problems:
        return part
    unenforced = (*map(passed_over, problems), *part.unenforced)
    return part._replace(unenforced=unenforced, schema=part.schema or "{}")
