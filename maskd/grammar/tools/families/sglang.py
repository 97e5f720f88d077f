"""The formats of SGLang's parsers, where those read less or other text than vLLM's."""

from dataclasses import replace

from maskd.grammar.arguments import styles
from maskd.grammar.markers import any_of
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns
from maskd.grammar.tools.families import json_calls, messages, python_calls, xml_calls
from maskd.grammar.tools.form import NEWLINE, Call, Format

APERTUS = replace(json_calls.APERTUS, opening=("[",))
MISTRAL_LIST = replace(json_calls.MISTRAL_LIST, opening=(" [",), separator=(", ",))
LLAMA = replace(json_calls.LLAMA, separator=(';{"name"',))
INTERN = replace(
    json_calls.INTERNLM,
    call=json_calls.call(' <|plugin|>\n{"name": ', "}<|action_end|>", "parameters"),
    goes_on=True,
)
GPT_OSS = replace(
    messages.HARMONY,
    call=Call(
        ("<|channel|>commentary to=functions.",),
        middle=(any_of(f"{space}<|constrain|>json<|message|>" for space in ("", " ")),),
    ),
    other_calls=(),
    # Its parser reads on from there to the end of the next real marker.
    style=styles.JSON.avoiding(["<|"]),
    not_in_text=a.literal("<|"),
    # Its parser keeps only what follows a name's last dot.
    names=patterns.whole(r"[A-Za-z0-9_\-]+"),
    messages=messages.HARMONY_TURN._replace(
        early_answers=a.NOTHING, may_start=True, calls_need_start=True
    ),
)
# Its parser looks for a list of calls anywhere.
PYTHONIC = replace(
    python_calls.LLAMA4, not_in_text=patterns.whole(r"\[[a-zA-Z]\w*\((\)|[a-zA-Z]\w*=)")
)

QWEN_CODER = replace(xml_calls.QWEN_CODER, style=styles.SGLANG_QWEN, bare_trigger="")
QWEN4 = replace(xml_calls.QWEN4, style=styles.SGLANG_QWEN4)
ZYPHRA = replace(xml_calls.ZAYA, bare_trigger="")
MIMO = replace(xml_calls.MIMO, style=styles.SGLANG_MIMO, bare_trigger="")
GLM47 = xml_calls.glm("tool_call", styles.SGLANG_GLM)
GLM = replace(GLM47, call=GLM47.call._replace(after_name="\n", middle=()))
POOLSIDE = xml_calls.glm("tool_call", styles.SGLANG_POOLSIDE)
IQUEST = xml_calls.glm("iquest_tool_call", styles.GLM)
SPARK = replace(
    xml_calls.glm("tool_call", styles.SPARK),
    call=Call((), "", (NEWLINE,), (NEWLINE, "</tool_call>")),
)
XING = xml_calls.glm("tool_call", styles.XING)
K2_HORIZON = replace(xml_calls.K2_HORIZON, style=styles.SGLANG_K2)
MINIMAX = replace(xml_calls.MINIMAX, style=styles.SGLANG_MINIMAX)
MINIMAX_M3 = replace(xml_calls.MINIMAX_M3, style=styles.SGLANG_M3)
ERNIE = xml_calls.invokes("ernie:tool_call", styles.ERNIE)
STEP3 = replace(
    xml_calls.STEP3,
    # Its parser needs some text in every call.
    call=xml_calls.STEP3.call._replace(after_name='">\n', middle=()),
    style=styles.SGLANG_STEP3,
)


def uncoerced(form: Format) -> Format:
    """None of these parsers converts a string that is written as one."""
    return replace(form, style=replace(form.style, is_coerced=False))
