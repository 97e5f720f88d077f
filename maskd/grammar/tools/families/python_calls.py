"""Formats whose calls are written in Python."""

from dataclasses import replace

from maskd.grammar.arguments import styles
from maskd.grammar.markers import space
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns
from maskd.grammar.tools.form import COMMA, Call, Format

_CALL = Call((), "(", (), (")",))
_SPACES = a.repeat(space())
_BEGUN = a.cat(_SPACES, patterns.whole(r"[a-zA-Z][a-zA-Z0-9_\x80-\U0010ffff]*\("))

PYTHONIC = Format(
    "[",
    _CALL,
    style=styles.PYTHON,
    separator=(COMMA,),
    closing=("]",),
    goes_on=False,
    prose_markers=(),
    not_first=a.cat(_SPACES, a.literal("[")),
    frame="list",
)
LLAMA4 = replace(PYTHONIC, markers=("<|python_start|>", "<|python_end|>"), may_be_wrapped=True)
LFM2 = Format(
    "<|tool_call_start|>",
    _CALL,
    ("<|tool_call_end|>",),
    replace(styles.PYTHON, takes_keywords=True),
    opening=("[",),
    separator=(COMMA,),
    closing=("]<|tool_call_end|>",),
    goes_on=False,
)
OLMO3 = Format(
    "<function_calls>",
    _CALL,
    ("</function_calls>",),
    # Its parser splits the block into lines, at these characters too.
    styles.PYTHON.avoiding("\x85\u2028\u2029"),
    separator=("\n",),
    closing=("</function_calls>",),
    goes_on=False,
    # With no block, it reads the whole output as calls.
    not_first=_BEGUN,
)
