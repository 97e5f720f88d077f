"""What the families' templates share."""

import json
from collections.abc import Callable
from typing import NamedTuple

from tool_templates.samples import CALLS

BAR = "\uff5c"
DSML, GCML, M3, QUOTE = f"{BAR}DSML{BAR}", f"{BAR}GCML{BAR}", "]<]minimax[>[", '<|"|>'


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def unquoted(value):
    return value if isinstance(value, str) else dumps(value)


def each_call(write, between=""):
    return lambda calls: between.join(write(name, arguments) for name, arguments in calls)


def within(before, write, after):
    return lambda calls: before + write(calls) + after


def invoke(prefix="", pad=""):
    def call(name, arguments):
        members = "".join(
            f'<{prefix}parameter name="{k}">{pad}{unquoted(v)}{pad}</{prefix}parameter>\n'
            for k, v in arguments.items()
        )
        return f'<{prefix}invoke name="{name}">\n{members}</{prefix}invoke>'

    return call


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def tag_pairs(*names):
    return " ".join(f"<{name}> </{name}>" for name in names)


def instead(text, calls):
    return calls or text


def numbered(write):
    return lambda calls: "".join(write(index, *call) for index, call in enumerate(calls))


class Template(NamedTuple):
    write: Callable[[list[tuple[str, dict]]], str]
    # The names under which maskd takes it. Those of vLLM's parsers end with "*", and those of
    # SGLang's begin with "sglang:". Each engine's names are one format.
    names: str
    special_tokens: str = ""
    # A message that has this text, and then these calls.
    with_text: Callable[[str, str], str] = lambda text, calls: text + calls
    most_calls: int | None = None
    # A character that its parser loses.
    lost: str = ""

    @property
    def calls(self):
        """As much of CALLS as it can hold."""
        calls = CALLS[: self.most_calls]
        return [(name, json.loads(dumps(given).replace(self.lost, ""))) for name, given in calls]


TOOL_CALL = "<tool_call> </tool_call>"
K2 = "ifm|tool_call", "ifm|arg_key", "ifm|arg_value"
