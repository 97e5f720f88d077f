"""Tool calls as each model's chat template writes them, and tools that use many keywords.

Nothing here comes from maskd's own description of the formats.
"""

import dataclasses
import json
from collections.abc import Callable
from typing import NamedTuple

import tokenizers
from cases import closed

from maskd_client._api.vocabulary import read_vocabulary

BAR = "\uff5c"
DSML, GCML, M3, QUOTE = f"{BAR}DSML{BAR}", f"{BAR}GCML{BAR}", "]<]minimax[>[", '<|"|>'
STOP = "<eos>"

_STOPS = closed(name={"type": "string", "minLength": 1}, minutes={"type": "integer", "minimum": 0})
SCHEMAS = {
    "book": closed(
        day={"type": "string", "format": "date"},
        room={"type": "string", "pattern": "^[A-C][0-9]{2}$"},
        note={"type": "string"},
        title={"type": "string", "minLength": 2, "maxLength": 12},
        seats={"type": "integer", "minimum": 1, "maximum": 50},
        price={"type": "number", "multipleOf": 0.25, "minimum": -5, "maximum": 99},
        paid={"type": "boolean"},
        kind={"type": "string", "enum": ["a<b", "größe", "two words"]},
    )
    | {"required": ["day", "seats"]},
    "book_trip": closed(
        stops={"type": "array", "items": _STOPS, "minItems": 1, "maxItems": 3},
        tags={
            "type": "array",
            "items": {"type": "string", "enum": ["x", "y"]},
            "uniqueItems": True,
        },
        owner={"anyOf": [{"type": "string", "maxLength": 9}, {"type": "null"}]},
        limit={"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]},
        cc={"anyOf": [{"type": "string"}, {"type": "array", "items": _STOPS, "minItems": 1}]},
    )
    | {"required": ["stops"]},
    "resize": closed(width={"type": "integer"}) | {"additionalProperties": {"type": "string"}},
    "ping": {"type": "object", "properties": {}, "additionalProperties": False},
}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]
BOOKING = {
    "day": "2031-03-09",
    "room": "B12",
    "note": 'if a < b:\n  print("é\\n") # [1] {x}',
    "title": "x < 1 & y",
    "seats": 50,
    "price": -1.25,
    "paid": True,
    "kind": "größe",
}
TRIP = {
    "stops": [{"name": "Oslo", "minutes": 0}, {"name": "a, b: {c}", "minutes": 12}],
    "tags": ["y", "x"],
    "limit": "no limit",
    "cc": "[draft] all",
}
CALLS = [("book", BOOKING), ("book_trip", TRIP), ("ping", {})]


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _raw(value):
    return value if isinstance(value, str) else dumps(value)


def _json_call(name, arguments, key="arguments"):
    return dumps({"name": name, key: arguments})


def _each(write, between=""):
    return lambda calls: between.join(write(name, arguments) for name, arguments in calls)


def _within(before, write, after):
    return lambda calls: before + write(calls) + after


def _hermes(tag, newline):
    return _each(lambda n, a: f"<{tag}>{newline}{_json_call(n, a)}{newline}</{tag}>", "\n")


def _json_list(before, after=""):
    return _within(before + "[", _each(_json_call, ", "), "]" + after)


def _qwen(tag, nl="\n"):
    def call(name, arguments):
        shown = {
            k: dumps(v) if isinstance(v, list | dict) else str(v) for k, v in arguments.items()
        }
        members = "".join(f"<parameter={k}>{nl}{v}{nl}</parameter>{nl}" for k, v in shown.items())
        return f"<{tag}>{nl}<function={name}>{nl}{members}</function>{nl}</{tag}>"

    return _each(call, nl)


def _deepseek(name):
    return f"<{BAR}tool {name}{BAR}>".replace(" ", "\u2581")


def _deepseek_json(call, between):
    calls = _each(
        lambda n, a: _deepseek("call begin") + call(n, a) + _deepseek("call end"), between
    )
    return _within(_deepseek("calls begin"), calls, _deepseek("calls end"))


def _dsml(block, space="", mark=DSML):
    def call(name, arguments):
        members = "\n".join(
            f'<{mark}{space}parameter name="{k}" string="{dumps(isinstance(v, str))}">'
            f"{_raw(v)}</{mark}{space}parameter>"
            for k, v in arguments.items()
        )
        return f'<{mark}{space}invoke name="{name}">\n{members}\n</{mark}{space}invoke>\n'

    return _within(f"\n\n<{mark}{block}>\n", _each(call), f"</{mark}{block}>")


