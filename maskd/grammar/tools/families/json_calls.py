"""Formats whose arguments are JSON."""

from dataclasses import replace

from maskd.grammar.arguments import styles
from maskd.grammar.markers import any_of, loosely, space
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns
from maskd.grammar.regular.algebra import Re
from maskd.grammar.tools.form import COMMA, INDEX, NEWLINE, THINK, Call, Format, Pieces
from maskd.grammar.tools.frame import LLAMA_REST

_SPACES = a.repeat(space())
_INDENT = patterns.whole(r"(\n {0,4}| )?")
_MISTRAL_THOUGHTS = ("[THINK]", "[/THINK]"), THINK
_COHERE_ANSWERS = ("<|START_RESPONSE|>", "<|END_RESPONSE|>"), ("<|START_TEXT|>", "<|END_TEXT|>")
COHERE_MARKERS = "<|START_THINKING|>", "<|END_THINKING|>", *sum(_COHERE_ANSWERS, ())


def call(begin: str | Re, end: str | Re, key: str = "arguments") -> Call:
    return Call((begin,), f', "{key}": ', (), (end,))


def _coerced(form: Format) -> Format:
    return replace(form, style=styles.COERCED_JSON)


def _hermes(tag: str, newline: Re, *prose_markers: str) -> Format:
    begin = a.cat(newline, a.literal('{"name": '))
    end = a.cat(a.literal("}"), newline, a.literal(f"</{tag}>"))
    prose_markers += THINK
    return Format(
        f"<{tag}>", call(begin, end), (f"</{tag}>",), prose_markers=prose_markers, unsafe=None
    )


def _list(trigger: str, end: str = "") -> Format:
    return Format(
        trigger,
        call('{"name": ', "}"),
        (end,) if end else (),
        opening=(any_of(["[", " [", "\n["]),),
        separator=(COMMA,),
        closing=(any_of([f"]{end}", f"]\n{end}"]) if end else "]",),
        goes_on=False,
        unsafe=None,
    )


def _bare_list(key: str) -> Format:
    return Format(
        "[",
        # Spelled in JSON's own terminals, since an answer in JSON may begin alike.
        Call(("{", '"name"', ": "), "", (", ", f'"{key}"', ": "), ("}",)),
        separator=(COMMA,),
        closing=("]",),
        goes_on=False,
        prose_markers=(),
        not_first=a.cat(_SPACES, a.literal("[")),
        unsafe=None,
        frame="list",
    )


def _deepseek(begin: str, after_name: str, end: str, separator: Pieces) -> Format:
    def token(name: str) -> str:
        return f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")

    return Format(
        token("calls begin"),
        Call(
            (token("call begin") + begin.format(sep=token("sep")),),
            after_name.format(sep=token("sep")),
            end=(end + token("call end"),),
        ),
        tuple(map(token, ["calls end", "call begin", "call end", "sep"])),
        separator=separator,
        closing=(token("calls end"),),
        unsafe="",
    )


def _plamo(name: str) -> tuple[str, str]:
    return f"<|plamo:begin_{name}:plamo|>", f"<|plamo:end_{name}:plamo|>"


def _plamo3() -> Format:
    block, one, name, args = map(
        _plamo, ["tool_requests", "tool_request", "tool_name", "tool_arguments"]
    )
    json = ("<|plamo:constrain|>", "<|plamo:msg|>")
    return Format(
        block[0],
        Call((one[0] + name[0],), name[1] + args[0] + "json".join(json), (), (args[1] + one[1],)),
        (block[1], *one, *name, *args, *json),
        styles.COERCED_JSON,
        separator=(),
        closing=(block[1],),
        goes_on=False,
        prose_markers=_plamo("think"),
        unsafe="",
    )


