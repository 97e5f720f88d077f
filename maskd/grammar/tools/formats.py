"""How each model family opens and closes a call, as its template writes and its parser reads."""

from collections.abc import Callable
from dataclasses import replace

from maskd.grammar.arguments import styles
from maskd.grammar.arguments.styles import DSML, M3, Style
from maskd.grammar.markers import any_of, loosely, space
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns
from maskd.grammar.regular.algebra import Re
from maskd.grammar.spec import Refused
from maskd.grammar.tools.form import Call, Format, Pieces

_THINK = ("<think>", "</think>")
_INDEX = patterns.whole("[0-9]{1,9}")
_NEWLINE = a.optional(a.literal("\n"))
_NEWLINES = a.repeat(a.literal("\n"), 0, 3)
_COMMA = any_of([",", ", "])
_SPACES = a.repeat(space())


def _json_call(begin: str | Re, end: str | Re, key: str = "arguments") -> Call:
    return Call((begin,), f', "{key}": ', (), (end,))


def _hermes(tag: str, newline: Re) -> Format:
    begin = a.cat(newline, a.literal('{"name": '))
    end = a.cat(a.literal("}"), newline, a.literal(f"</{tag}>"))
    return Format(f"<{tag}>", _json_call(begin, end), (f"</{tag}>",), unsafe=None)


def _json_list(trigger: str, end: str = "") -> Format:
    return Format(
        trigger,
        _json_call('{"name": ', "}"),
        (end,) if end else (),
        opening=(any_of(["[", " [", "\n["]),),
        separator=(_COMMA,),
        closing=(any_of([f"]{end}", f"]\n{end}"]) if end else "]",),
        goes_on=False,
        unsafe=None,
    )


def _qwen_coder(tag: str, think: tuple[str, ...] = _THINK) -> Format:
    return Format(
        f"<{tag}>",
        Call(("\n<function=",), ">\n", (), (f"</function>\n</{tag}>",)),
        (f"</{tag}>", "<function="),
        styles.QWEN,
        not_in_text=any_of(think),
        unsafe="<>",
    )


def _deepseek_json(begin: str, after_name: str, end: str, separator: Pieces) -> Format:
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
        not_in_text=any_of(_THINK),
        unsafe="",
    )


def _dsml(block: str, invoke: str, style: Style, goes_on: bool) -> Format:
    return Format(
        f"<{DSML}{block}>",
        Call((f'<{DSML}{invoke} name="',), '">\n', (), (f"</{DSML}{invoke}>\n",)),
        style=style,
        opening=("\n",),
        separator=(),
        closing=(f"</{DSML}{block}>",),
        goes_on=goes_on,
        lead=_NEWLINES,
        # The parser also takes a bare call, and other names for the block.
        not_in_text=a.alt(any_of(_THINK), patterns.whole(f"<{DSML} ?[a-z_]+[^a-z_]")),
        unsafe='"',
    )


def _plamo(name: str) -> tuple[str, str]:
    return f"<|plamo:begin_{name}:plamo|>", f"<|plamo:end_{name}:plamo|>"


def _plamo3() -> Format:
    block, call, name, args = map(
        _plamo, ["tool_requests", "tool_request", "tool_name", "tool_arguments"]
    )
    json = ("<|plamo:constrain|>", "<|plamo:msg|>")
    return Format(
        block[0],
        Call((call[0] + name[0],), name[1] + args[0] + "json".join(json), (), (args[1] + call[1],)),
        (block[1], *call, *name, *args, *json),
        separator=(),
        closing=(block[1],),
        goes_on=False,
        unsafe="",
    )


_HERMES = _hermes("tool_call", _NEWLINE)
_QWEN_CODER = _qwen_coder("tool_call")
_MISTRAL_LIST = _json_list("[TOOL_CALLS]")
_PYTHONIC = Format(
    "[",
    Call((), "(", (), (")",)),
    style=styles.PYTHON,
    separator=(_COMMA,),
    closing=("]",),
    goes_on=False,
    not_first=a.cat(_SPACES, a.literal("[")),
    frame="list",
)

