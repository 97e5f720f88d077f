"""The name of each tool-call format. Those of SGLang's parsers begin with `sglang:`."""

import re
from collections.abc import Callable, Sequence

from maskd.grammar.spec import Refused
from maskd.grammar.tools.families import json_calls, messages, python_calls, sglang, xml_calls
from maskd.grammar.tools.form import Format

_SGLANG = "sglang:"
_HUNYUAN_TRIGGER = re.compile(rb"<tool_calls(:[\w.-]{1,64})?>")

# By xgrammar's names for model families, and those of vLLM's parsers.
_PLAIN_NAMES = {
    "qwen_3": json_calls.QWEN,
    "exaone": json_calls.EXAONE,
    "hermes qwen3_json granite4": json_calls.HERMES,
    "ernie45": json_calls.ERNIE45,
    "ripple": json_calls.RIPPLE,
    "longcat": json_calls.LONGCAT,
    "llama llama3_json llama4_json": json_calls.LLAMA,
    "plain_json": json_calls.PLAIN,
    "xlam": json_calls.XLAM,
    "mistral": json_calls.MISTRAL,
    "granite": json_calls.GRANITE,
    "granite-20b-fc": json_calls.GRANITE_20B,
    "hunyuan_a13b": json_calls.HUNYUAN_A13B,
    "apertus": json_calls.APERTUS,
    "internlm": json_calls.INTERNLM,
    "plamo3": json_calls.PLAMO3,
    "kimi kimi_k2": json_calls.KIMI,
    "deepseek_r1 deepseek_v3": json_calls.DEEPSEEK_R1,
    "deepseek_v3_1 deepseek_v31": json_calls.DEEPSEEK_V3_1,
    "ergo": json_calls.ERGO,
    "cohere_command3 cohere_command4": json_calls.COMMAND,
    "gigachat3": json_calls.GIGACHAT3,
    "pythonic": python_calls.PYTHONIC,
    "llama4_pythonic": python_calls.LLAMA4,
    "lfm2": python_calls.LFM2,
    "olmo3": python_calls.OLMO3,
    "qwen_3_coder qwen_3_5 qwen3_coder qwen3_xml": xml_calls.QWEN_CODER,
    "step3p5 step5 granite_toolcall_parser": xml_calls.QWEN_CODER,
    "qwen4": xml_calls.QWEN4,
    "seed_oss": xml_calls.SEED_OSS,
    "zaya zaya_xml": xml_calls.ZAYA,
    "mimo": xml_calls.MIMO,
    "deepseek_v3_2 deepseek_v32": xml_calls.DEEPSEEK_V3_2,
    "deepseek_v4": xml_calls.DEEPSEEK_V4,
    "deepseek_v4_1 deepseek_v41": xml_calls.DEEPSEEK_V4_1,
    "minimax minimax_m2": xml_calls.MINIMAX,
    "minimax_m3": xml_calls.MINIMAX_M3,
    "dots": xml_calls.DOTS,
    "glm_4_7 glm45 glm47 ling3 poolside_v1": xml_calls.GLM,
    "hy_v3": xml_calls.hunyuan(3, ""),
    "hy_v4": xml_calls.hunyuan(4, ""),
    "k2_horizon": xml_calls.K2_HORIZON,
    "k2_horizon_json": xml_calls.K2_HORIZON_JSON,
    "step3": xml_calls.STEP3,
    "minicpm5": xml_calls.MINICPM5,
    "kimi_k3": xml_calls.KIMI_K3,
    "cohere": xml_calls.COHERE,
    "gemma_4 gemma4": xml_calls.GEMMA4,
    "functiongemma": xml_calls.FUNCTION_GEMMA,
    "harmony openai": messages.HARMONY,
    "muse musespark": messages.MUSE,
    "muse_glimmer": messages.MUSE_GLIMMER,
    "inkling": messages.INKLING,
}
_SGLANG_NAMES = {
    "qwen trinity": json_calls.QWEN,
    "hermes": json_calls.HERMES,
    "llama3": sglang.LLAMA,
    "mistral": json_calls.MISTRAL,
    "apertus2509": sglang.APERTUS,
    "interns1": sglang.INTERN,
    "kimi_k2": json_calls.KIMI,
    "deepseekv3": json_calls.DEEPSEEK_R1,
    "deepseekv31": json_calls.DEEPSEEK_V3_1,
    "ergo": json_calls.ERGO,
    "cohere_command4": json_calls.COMMAND,
    "gigachat3": json_calls.GIGACHAT3,
    "pythonic": sglang.PYTHONIC,
    "lfm2": python_calls.LFM2,
    "qwen3_coder step3p5 step5 nanbeige granite_toolcall_parser": sglang.QWEN_CODER,
    "qwen4": sglang.QWEN4,
    "zyphra_xml": sglang.ZYPHRA,
    "mimo": sglang.MIMO,
    "deepseekv32": xml_calls.DEEPSEEK_V3_2,
    "deepseekv4": xml_calls.DEEPSEEK_V4,
    "deepseekv41": xml_calls.DEEPSEEK_V4_1,
    "gigachat35 gigachat4": xml_calls.GIGACHAT35,
    "minimax-m2": sglang.MINIMAX,
    "minimax-m3": sglang.MINIMAX_M3,
    "ernie55": sglang.ERNIE,
    "dots": xml_calls.DOTS,
    "glm": sglang.GLM,
    "glm47 flint ling3": sglang.GLM47,
    "poolside_v1": sglang.POOLSIDE,
    "iquest_q1": sglang.IQUEST,
    "spark25": sglang.SPARK,
    "xing4_0": sglang.XING,
    "hunyuan": xml_calls.hunyuan(3, ""),
    "k2_horizon": sglang.K2_HORIZON,
    "k2_horizon_json": xml_calls.K2_HORIZON_JSON,
    "step3": sglang.STEP3,
    "minicpm5": xml_calls.MINICPM5,
    "kimi_k3": xml_calls.KIMI_K3,
    "gemma4": xml_calls.GEMMA4,
    "gpt-oss": sglang.GPT_OSS,
    "muse": messages.MUSE_GLIMMER,
    "inkling inkling2": messages.INKLING,
}
FORMATS = {name: form for names, form in _PLAIN_NAMES.items() for name in names.split()} | {
    _SGLANG + name: sglang.uncoerced(form)
    for names, form in _SGLANG_NAMES.items()
    for name in names.split()
}
_MISTRAL_LISTS = {
    "mistral": json_calls.MISTRAL_LIST,
    _SGLANG + "mistral": sglang.uncoerced(sglang.MISTRAL_LIST),
}