def _invoke(prefix="", pad=""):
    def call(name, arguments):
        members = "".join(
            f'<{prefix}parameter name="{k}">{pad}{_raw(v)}{pad}</{prefix}parameter>\n'
            for k, v in arguments.items()
        )
        return f'<{prefix}invoke name="{name}">\n{members}</{prefix}invoke>'

    return call


def _invokes(tag):
    return _within(f"\n<{tag}>\n", _each(_invoke(), "\n"), f"\n</{tag}>")


def _step3(name, arguments):
    begin, sep, end = (f"<{BAR}tool_{each}{BAR}>" for each in ("call_begin", "sep", "call_end"))
    return f"{begin}function{sep}{_invoke('steptml:')(name, arguments)}{end}"


def _minicpm(name, arguments):
    def shown(value):
        needs_cdata = isinstance(value, str) and not set(value).isdisjoint("<&\n")
        return f"<![CDATA[{value}]]>" if needs_cdata else _raw(value)

    members = "".join(f'<param name="{k}">{shown(v)}</param>' for k, v in arguments.items())
    return f'<function name="{name}">{members}</function>'


def _muse(name, arguments):
    block = f"<atem:function_calls>\n{_invoke('atem:')(name, arguments)}\n</atem:function_calls>"
    return f" to={name}<|message|>{block}"


def _muse_message(text, calls):
    if calls:
        return f" to=self<|message|>{text}<|eom|><|start|>assistant{calls}"
    return f" to=user<|message|>{text}<|eot|>"


def _compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _inkling(name, arguments):
    call = _compact({"name": name, "args": arguments})
    return f"<|message_model|>{name}<|content_invoke_tool_json|>{call}<|end_message|>"


def _harmony_message(text, calls):
    if calls:
        calls = calls.removeprefix("<|start|>assistant")
        return f"<|channel|>analysis<|message|>{text}<|end|><|start|>assistant{calls}"
    return f"<|channel|>final<|message|>{text}<|return|>"


def _command(calls):
    lines = (
        "    " + dumps({"tool_call_id": str(index), "tool_name": name, "parameters": arguments})
        for index, (name, arguments) in enumerate(calls)
    )
    return "<|START_ACTION|>[\n" + ",\n".join(lines) + "\n]<|END_ACTION|>"


def _command_message(text, calls):
    if calls:
        return f"<|START_THINKING|>{text}<|END_THINKING|>{calls}"
    return f"<|START_RESPONSE|>{text}<|END_RESPONSE|>"


def _m3(value):
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else [("item", item) for item in value]
        return "".join(f"{M3}<{key}>{_m3(item)}{M3}</{key}>" for key, item in pairs)
    return _raw(value)


def _glm(nl, tag="tool_call", key="arg_key", value="arg_value", after_name=""):
    def call(name, arguments):
        members = "".join(
            f"<{key}>{k}</{key}>{nl}<{value}>{_raw(v)}</{value}>{nl}" for k, v in arguments.items()
        )
        return f"<{tag}>{name}{after_name}{nl}{members}</{tag}>"

    return _each(call, nl)


def _tags(*names):
    return " ".join(f"<{name}> </{name}>" for name in names)


def _hunyuan(names, suffix, nl):
    block, *tags = (tag + suffix for tag in ("tool_calls", "tool_call", "arg_key", "arg_value"))
    separator = f"<tool_sep{suffix}>" if nl else ""
    write = _within(f"<{block}>{nl}", _glm(nl, *tags, separator), f"{nl}</{block}>")
    return Template(write, names, f"{_tags(block, *tags)} {separator}")


def _gemma(value, quote=QUOTE):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(_gemma(item, quote) for item in value)}]"
    return quote + value + quote if isinstance(value, str) else dumps(value)


def _pythonic(show, between=", "):
    return _each(lambda n, a: f"{n}({', '.join(f'{k}={show(v)}' for k, v in a.items())})", between)


def _llama_message(text, calls):
    return text + "<|python_tag|>" * bool(calls) + calls


def _instead(text, calls):
    return calls or text


def _cohere_values(container):
    pairs = container.items() if isinstance(container, dict) else [(None, v) for v in container]
    written = ""
    for key, value in pairs:
        kind = {str: "raw", dict: "dict", list: "list"}.get(type(value), "json")
        inside = _cohere_values(value) if kind in ("dict", "list") else _raw(value)
        name = "" if key is None else f' name="{key}"'
        written += f'<cofl:value{name} type="{kind}">{inside}</cofl:value>'
    return written