QWEN = _hermes("tool_call", a.literal("\n"))
EXAONE = _hermes("tool_call", a.EMPTY)
HERMES = _hermes("tool_call", NEWLINE)
ERNIE45 = _hermes("tool_call", NEWLINE, "<response>", "</response>")
RIPPLE = _coerced(HERMES)
LONGCAT = _hermes("longcat_tool_call", NEWLINE, "<longcat_think>", "</longcat_think>")
LLAMA = Format(
    '{"name"',
    # Spelled in JSON's own terminals, since an answer in JSON may begin alike.
    Call((": ",), "", (", ", '"parameters"', ": "), ("}",)),
    ("<|python_tag|>",),
    styles.COERCED_JSON,
    separator=(any_of(['; {"name"', ';{"name"']),),
    goes_on=False,
    prose_markers=(),
    not_in_text=a.alt(
        a.cat(loosely("{", '"name"'), LLAMA_REST),
        *[loosely("{", f'"{key}"') for key in ("parameters", "arguments")],
    ),
    # Its parser takes any output that starts with a brace for a call.
    not_first=a.literal("{"),
    unsafe=None,
    frame="llama",
)
PLAIN = _bare_list("parameters")
XLAM = replace(
    _bare_list("arguments"),
    # Its parser looks for a list after each of these, and in a code fence.
    markers=("[TOOL_CALLS]", "<tool_call>", "</think>"),
    style=styles.JSON.avoiding(["```"]),
    not_in_text=a.alt(a.literal("```json"), loosely("```", "[")),
)
MISTRAL = Format(
    "[TOOL_CALLS]",
    Call((), "[ARGS]"),
    ("[ARGS]",),
    styles.COERCED_JSON,
    separator=("[TOOL_CALLS]",),
    goes_on=False,
    prose_markers=sum(_MISTRAL_THOUGHTS, ()),
    # vLLM constrains these models from their first token.
    thoughts=_MISTRAL_THOUGHTS,
    unsafe="{[",
)
MISTRAL_LIST = _coerced(_list("[TOOL_CALLS]"))
# Granite 3.1 writes the second trigger.
GRANITE = replace(_coerced(_list("<|tool_call|>")), other_triggers=("<tool_call>",))
GRANITE_20B = Format("<function_call>", call(any_of(['{"name": ', ' {"name": ']), "}"), unsafe=None)
HUNYUAN_A13B = replace(
    _list("<tool_calls>", "</tool_calls>"), prose_markers=(*THINK, "<answer>", "</answer>")
)
APERTUS = replace(
    _list("<|tools_prefix|>", "<|tools_suffix|>"),
    call=Call(("{",), ": ", (), ("}",)),
    prose_markers=("<|inner_prefix|>", "<|inner_suffix|>"),
)
INTERNLM = Format(
    "<|action_start|>",
    call('<|plugin|>\n{"name": ', "}<|action_end|>", "parameters"),
    ("<|plugin|>", "<|action_end|>"),
    goes_on=False,
    unsafe=None,
)
PLAMO3 = _plamo3()
KIMI = Format(
    "<|tool_calls_section_begin|>",
    Call(
        ("<|tool_call_begin|>functions.",),
        ":",
        (INDEX, "<|tool_call_argument_begin|>"),
        ("<|tool_call_end|>",),
    ),
    tuple(
        f"<|tool_{name}|>"
        for name in ("calls_section_end", "call_begin", "call_argument_begin", "call_end")
    ),
    styles.COERCED_JSON,
    separator=(),
    closing=("<|tool_calls_section_end|>",),
    unsafe=":",
)
DEEPSEEK_R1 = _deepseek("function{sep}", "\n```json\n", "\n```", ("\n",))
DEEPSEEK_V3_1 = _deepseek("", "{sep}", "", ())
ERGO = Format(
    "<ctrl3>",
    Call(('{"name":',), ',"arguments":', (), ("}<ctrl4>",)),
    ("<ctrl0>", "<ctrl1>", "<ctrl4>", "<ctrl5>"),
    styles.COERCED_JSON,
    prose_markers=("<ctrl2>",),
    unsafe=None,
)
COMMAND = Format(
    "<|START_ACTION|>",
    Call(('{"tool_call_id": "', INDEX, '", "tool_name": '), ', "parameters": ', (), ("}",)),
    ("<|END_ACTION|>",),
    opening=(a.cat(a.literal("["), _INDENT),),
    separator=(a.cat(a.literal(","), _INDENT),),
    closing=(a.cat(NEWLINE, a.literal("]<|END_ACTION|>")),),
    goes_on=False,
    prose_markers=COHERE_MARKERS,
    around_answer=_COHERE_ANSWERS,
    unsafe=None,
)
GIGACHAT3 = Format(
    "<|function_call|>",
    call('{"name": ', "}"),
    goes_on=False,
    lead=a.optional(a.literal("<|message_sep|>\n\n")),
    other_triggers=("function call<|role_sep|>\n",),
    prose_markers=(*THINK, "<|message_sep|>"),
    unsafe=None,
)
