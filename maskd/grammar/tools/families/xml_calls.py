"""Formats whose strings are written raw: in XML-like elements, or between Gemma's quotes."""

from dataclasses import replace

from maskd._memo import FEW, remember
from maskd.grammar.arguments import styles
from maskd.grammar.arguments.styles import DSML, GCML, M3, Style
from maskd.grammar.markers import any_of, loosely
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns
from maskd.grammar.tools.families import json_calls
from maskd.grammar.tools.form import INDEX, NEWLINE, THINK, Call, Format

_NEWLINES = a.repeat(a.literal("\n"), 0, 3)
_GEMMA_THOUGHT = "<|channel>", "<channel|>"


def _tags(*names: str) -> tuple[str, ...]:
    return tuple(f"<{end}{name}>" for name in names for end in ("", "/"))


def _qwen_coder(tag: str, prose_markers: tuple[str, ...] = THINK) -> Format:
    return Format(
        f"<{tag}>",
        Call(("\n<function=",), ">\n", (), (f"</function>\n</{tag}>",)),
        (f"</{tag}>", "<function="),
        styles.QWEN,
        # Qwen3-Coder often leaves out the first tag.
        bare_trigger="<function=",
        prose_markers=prose_markers,
        unsafe="<>",
    )


def _dsml(prefix: str, block: str, invoke: str, style: Style, goes_on: bool = False) -> Format:
    return Format(
        f"<{prefix}{block}>",
        Call((f'<{prefix}{invoke} name="',), '">\n', (), (f"</{prefix}{invoke}>\n",)),
        style=style,
        opening=("\n",),
        separator=(),
        closing=(f"</{prefix}{block}>",),
        goes_on=goes_on,
        lead=_NEWLINES,
        # The parser also takes a bare call, and other names for the block.
        not_in_text=patterns.whole(f"<{prefix} ?[a-z_]+[^a-z_]"),
        unsafe='"',
    )


def invokes(tag: str, style: Style) -> Format:
    """A block of `<invoke name="f">`."""
    return Format(
        f"<{tag}>",
        Call(('<invoke name="',), '">\n', (), ("</invoke>\n",)),
        (f"</{tag}>", "<invoke name="),
        style,
        opening=("\n",),
        separator=(),
        closing=(f"</{tag}>",),
        lead=_NEWLINES,
    )


def glm(tag: str, style: Style) -> Format:
    """The name, and then each key and each value in an element of its own."""
    return Format(
        f"<{tag}>",
        Call((), "", (NEWLINE,), (f"</{tag}>",)),
        (f"</{tag}>",),
        style,
        not_in_text=style.markers,
        unsafe="<",
    )


def _grouped(block: str, one: str, call: Call, style: Style, thoughts: tuple[str, ...]) -> Format:
    """A block of elements. Their parsers take a newline between any two tags, or none."""
    return Format(
        f"<{block}>",
        Call(
            (f"<{one}>", *call.begin),
            call.after_name,
            call.middle,
            (*call.end, f"</{one}>", NEWLINE),
        ),
        (f"</{block}>", *_tags(one)),
        style,
        opening=(NEWLINE,),
        separator=(),
        closing=(f"</{block}>",),
        goes_on=False,
        prose_markers=_tags(*thoughts),
        unsafe="< ",
    )


@remember(FEW)
def hunyuan(version: int, suffix: str) -> Format:
    style, call, markers = styles.hunyuan(suffix), Call(), tuple[str, ...]()
    if version == 3:
        markers = (f"<tool_sep{suffix}>",)
        call = Call((), markers[0], (NEWLINE,))
    else:
        style = replace(style, gap=a.EMPTY, is_rigid=True)
    form = _grouped(f"tool_calls{suffix}", f"tool_call{suffix}", call, style, (f"think{suffix}",))
    return replace(form, markers=form.markers + markers)


def _k2(call: Call, style: Style) -> Format:
    thoughts = "ifm|think", "ifm|think_fast", "ifm|think_faster"
    return _grouped("ifm|tool_calls", "ifm|tool_call", call, style, thoughts)


def _step3() -> Format:
    block, block_end, one, one_end, separator = (
        f"<\uff5ctool_{name}\uff5c>"
        for name in ("calls_begin", "calls_end", "call_begin", "call_end", "sep")
    )
    begin = f'{one}function{separator}<steptml:invoke name="'
    return Format(
        block,
        Call((begin,), '">', (NEWLINE,), (f"</steptml:invoke>{one_end}", NEWLINE)),
        (block_end, one, one_end, separator),
        styles.STEP3,
        opening=(NEWLINE,),
        separator=(),
        closing=(block_end,),
        goes_on=False,
    )


