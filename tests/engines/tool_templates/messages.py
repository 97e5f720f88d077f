"""Families whose calls are messages or sections of their own."""

from tool_templates.writing import (
    Template,
    compact,
    dumps,
    each_call,
    invoke,
    numbered,
    unquoted,
    within,
)


def _muse(name, arguments):
    block = f"<atem:function_calls>\n{invoke('atem:')(name, arguments)}\n</atem:function_calls>"
    return f" to={name}<|message|>{block}"


def _muse_message(text, calls):
    if calls:
        return f" to=self<|message|>{text}<|eom|><|start|>assistant{calls}"
    return f" to=user<|message|>{text}<|eot|>"


def _inkling(name, arguments):
    call = compact({"name": name, "args": arguments})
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


def _cohere_values(container):
    pairs = container.items() if isinstance(container, dict) else [(None, v) for v in container]
    written = ""
    for key, value in pairs:
        kind = {str: "raw", dict: "dict", list: "list"}.get(type(value), "json")
        inside = _cohere_values(value) if kind in ("dict", "list") else unquoted(value)
        name = "" if key is None else f' name="{key}"'
        written += f'<cofl:value{name} type="{kind}">{inside}</cofl:value>'
    return written


def _kimi_k3(index, name, arguments):
    kinds = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    members = "".join(
        f'<|open|>argument key="{k}" type="{kinds.get(type(v), "number")}"<|sep|>{unquoted(v)}'
        "<|close|>argument<|sep|>"
        for k, v in arguments.items()
    )
    return f'<|open|>call tool="{name}" index="{index + 1}"<|sep|>{members}<|close|>call<|sep|>'


_MUSE = Template(
    within("", each_call(_muse, "<|eom|><|start|>assistant"), "<|eot|>"),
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
        within(
            "<|close|>response<|sep|><|open|>tools<|sep|>",
            numbered(_kimi_k3),
            "<|close|>tools<|sep|><|close|>message<|sep|>",
        ),
        "kimi_k3* sglang:kimi_k3",
        "<|open|> <|close|> <|sep|>",
        lambda text, calls: text + (calls or "<|close|>response<|sep|><|close|>message<|sep|>"),
    ),
    Template(
        within(
            "<cofl:tool_calls>",
            numbered(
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
        each_call(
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
        each_call(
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
        within("", each_call(_inkling), "<|content_model_end_sampling|>"),
        "inkling* sglang:inkling sglang:inkling2",
        "<|message_model|> <|content_thinking|> <|content_text|> <|content_invoke_tool_json|> "
        "<|end_message|> <|content_model_end_sampling|>",
        lambda text, calls: f"<|message_model|><|content_text|>{text}<|end_message|>{calls}",
    ),
    Template(
        _command,
        "cohere_command3* cohere_command4* sglang:cohere_command4",
        _COHERE,
        _command_message,
    ),
]