def find(name: str, is_special: Callable[[str], bool], tokens: Sequence[bytes] = ()) -> Format:
    """Some formats depend on the tokenizer. Raises Refused."""
    if name not in FORMATS:
        known = [each for each in FORMATS if each.startswith(_SGLANG) == name.startswith(_SGLANG)]
        raise Refused(
            f"unknown tool format {name!r}; use one of {', '.join(sorted(known))}", "tool_format"
        )
    # Before Mistral's tokenizers had a token for it, calls were a JSON list.
    if name in _MISTRAL_LISTS and is_special("[TOOL_CALLS]") and not is_special("[ARGS]"):
        return _MISTRAL_LISTS[name]
    if name in ("hy_v3", "hy_v4", _SGLANG + "hunyuan"):
        return _hunyuan(name, tokens)
    return FORMATS[name]


def _hunyuan(name: str, tokens: Sequence[bytes]) -> Format:
    # Added tokens come last.
    trigger = next(filter(None, map(_HUNYUAN_TRIGGER.fullmatch, reversed(tokens))), None)
    suffix = (trigger[1] or b"").decode() if trigger else ""
    # SGLang has one parser for both versions.
    is_older = name == "hy_v3" or (name != "hy_v4" and f"<tool_sep{suffix}>".encode() in tokens)
    return xml_calls.hunyuan(3 if is_older else 4, suffix)
