"""Families that write their arguments as JSON."""

from tool_templates.writing import (
    BAR,
    K2,
    TOOL_CALL,
    Template,
    compact,
    dumps,
    each_call,
    instead,
    numbered,
    tag_pairs,
    within,
)


def _json_call(name, arguments, key="arguments"):
    return dumps({"name": name, key: arguments})


def _hermes(tag, newline):
    return each_call(lambda n, a: f"<{tag}>{newline}{_json_call(n, a)}{newline}</{tag}>", "\n")


def _json_list(before, after=""):
    return within(before + "[", each_call(_json_call, ", "), "]" + after)


def _deepseek(name):
    return f"<{BAR}tool {name}{BAR}>".replace(" ", "\u2581")


def _deepseek_json(call, between):
    calls = each_call(
        lambda n, a: _deepseek("call begin") + call(n, a) + _deepseek("call end"), between
    )
    return within(_deepseek("calls begin"), calls, _deepseek("calls end"))


def _llama_message(text, calls):
    return text + "<|python_tag|>" * bool(calls) + calls


def _plamo(name, inside):
    return f"<|plamo:begin_{name}:plamo|>{inside}<|plamo:end_{name}:plamo|>"


def _plamo_call(name, arguments):
    body = _plamo("tool_arguments", f"<|plamo:constrain|>json<|plamo:msg|>{dumps(arguments)}")
    return _plamo("tool_request", _plamo("tool_name", name) + body)


_DEEPSEEK = " ".join(map(_deepseek, ["calls begin", "calls end", "call begin", "call end", "sep"]))
_KIMI = [
    "calls_section_begin",
    "calls_section_end",
    "call_begin",
    "call_argument_begin",
    "call_end",
]

TEMPLATES = [
    Template(
        _hermes("tool_call", "\n"),
        "qwen_3 hermes* qwen3_json* granite4* sglang:qwen sglang:trinity",
        TOOL_CALL,
    ),
    Template(_hermes("tool_call", "\n"), "ripple*", TOOL_CALL),
    Template(_hermes("tool_call", "\n"), "ernie45*", TOOL_CALL),
    Template(_hermes("tool_call", ""), "exaone sglang:hermes", TOOL_CALL),
    Template(
        _hermes("longcat_tool_call", "\n"), "longcat*", "<longcat_tool_call> </longcat_tool_call>"
    ),
    Template(
        each_call(lambda n, a: _json_call(n, a, "parameters"), "; "),
        "llama llama3_json* llama4_json*",
        "<|python_tag|>",
        _llama_message,
    ),
    Template(
        each_call(lambda n, a: _json_call(n, a, "parameters"), ";"),
        "sglang:llama3",
        "<|python_tag|>",
        _llama_message,
    ),
    Template(
        within("[", each_call(lambda n, a: _json_call(n, a, "parameters"), ", "), "]"),
        "plain_json",
        with_text=instead,
    ),
    Template(
        each_call(lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{dumps(a)}"),
        "mistral* sglang:mistral",
        "[TOOL_CALLS] [ARGS]",
    ),
    Template(_json_list("[TOOL_CALLS] "), "mistral* sglang:mistral", "[TOOL_CALLS]"),
    Template(_json_list(""), "xlam*", with_text=instead),
    Template(_json_list("<|tool_call|>"), "granite*", "<|tool_call|>"),
    Template(each_call(lambda n, a: f"<function_call> {_json_call(n, a)}"), "granite-20b-fc*"),
    Template(_json_list("<tool_calls>", "</tool_calls>"), "hunyuan_a13b*"),
    Template(
        within(
            "<|tools_prefix|>[", each_call(lambda n, a: dumps({n: a}), ", "), "]<|tools_suffix|>"
        ),
        "apertus* sglang:apertus2509",
        "<|tools_prefix|> <|tools_suffix|>",
    ),
    Template(
        each_call(
            lambda n, a: (
                f"<|action_start|><|plugin|>\n{_json_call(n, a, 'parameters')}<|action_end|>"
            )
        ),
        "internlm*",
        "<|action_start|> <|plugin|> <|action_end|>",
        most_calls=1,
    ),
    Template(
        lambda calls: _plamo("tool_requests", each_call(_plamo_call)(calls)),
        "plamo3*",
        " ".join(_plamo(f"tool_{n}", " ") for n in ("requests", "request", "name", "arguments"))
        + " <|plamo:constrain|> <|plamo:msg|>",
    ),
    Template(
        within(
            "<|tool_calls_section_begin|>",
            numbered(
                lambda i, n, a: (
                    f"<|tool_call_begin|>functions.{n}:{i}<|tool_call_argument_begin|>{dumps(a)}"
                    "<|tool_call_end|>"
                )
            ),
            "<|tool_calls_section_end|>",
        ),
        "kimi kimi_k2* sglang:kimi_k2",
        " ".join(f"<|tool_{name}|>" for name in _KIMI),
    ),
    Template(
        _deepseek_json(
            lambda n, a: f"function{_deepseek('sep')}{n}\n```json\n{dumps(a)}\n```", "\n"
        ),
        "deepseek_r1 deepseek_v3* sglang:deepseekv3",
        _DEEPSEEK,
    ),
    Template(
        _deepseek_json(lambda n, a: n + _deepseek("sep") + dumps(a), ""),
        "deepseek_v3_1 deepseek_v31* sglang:deepseekv31",
        _DEEPSEEK,
    ),
    Template(
        each_call(lambda n, a: f"<ctrl3>{compact({'name': n, 'arguments': a})}<ctrl4>"),
        "ergo* sglang:ergo",
        "<ctrl0> <ctrl1> <ctrl2> <ctrl3> <ctrl4> <ctrl5>",
    ),
    Template(
        each_call(lambda n, a: f"<|function_call|>{_json_call(n, a)}"),
        "gigachat3* sglang:gigachat3",
        "<|function_call|> <|message_sep|> <|role_sep|>",
        most_calls=1,
    ),
    Template(
        each_call(
            lambda n, a: (
                f"<|action_start|> <|plugin|>\n{_json_call(n, a, 'parameters')}<|action_end|>"
            )
        ),
        "sglang:interns1",
        "<|action_start|> <|plugin|> <|action_end|>",
    ),
    Template(
        within("<ifm|tool_calls>\n", _hermes("ifm|tool_call", ""), "\n</ifm|tool_calls>"),
        "k2_horizon_json sglang:k2_horizon_json",
        tag_pairs("ifm|tool_calls", *K2),
    ),
]