QWEN_CODER = _qwen_coder("tool_call")
# Its parser takes a call without the first tag for text.
QWEN4 = replace(QWEN_CODER, markers=("</tool_call>",), bare_trigger="")
SEED_OSS = _qwen_coder("seed:tool_call", _tags("seed:think", "seed:cot_budget_reflect"))
ZAYA = _qwen_coder("zyphra_tool_call")
MIMO = replace(
    QWEN_CODER,
    call=Call((NEWLINE, "<function="), ">", (NEWLINE,), ("</function>", NEWLINE, "</tool_call>")),
    style=styles.MIMO,
)
DEEPSEEK_V3_2 = _dsml(DSML, "function_calls", "invoke", styles.DEEPSEEK, goes_on=True)
DEEPSEEK_V4 = _dsml(DSML, "tool_calls", "invoke", styles.DEEPSEEK)
DEEPSEEK_V4_1 = _dsml(DSML, " calls", " invoke", styles.DEEPSEEK_V4_1)
GIGACHAT35 = _dsml(GCML, "tool_calls", "invoke", styles.GIGACHAT)
MINIMAX = invokes("minimax:tool_call", styles.MINIMAX)
MINIMAX_M3 = Format(
    f"{M3}<tool_call>",
    Call((f'{M3}<invoke name="',), '">', (), (f"{M3}</invoke>\n",)),
    style=styles.MINIMAX_M3,
    opening=("\n",),
    separator=(),
    closing=(f"{M3}</tool_call>",),
    prose_markers=_tags("mm:think"),
    not_in_text=any_of([f"{M3}<invoke", f"{M3}</"]),
)
DOTS = Format(
    "<dots_function_call>",
    Call(
        (NEWLINE, '<invoke name="'),
        '">',
        (NEWLINE,),
        ("</invoke>", NEWLINE, "</dots_function_call>"),
    ),
    ("</dots_function_call>",),
    styles.DOTS,
)
GLM = glm("tool_call", styles.GLM)
K2_HORIZON = _k2(Call(middle=(NEWLINE,)), styles.K2)
K2_HORIZON_JSON = replace(
    _k2(Call((NEWLINE, '{"name": '), ', "arguments": ', (), ("}", NEWLINE)), styles.COERCED_JSON),
    unsafe=None,
    names=patterns.whole(r"\S+"),
)
STEP3 = _step3()
MINICPM5 = Format(
    "<function name=",
    Call(('"',), '">', (NEWLINE,), ("</function>",)),
    style=styles.MINICPM,
    not_in_text=loosely("<function", "name="),
    unsafe="\"'<>",
)
KIMI_K3 = Format(
    "<|open|>tools<|sep|>",
    Call(('<|open|>call tool="',), '" index="', (INDEX, '"<|sep|>'), ("<|close|>call<|sep|>",)),
    style=styles.KIMI_K3,
    separator=(),
    closing=("<|close|>tools<|sep|>",),
    not_in_text=styles.KIMI_K3.markers,
    unsafe="",
    entities='&"',
    frame="kimi_k3",
)
COHERE = Format(
    "<cofl:tool_calls>",
    Call(('<cofl:tool_call id="', INDEX, '" name="'), '">', (), ("</cofl:tool_call>",)),
    style=styles.COHERE,
    separator=(),
    closing=("</cofl:tool_calls>",),
    prose_markers=json_calls.COHERE_MARKERS,
    around_answer=json_calls.COMMAND.around_answer,
    not_in_text=a.literal("<cofl:tool_call "),
    unsafe="",
    entities='&"<>',
)
GEMMA4 = Format(
    "<|tool_call>",
    Call(("call:",), end=("<tool_call|>",)),
    ("<tool_call|>", styles.GEMMA_QUOTE),
    styles.GEMMA,
    prose_markers=_GEMMA_THOUGHT,
    unsafe="{(",
)
FUNCTION_GEMMA = Format(
    "<start_function_call>",
    Call(("call:",), end=("<end_function_call>",)),
    ("<end_function_call>",),
    styles.FUNCTION_GEMMA,
    names=patterns.whole(r"[\p{L}\p{Nd}_]+"),
)
