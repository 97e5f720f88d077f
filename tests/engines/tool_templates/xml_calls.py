"""Families that write each argument as an element."""

from tool_templates.writing import (
    BAR,
    DSML,
    GCML,
    K2,
    M3,
    TOOL_CALL,
    Template,
    dumps,
    each_call,
    invoke,
    tag_pairs,
    unquoted,
    within,
)


def _qwen(tag, nl="\n"):
    def call(name, arguments):
        shown = {
            k: dumps(v) if isinstance(v, list | dict) else str(v) for k, v in arguments.items()
        }
        members = "".join(f"<parameter={k}>{nl}{v}{nl}</parameter>{nl}" for k, v in shown.items())
        return f"<{tag}>{nl}<function={name}>{nl}{members}</function>{nl}</{tag}>"

    return each_call(call, nl)


def _dsml(block, space="", mark=DSML):
    def call(name, arguments):
        members = "\n".join(
            f'<{mark}{space}parameter name="{k}" string="{dumps(isinstance(v, str))}">'
            f"{unquoted(v)}</{mark}{space}parameter>"
            for k, v in arguments.items()
        )
        return f'<{mark}{space}invoke name="{name}">\n{members}\n</{mark}{space}invoke>\n'

    return within(f"\n\n<{mark}{block}>\n", each_call(call), f"</{mark}{block}>")


def _invokes(tag):
    return within(f"\n<{tag}>\n", each_call(invoke(), "\n"), f"\n</{tag}>")


def _step3(name, arguments):
    begin, sep, end = (f"<{BAR}tool_{each}{BAR}>" for each in ("call_begin", "sep", "call_end"))
    return f"{begin}function{sep}{invoke('steptml:')(name, arguments)}{end}"


def _minicpm(name, arguments):
    def shown(value):
        needs_cdata = isinstance(value, str) and not set(value).isdisjoint("<&\n")
        return f"<![CDATA[{value}]]>" if needs_cdata else unquoted(value)

    members = "".join(f'<param name="{k}">{shown(v)}</param>' for k, v in arguments.items())
    return f'<function name="{name}">{members}</function>'


def _m3(value):
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else [("item", item) for item in value]
        return "".join(f"{M3}<{key}>{_m3(item)}{M3}</{key}>" for key, item in pairs)
    return unquoted(value)


def _glm(nl, tag="tool_call", key="arg_key", value="arg_value", after_name=""):
    def call(name, arguments):
        members = "".join(
            f"<{key}>{k}</{key}>{nl}<{value}>{unquoted(v)}</{value}>{nl}"
            for k, v in arguments.items()
        )
        return f"<{tag}>{name}{after_name}{nl}{members}</{tag}>"

    return each_call(call, nl)


def _hunyuan(names, suffix, nl):
    block, *tags = (tag + suffix for tag in ("tool_calls", "tool_call", "arg_key", "arg_value"))
    separator = f"<tool_sep{suffix}>" if nl else ""
    write = within(f"<{block}>{nl}", _glm(nl, *tags, separator), f"{nl}</{block}>")
    return Template(write, names, f"{tag_pairs(block, *tags)} {separator}")


_GLM = f"{TOOL_CALL} <arg_key> </arg_key> <arg_value> </arg_value>"
_STEP3 = Template(
    within(f"<{BAR}tool_calls_begin{BAR}>", each_call(_step3), f"<{BAR}tool_calls_end{BAR}>"),
    "step3*",
    " ".join(
        f"<{BAR}tool_{name}{BAR}>"
        for name in ("calls_begin", "calls_end", "call_begin", "call_end", "sep")
    ),
)

TEMPLATES = [
    Template(_dsml("function_calls"), "deepseek_v3_2 deepseek_v32* sglang:deepseekv32", DSML),
    Template(_dsml("tool_calls"), "deepseek_v4* sglang:deepseekv4", DSML),
    Template(_dsml(" calls", " "), "deepseek_v4_1 deepseek_v41* sglang:deepseekv41", DSML),
    Template(
        _qwen("tool_call"),
        "qwen_3_coder qwen_3_5 qwen3_coder* qwen3_xml* step3p5* step5* granite_toolcall_parser* "
        "sglang:qwen3_coder sglang:step3p5 sglang:step5 sglang:nanbeige "
        "sglang:granite_toolcall_parser",
        TOOL_CALL,
    ),
    Template(_qwen("tool_call"), "qwen4* sglang:qwen4", TOOL_CALL),
    Template(_qwen("seed:tool_call"), "seed_oss*", "<seed:tool_call> </seed:tool_call>"),
    Template(
        _qwen("zyphra_tool_call"),
        "zaya* zaya_xml* sglang:zyphra_xml",
        "<zyphra_tool_call> </zyphra_tool_call>",
    ),
    Template(_qwen("tool_call", ""), "mimo* sglang:mimo", TOOL_CALL),
    Template(
        _invokes("minimax:tool_call"),
        "minimax minimax_m2* sglang:minimax-m2",
        "<minimax:tool_call> </minimax:tool_call>",
    ),
    Template(
        within(
            f"{M3}<tool_call>\n",
            each_call(lambda n, a: f'{M3}<invoke name="{n}">{_m3(a)}{M3}</invoke>\n'),
            f"{M3}</tool_call>",
        ),
        "minimax_m3* sglang:minimax-m3",
        M3,
    ),
    Template(_glm(""), "glm_4_7 glm47* sglang:glm47 sglang:flint sglang:ling3", _GLM),
    Template(_glm("\n"), "glm45* ling3* poolside_v1* sglang:glm", _GLM),
    _hunyuan("hy_v3* sglang:hunyuan", ":6124c78e", "\n"),
    _hunyuan("hy_v4* sglang:hunyuan", ":6124c78e", ""),
    _STEP3,
    _STEP3._replace(names="sglang:step3", lost="<"),
    Template(
        within("<ifm|tool_calls>\n", _glm("\n", *K2), "\n</ifm|tool_calls>"),
        "k2_horizon* sglang:k2_horizon",
        tag_pairs("ifm|tool_calls", *K2),
    ),
    Template(
        each_call(
            lambda n, a: (
                "<dots_function_call>\n" + invoke(pad="\n")(n, a) + "\n</dots_function_call>"
            ),
            "\n",
        ),
        "dots* sglang:dots",
        tag_pairs("dots_function_call"),
    ),
    Template(each_call(_minicpm, "\n"), "minicpm5* sglang:minicpm5", "<![CDATA["),
    Template(_dsml("tool_calls", mark=GCML), "sglang:gigachat35 sglang:gigachat4", GCML),
    Template(_invokes("ernie:tool_call"), "sglang:ernie55", tag_pairs("ernie:tool_call")),
    Template(
        _glm("", "iquest_tool_call"), "sglang:iquest_q1", f"{_GLM} {tag_pairs('iquest_tool_call')}"
    ),
    Template(_glm(""), "sglang:spark25", _GLM),
    Template(_glm("\n"), "sglang:poolside_v1", _GLM),
    Template(
        _glm("", key="param_key", value="param_value"),
        "sglang:xing4_0",
        tag_pairs("tool_call", "param_key", "param_value"),
    ),
]
