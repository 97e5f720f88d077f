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
DSML, M3, QUOTE = f"{BAR}DSML{BAR}", "]<]minimax[>[", '<|"|>'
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


def _dsml(block, space=""):
    def call(name, arguments):
        members = "\n".join(
            f'<{DSML}{space}parameter name="{k}" string="{dumps(isinstance(v, str))}">'
            f"{_raw(v)}</{DSML}{space}parameter>"
            for k, v in arguments.items()
        )
        return f'<{DSML}{space}invoke name="{name}">\n{members}\n</{DSML}{space}invoke>\n'

    return _within(f"\n\n<{DSML}{block}>\n", _each(call), f"</{DSML}{block}>")


def _minimax(name, arguments):
    members = "".join(
        f'<parameter name="{k}">{_raw(v)}</parameter>\n' for k, v in arguments.items()
    )
    return f'<invoke name="{name}">\n{members}</invoke>\n'


def _m3(value):
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else [("item", item) for item in value]
        return "".join(f"{M3}<{key}>{_m3(item)}{M3}</{key}>" for key, item in pairs)
    return _raw(value)


def _glm(nl):
    def call(name, arguments):
        members = "".join(
            f"<arg_key>{k}</arg_key>{nl}<arg_value>{_raw(v)}</arg_value>{nl}"
            for k, v in arguments.items()
        )
        return f"<tool_call>{name}{nl}{members}</tool_call>"

    return _each(call, nl)


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return QUOTE + value + QUOTE if isinstance(value, str) else dumps(value)


def _pythonic(show, between=", "):
    return _each(lambda n, a: f"{n}({', '.join(f'{k}={show(v)}' for k, v in a.items())})", between)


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
    # The names under which maskd takes it. Those of vLLM's parsers end with "*".
    names: str
    special_tokens: str = ""
    # A message that has this text, and then these calls.
    with_text: Callable[[str, str], str] = lambda text, calls: text + calls
    most_calls: int | None = None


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
TEMPLATES = [
    Template(
        _hermes("tool_call", "\n"),
        "qwen_3 hermes* qwen3_json* ernie45* granite4* ripple*",
        _TOOL_CALL,
    ),
    Template(_hermes("tool_call", ""), "exaone", _TOOL_CALL),
    Template(
        _hermes("longcat_tool_call", "\n"), "longcat*", "<longcat_tool_call> </longcat_tool_call>"
    ),
    Template(
        _each(lambda n, a: _json_call(n, a, "parameters"), "; "),
        "llama llama3_json* llama4_json*",
        "<|python_tag|>",
        lambda text, calls: text + "<|python_tag|>" * bool(calls) + calls,
    ),
    Template(
        _each(lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{dumps(a)}"), "mistral*", "[TOOL_CALLS] [ARGS]"
    ),
    Template(_json_list("[TOOL_CALLS] "), "mistral*", "[TOOL_CALLS]"),
    Template(_within("[", _pythonic(repr), "]"), "pythonic*", with_text=_instead),
    Template(
        _within("<|python_start|>[", _pythonic(dumps), "]<|python_end|>"),
        "llama4_pythonic*",
        "<|python_start|> <|python_end|>",
        _instead,
    ),
    Template(
        _within("<|tool_call_start|>[", _pythonic(repr), "]<|tool_call_end|>"),
        "lfm2*",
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
        "apertus*",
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
        "kimi kimi_k2*",
        " ".join(f"<|tool_{name}|>" for name in _KIMI),
    ),
    Template(
        _within(
            "<|close|>response<|sep|><|open|>tools<|sep|>",
            _numbered(_kimi_k3),
            "<|close|>tools<|sep|><|close|>message<|sep|>",
        ),
        "kimi_k3*",
        "<|open|> <|close|> <|sep|>",
        lambda text, calls: text + (calls or "<|close|>response<|sep|><|close|>message<|sep|>"),
    ),
    Template(
        _deepseek_json(
            lambda n, a: f"function{_deepseek('sep')}{n}\n```json\n{dumps(a)}\n```", "\n"
        ),
        "deepseek_r1 deepseek_v3*",
        _DEEPSEEK,
    ),
    Template(
        _deepseek_json(lambda n, a: n + _deepseek("sep") + dumps(a), ""),
        "deepseek_v3_1 deepseek_v31*",
        _DEEPSEEK,
    ),
    Template(_dsml("function_calls"), "deepseek_v3_2 deepseek_v32*", DSML),
    Template(_dsml("tool_calls"), "deepseek_v4*", DSML),
    Template(_dsml(" calls", " "), "deepseek_v4_1 deepseek_v41*", DSML),
    Template(
        _qwen("tool_call"),
        "qwen_3_coder qwen_3_5 qwen3_coder* qwen3_xml* step3p5* step5* granite_toolcall_parser*",
        _TOOL_CALL,
    ),
    Template(_qwen("seed:tool_call"), "seed_oss*", "<seed:tool_call> </seed:tool_call>"),
    Template(
        _qwen("zyphra_tool_call"), "zaya* zaya_xml*", "<zyphra_tool_call> </zyphra_tool_call>"
    ),
    Template(_qwen("tool_call", ""), "mimo*", _TOOL_CALL),
    Template(
        _within("\n<minimax:tool_call>\n", _each(_minimax), "</minimax:tool_call>"),
        "minimax minimax_m2*",
        "<minimax:tool_call> </minimax:tool_call>",
    ),
    Template(
        _within(
            f"{M3}<tool_call>\n",
            _each(lambda n, a: f'{M3}<invoke name="{n}">{_m3(a)}{M3}</invoke>\n'),
            f"{M3}</tool_call>",
        ),
        "minimax_m3*",
        M3,
    ),
    Template(_glm(""), "glm_4_7 glm47*", _GLM),
    Template(_glm("\n"), "glm45* ling3* poolside_v1*", _GLM),
    Template(
        _each(lambda n, a: f"<|tool_call>call:{n}{_gemma(a)}<tool_call|>"),
        "gemma_4 gemma4*",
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
    ),
    Template(
        _each(
            lambda n, a: (
                f" to=functions.{n}<|channel|>commentary json<|message|>{dumps(a)}<|call|>"
            ),
            "<|start|>assistant",
        ),
        "harmony openai*",
        "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>",
        lambda text, calls: (
            f"<|channel|>analysis<|message|>{text}<|end|><|start|>assistant{calls}"
            if calls
            else f"<|channel|>final<|message|>{text}<|return|>"
        ),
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