def _numbered(write):
    return lambda calls: "".join(write(index, *call) for index, call in enumerate(calls))


def _kimi_k3(index, name, arguments):
    kinds = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    members = "".join(
        f'<|open|>argument key="{k}" type="{kinds.get(type(v), "number")}"<|sep|>{_raw(v)}'
        "<|close|>argument<|sep|>"
        for k, v in arguments.items()
    )
    return f'<|open|>call tool="{name}" index="{index + 1}"<|sep|>{members}<|close|>call<|sep|>'


def _plamo(name, inside):
    return f"<|plamo:begin_{name}:plamo|>{inside}<|plamo:end_{name}:plamo|>"


def _plamo_call(name, arguments):
    body = _plamo("tool_arguments", f"<|plamo:constrain|>json<|plamo:msg|>{dumps(arguments)}")
    return _plamo("tool_request", _plamo("tool_name", name) + body)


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


_TOOL_CALL = "<tool_call> </tool_call>"
_DEEPSEEK = " ".join(map(_deepseek, ["calls begin", "calls end", "call begin", "call end", "sep"]))
_GLM = f"{_TOOL_CALL} <arg_key> </arg_key> <arg_value> </arg_value>"
_KIMI = [
    "calls_section_begin",
    "calls_section_end",
    "call_begin",
    "call_argument_begin",
    "call_end",
]
_K2 = "ifm|tool_call", "ifm|arg_key", "ifm|arg_value"
_STEP3 = Template(
    _within(f"<{BAR}tool_calls_begin{BAR}>", _each(_step3), f"<{BAR}tool_calls_end{BAR}>"),
    "step3*",
    " ".join(
        f"<{BAR}tool_{name}{BAR}>"
        for name in ("calls_begin", "calls_end", "call_begin", "call_end", "sep")
    ),
)
_MUSE = Template(
    _within("", _each(_muse, "<|eom|><|start|>assistant"), "<|eot|>"),
    "muse* musespark*",
    "<|start|> <|message|> <|eom|> <|eot|>",
    _muse_message,
)
_HARMONY = "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>"
_COHERE = " ".join(
    f"<|{edge}_{name}|>"
    for name in ("THINKING", "RESPONSE", "TEXT", "ACTION")
    for edge in ("START", "END")
)
TEMPLATES = [
    Template(
        _hermes("tool_call", "\n"),
        "qwen_3 hermes* qwen3_json* granite4* sglang:qwen sglang:trinity",
        _TOOL_CALL,
    ),
    Template(_hermes("tool_call", "\n"), "ripple*", _TOOL_CALL),
    Template(_hermes("tool_call", "\n"), "ernie45*", _TOOL_CALL),
    Template(_hermes("tool_call", ""), "exaone sglang:hermes", _TOOL_CALL),
    Template(
        _hermes("longcat_tool_call", "\n"), "longcat*", "<longcat_tool_call> </longcat_tool_call>"
    ),
    Template(
        _each(lambda n, a: _json_call(n, a, "parameters"), "; "),
        "llama llama3_json* llama4_json*",
        "<|python_tag|>",
        _llama_message,
    ),
    Template(
        _each(lambda n, a: _json_call(n, a, "parameters"), ";"),
        "sglang:llama3",
        "<|python_tag|>",
        _llama_message,
    ),
    Template(
        _within("[", _each(lambda n, a: _json_call(n, a, "parameters"), ", "), "]"),
        "plain_json",
        with_text=_instead,
    ),
    Template(
        _each(lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{dumps(a)}"),
        "mistral* sglang:mistral",
        "[TOOL_CALLS] [ARGS]",
    ),
    Template(_json_list("[TOOL_CALLS] "), "mistral* sglang:mistral", "[TOOL_CALLS]"),
    Template(_within("[", _pythonic(repr), "]"), "pythonic*", with_text=_instead),
    Template(
        _within("<|python_start|>[", _pythonic(dumps), "]<|python_end|>"),
        "llama4_pythonic* sglang:pythonic",
        "<|python_start|> <|python_end|>",
        _instead,
    ),
    Template(
        _within("<|tool_call_start|>[", _pythonic(repr), "]<|tool_call_end|>"),
        "lfm2* sglang:lfm2",
        "<|tool_call_start|> <|tool_call_end|>",
    ),
    Template(
        _within("<function_calls>", _pythonic(dumps, "\n"), "</function_calls>"),
        "olmo3*",
        "<function_calls> </function_calls>",
    ),
    Template(_json_list(""), "xlam*", with_text=_instead),
    Template(_json_list("<|tool_call|>"), "granite*", "<|tool_call|>"),
    Template(_each(lambda n, a: f"<function_call> {_json_call(n, a)}"), "granite-20b-fc*"),
    Template(_json_list("<tool_calls>", "</tool_calls>"), "hunyuan_a13b*"),
    Template(
        _within("<|tools_prefix|>[", _each(lambda n, a: dumps({n: a}), ", "), "]<|tools_suffix|>"),
        "apertus* sglang:apertus2509",
        "<|tools_prefix|> <|tools_suffix|>",
    ),
    Template(
        _each(
            lambda n, a: (
                f"<|action_start|><|plugin|>\n{_json_call(n, a, 'parameters')}<|action_end|>"
            )
        ),
        "internlm*",
        "<|action_start|> <|plugin|> <|action_end|>",
        most_calls=1,
    ),
    Template(
        lambda calls: _plamo("tool_requests", _each(_plamo_call)(calls)),
        "plamo3*",
        " ".join(_plamo(f"tool_{n}", " ") for n in ("requests", "request", "name", "arguments"))
        + " <|plamo:constrain|> <|plamo:msg|>",
    ),
    Template(
        _within(
            "<|tool_calls_section_begin|>",
            _numbered(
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
        _within(
            "<|close|>response<|sep|><|open|>tools<|sep|>",
            _numbered(_kimi_k3),
            "<|close|>tools<|sep|><|close|>message<|sep|>",
        ),
        "kimi_k3* sglang:kimi_k3",
        "<|open|> <|close|> <|sep|>",
        lambda text, calls: text + (calls or "<|close|>response<|sep|><|close|>message<|sep|>"),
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
    Template(_dsml("function_calls"), "deepseek_v3_2 deepseek_v32* sglang:deepseekv32", DSML),
    Template(_dsml("tool_calls"), "deepseek_v4* sglang:deepseekv4", DSML),
    Template(_dsml(" calls", " "), "deepseek_v4_1 deepseek_v41* sglang:deepseekv41", DSML),
    Template(
        _qwen("tool_call"),
        "qwen_3_coder qwen_3_5 qwen3_coder* qwen3_xml* step3p5* step5* granite_toolcall_parser* "
        "sglang:qwen3_coder sglang:step3p5 sglang:step5 sglang:nanbeige "
        "sglang:granite_toolcall_parser",
        _TOOL_CALL,
    ),
    Template(_qwen("tool_call"), "qwen4* sglang:qwen4", _TOOL_CALL),
    Template(_qwen("seed:tool_call"), "seed_oss*", "<seed:tool_call> </seed:tool_call>"),
    Template(
        _qwen("zyphra_tool_call"),
        "zaya* zaya_xml* sglang:zyphra_xml",
        "<zyphra_tool_call> </zyphra_tool_call>",
    ),
    Template(_qwen("tool_call", ""), "mimo* sglang:mimo", _TOOL_CALL),
    Template(
        _invokes("minimax:tool_call"),
        "minimax minimax_m2* sglang:minimax-m2",
        "<minimax:tool_call> </minimax:tool_call>",
    ),
    Template(
        _within(
            f"{M3}<tool_call>\n",
            _each(lambda n, a: f'{M3}<invoke name="{n}">{_m3(a)}{M3}</invoke>\n'),
            f"{M3}</tool_call>",
        ),
        "minimax_m3* sglang:minimax-m3",
        M3,
    ),
    Template(_glm(""), "glm_4_7 glm47* sglang:glm47 sglang:flint sglang:ling3", _GLM),
    Template(_glm("\n"), "glm45* ling3* poolside_v1* sglang:glm", _GLM),
    Template(
        _each(lambda n, a: f"<|tool_call>call:{n}{_gemma(a)}<tool_call|>"),
        "gemma_4 gemma4* sglang:gemma4",
        f"<|tool_call> <tool_call|> {QUOTE}",
    ),
    Template(
        _within(
            "<cofl:tool_calls>",
            _numbered(
                lambda i, n, a: (
                    f'<cofl:tool_call id="{i}" name="{n}">{_cohere_values(a)}</cofl:tool_call>'
                )
            ),
            "</cofl:tool_calls>",
        ),
        "cohere",
        _COHERE,
        _command_message,
    ),
    Template(
        _each(
            lambda n, a: (
                f" to=functions.{n}<|channel|>commentary json<|message|>{dumps(a)}<|call|>"
            ),
            "<|start|>assistant",
        ),
        "harmony openai*",
        _HARMONY,
        _harmony_message,
    ),
    Template(
        _each(
            lambda n, a: (
                f"<|start|>assistant<|channel|>commentary to=functions.{n} <|constrain|>json"
                f"<|message|>{dumps(a)}<|call|>"
            )
        ),
        "sglang:gpt-oss",
        _HARMONY,
        _harmony_message,
    ),
    _MUSE,
    _MUSE._replace(names="muse_glimmer* sglang:muse"),
    Template(
        _within("", _each(_inkling), "<|content_model_end_sampling|>"),
        "inkling* sglang:inkling sglang:inkling2",
        "<|message_model|> <|content_thinking|> <|content_text|> <|content_invoke_tool_json|> "
        "<|end_message|> <|content_model_end_sampling|>",
        lambda text, calls: f"<|message_model|><|content_text|>{text}<|end_message|>{calls}",
    ),
    Template(
        _each(lambda n, a: f"<ctrl3>{_compact({'name': n, 'arguments': a})}<ctrl4>"),
        "ergo* sglang:ergo",
        "<ctrl0> <ctrl1> <ctrl2> <ctrl3> <ctrl4> <ctrl5>",
    ),
    Template(
        _command,
        "cohere_command3* cohere_command4* sglang:cohere_command4",
        _COHERE,
        _command_message,
    ),
    Template(
        _each(lambda n, a: f"<|function_call|>{_json_call(n, a)}"),
        "gigachat3* sglang:gigachat3",
        "<|function_call|> <|message_sep|> <|role_sep|>",
        most_calls=1,
    ),
    Template(
        _each(
            lambda n, a: (
                f"<|action_start|> <|plugin|>\n{_json_call(n, a, 'parameters')}<|action_end|>"
            )
        ),
        "sglang:interns1",
        "<|action_start|> <|plugin|> <|action_end|>",
    ),
    _hunyuan("hy_v3* sglang:hunyuan", ":6124c78e", "\n"),
    _hunyuan("hy_v4* sglang:hunyuan", ":6124c78e", ""),
    _STEP3,
    _STEP3._replace(names="sglang:step3", lost="<"),
    Template(
        _within("<ifm|tool_calls>\n", _glm("\n", *_K2), "\n</ifm|tool_calls>"),
        "k2_horizon* sglang:k2_horizon",
        _tags("ifm|tool_calls", *_K2),
    ),
    Template(
        _within("<ifm|tool_calls>\n", _hermes("ifm|tool_call", ""), "\n</ifm|tool_calls>"),
        "k2_horizon_json sglang:k2_horizon_json",
        _tags("ifm|tool_calls", *_K2),
    ),
    Template(
        _each(
            lambda n, a: (
                "<dots_function_call>\n" + _invoke(pad="\n")(n, a) + "\n</dots_function_call>"
            ),
            "\n",
        ),
        "dots* sglang:dots",
        _tags("dots_function_call"),
    ),
    Template(_each(_minicpm, "\n"), "minicpm5* sglang:minicpm5", "<![CDATA["),
    Template(
        _each(
            lambda n, a: f"<start_function_call>call:{n}{_gemma(a, '<escape>')}<end_function_call>"
        ),
        "functiongemma*",
        "<start_function_call> <end_function_call> <escape>",
    ),
    Template(_dsml("tool_calls", mark=GCML), "sglang:gigachat35 sglang:gigachat4", GCML),
    Template(_invokes("ernie:tool_call"), "sglang:ernie55", _tags("ernie:tool_call")),
    Template(
        _glm("", "iquest_tool_call"), "sglang:iquest_q1", f"{_GLM} {_tags('iquest_tool_call')}"
    ),
    Template(_glm(""), "sglang:spark25", _GLM),
    Template(_glm("\n"), "sglang:poolside_v1", _GLM),
    Template(
        _glm("", key="param_key", value="param_value"),
        "sglang:xing4_0",
        _tags("tool_call", "param_key", "param_value"),
    ),
]


def small_tokenizer(special, plain=()):
    """A token per byte, a stop token and these. Returns it with its Vocabulary."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([STOP, *special])
    tokenizer.add_tokens(list(plain))
    stop_tokens = [tokenizer.token_to_id(STOP)]
    return tokenizer, dataclasses.replace(read_vocabulary(tokenizer), stop_tokens=stop_tokens)