# By xgrammar's names, and by those of vLLM's parsers where xgrammar has none.
_FORMATS = {
    "qwen_3": replace(_hermes("tool_call", a.literal("\n")), not_in_text=any_of(_THINK)),
    "exaone": replace(_hermes("tool_call", a.EMPTY), not_in_text=any_of(_THINK)),
    "hermes": _HERMES,
    "longcat": _hermes("longcat_tool_call", _NEWLINE),
    "llama": Format(
        '{"name"',
        # Spelled in JSON's own terminals, since an answer in JSON may begin alike.
        Call((": ",), "", (", ", '"parameters"', ": "), ("}",)),
        ("<|python_tag|>",),
        separator=(any_of(['; {"name"', ';{"name"']),),
        goes_on=False,
        not_in_text=a.alt(
            any_of(_THINK),
            *[loosely("{", f'"{key}"') for key in ("name", "parameters", "arguments")],
        ),
        # Its parser takes any output that starts with a brace for a call.
        not_first=a.literal("{"),
        unsafe=None,
        frame="llama",
    ),
    "pythonic": _PYTHONIC,
    "llama4_pythonic": replace(
        _PYTHONIC, markers=("<|python_start|>", "<|python_end|>"), may_be_wrapped=True
    ),
    "lfm2": Format(
        "<|tool_call_start|>",
        _PYTHONIC.call,
        ("<|tool_call_end|>",),
        styles.PYTHON,
        opening=("[",),
        separator=(_COMMA,),
        closing=("]<|tool_call_end|>",),
        goes_on=False,
    ),
    "olmo3": Format(
        "<function_calls>",
        _PYTHONIC.call,
        ("</function_calls>",),
        # Its parser splits the block into lines, at these characters too.
        styles.PYTHON.avoiding("\x85\u2028\u2029"),
        separator=("\n",),
        closing=("</function_calls>",),
        goes_on=False,
        # With no block, it reads the whole output as calls.
        not_first=a.cat(_SPACES, patterns.whole(r"[a-zA-Z][a-zA-Z0-9_\x80-\U0010ffff]*\(")),
    ),
    "xlam": replace(
        _PYTHONIC,
        # Spelled in JSON's own terminals, as Llama's is.
        call=Call(("{", '"name"', ": "), "", (", ", '"arguments"', ": "), ("}",)),
        # Its parser looks for a list after each of these.
        markers=("```", "[TOOL_CALLS]", "<tool_call>", "</think>"),
        style=styles.JSON,
        unsafe=None,
    ),
    "mistral": Format(
        "[TOOL_CALLS]",
        Call((), "[ARGS]"),
        ("[ARGS]",),
        separator=("[TOOL_CALLS]",),
        goes_on=False,
        unsafe="{[",
    ),
    "granite": replace(_json_list("<|tool_call|>"), not_in_text=a.literal("<tool_call>")),
    "granite-20b-fc": Format(
        "<function_call>", _json_call(any_of(['{"name": ', ' {"name": ']), "}"), unsafe=None
    ),
    "hunyuan_a13b": _json_list("<tool_calls>", "</tool_calls>"),
    "apertus": replace(
        _json_list("<|tools_prefix|>", "<|tools_suffix|>"), call=Call(("{",), ": ", (), ("}",))
    ),
    "internlm": Format(
        "<|action_start|>",
        _json_call('<|plugin|>\n{"name": ', "}<|action_end|>", "parameters"),
        ("<|plugin|>", "<|action_end|>"),
        goes_on=False,
        unsafe=None,
    ),
    "plamo3": _plamo3(),
    "kimi": Format(
        "<|tool_calls_section_begin|>",
        Call(
            ("<|tool_call_begin|>functions.",),
            ":",
            (_INDEX, "<|tool_call_argument_begin|>"),
            ("<|tool_call_end|>",),
        ),
        tuple(
            f"<|tool_{name}|>"
            for name in ("calls_section_end", "call_begin", "call_argument_begin", "call_end")
        ),
        separator=(),
        closing=("<|tool_calls_section_end|>",),
        not_in_text=any_of(_THINK),
        unsafe=":",
    ),
    "kimi_k3": Format(
        "<|open|>tools<|sep|>",
        Call(
            ('<|open|>call tool="',), '" index="', (_INDEX, '"<|sep|>'), ("<|close|>call<|sep|>",)
        ),
        style=styles.KIMI_K3,
        separator=(),
        closing=("<|close|>tools<|sep|>",),
        not_in_text=styles.KIMI_K3.markers,
        unsafe="",
        entities='&"',
        frame="kimi_k3",
    ),
    "deepseek_r1": _deepseek_json("function{sep}", "\n```json\n", "\n```", ("\n",)),
    "deepseek_v3_1": _deepseek_json("", "{sep}", "", ()),
    "deepseek_v3_2": _dsml("function_calls", "invoke", styles.DEEPSEEK, True),
    "deepseek_v4": _dsml("tool_calls", "invoke", styles.DEEPSEEK, False),
    "deepseek_v4_1": _dsml(" calls", " invoke", styles.DEEPSEEK_V4_1, False),
    "qwen_3_coder": _QWEN_CODER,
    "seed_oss": _qwen_coder("seed:tool_call", ()),
    "zaya": _qwen_coder("zyphra_tool_call", ()),
    "mimo": replace(
        _QWEN_CODER,
        call=Call(("<function=",), ">", (), ("</function></tool_call>",)),
        style=styles.MIMO,
    ),
    "minimax": Format(
        "<minimax:tool_call>",
        Call(('<invoke name="',), '">\n', (), ("</invoke>\n",)),
        ("</minimax:tool_call>", "<invoke name="),
        styles.MINIMAX,
        opening=("\n",),
        separator=(),
        closing=("</minimax:tool_call>",),
        lead=_NEWLINES,
        not_in_text=any_of(_THINK),
    ),
    "minimax_m3": Format(
        f"{M3}<tool_call>",
        Call((f'{M3}<invoke name="',), '">', (), (f"{M3}</invoke>\n",)),
        style=styles.MINIMAX_M3,
        opening=("\n",),
        separator=(),
        closing=(f"{M3}</tool_call>",),
        not_in_text=any_of(["<mm:think>", "</mm:think>", f"{M3}<invoke", f"{M3}</"]),
    ),
    "glm_4_7": Format(
        "<tool_call>",
        Call((), "", (_NEWLINE,), ("</tool_call>",)),
        style=styles.GLM,
        not_in_text=a.alt(any_of(_THINK), styles.GLM.markers),
        unsafe="<",
    ),
    "gemma_4": Format(
        "<|tool_call>",
        Call(("call:",), end=("<tool_call|>",)),
        style=styles.GEMMA,
        not_in_text=styles.GEMMA.markers,
        unsafe="{(",
    ),
    "cohere": Format(
        "<cofl:tool_calls>",
        Call(('<cofl:tool_call id="', _INDEX, '" name="'), '">', (), ("</cofl:tool_call>",)),
        style=styles.COHERE,
        separator=(),
        closing=("</cofl:tool_calls>",),
        not_in_text=any_of(["<|START_THINKING|>", "<|END_THINKING|>", "<cofl:tool_call "]),
        unsafe="",
        entities='&"<>',
    ),
    "harmony": Format(
        "<|channel|>",
        Call((" to=functions.",)),
        tuple(f"<|{name}|>" for name in ("start", "constrain", "message", "end", "call", "return")),
        unsafe=" <",
        frame="harmony",
    ),
}
_OTHER_NAMES = {
    "hermes": ("qwen3_json", "ernie45", "granite4", "ripple"),
    "llama": ("llama3_json", "llama4_json"),
    "kimi": ("kimi_k2",),
    "deepseek_r1": ("deepseek_v3",),
    "deepseek_v3_1": ("deepseek_v31",),
    "deepseek_v3_2": ("deepseek_v32",),
    "deepseek_v4_1": ("deepseek_v41",),
    "qwen_3_coder": (
        *("qwen_3_5", "qwen3_coder", "qwen3_xml"),
        *("step3p5", "step5", "granite_toolcall_parser"),
    ),
    "zaya": ("zaya_xml",),
    "minimax": ("minimax_m2",),
    "glm_4_7": ("glm45", "glm47", "ling3", "poolside_v1"),
    "gemma_4": ("gemma4",),
    "harmony": ("openai",),
}
FORMATS = _FORMATS | {new: _FORMATS[old] for old, names in _OTHER_NAMES.items() for new in names}


def find(name: str, is_special: Callable[[str], bool]) -> Format:
    """Raises Refused."""
    if name not in FORMATS:
        raise Refused(f"unknown tool format {name!r}; use one of {', '.join(sorted(FORMATS))}")
    # Before Mistral's tokenizers had a token for it, calls were a JSON list.
    if name == "mistral" and is_special("[TOOL_CALLS]") and not is_special("[ARGS]"):
        return _MISTRAL_LIST
    return FORMATS[name]
