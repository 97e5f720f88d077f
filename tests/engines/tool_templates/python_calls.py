"""Families that write a call as in Python, or as Gemma does."""

from tool_templates.writing import QUOTE, Template, dumps, each_call, instead, within


def _gemma(value, quote=QUOTE):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(_gemma(item, quote) for item in value)}]"
    return quote + value + quote if isinstance(value, str) else dumps(value)


def _pythonic(show, between=", "):
    return each_call(
        lambda n, a: f"{n}({', '.join(f'{k}={show(v)}' for k, v in a.items())})", between
    )


TEMPLATES = [
    Template(within("[", _pythonic(repr), "]"), "pythonic*", with_text=instead),
    Template(
        within("<|python_start|>[", _pythonic(dumps), "]<|python_end|>"),
        "llama4_pythonic* sglang:pythonic",
        "<|python_start|> <|python_end|>",
        instead,
    ),
    Template(
        within("<|tool_call_start|>[", _pythonic(repr), "]<|tool_call_end|>"),
        "lfm2* sglang:lfm2",
        "<|tool_call_start|> <|tool_call_end|>",
    ),
    Template(
        within("<function_calls>", _pythonic(dumps, "\n"), "</function_calls>"),
        "olmo3*",
        "<function_calls> </function_calls>",
    ),
    Template(
        each_call(lambda n, a: f"<|tool_call>call:{n}{_gemma(a)}<tool_call|>"),
        "gemma_4 gemma4* sglang:gemma4",
        f"<|tool_call> <tool_call|> {QUOTE}",
    ),
    Template(
        each_call(
            lambda n, a: f"<start_function_call>call:{n}{_gemma(a, '<escape>')}<end_function_call>"
        ),
        "functiongemma*",
        "<start_function_call> <end_function_call> <escape>",
    ),
]
