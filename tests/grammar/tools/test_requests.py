"""The shapes of tools and of tool_choice, and custom tools."""

import pytest
from tool_templates import TEMPLATES

import maskd_client as mc

WRITE = {t.names.split()[0].rstrip("*"): t.write for t in TEMPLATES}
PATCH = r"""
start: "BEGIN" LF line+ "END"
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
SUMS = r"""
start: sum
sum: sum "+" term | term
term: /[0-9]+/ | "(" sum ")" | "\"" /[^"]*/ "\""
%ignore " "
"""


def custom(syntax, definition):
    form = {"type": "grammar", "syntax": syntax, "definition": definition}
    return [{"type": "custom", "name": "f", "format": form}]


@pytest.mark.parametrize("name", ["qwen_3", "qwen_3_coder", "gemma_4", "deepseek_v4"])
@pytest.mark.parametrize(
    ("tools", "good", "bad"),
    [
        (custom("regex", r'\d\d:"é"'), ['06:"é"'], ["6", '06:"é"x']),
        (
            custom("lark", PATCH),
            ['BEGIN\n+a < "b"\n-\nEND'],
            ["BEGIN\nEND", "BEGIN\n+<tool_call>\nEND"],
        ),
        (custom("lark", SUMS), ['(1 + (22+"a\nb"))'], ["(1", "1)", '"<tool_call>"']),
    ],
    ids=["regex", "regular", "recursive"],
)
def test_a_custom_tool_keeps_its_grammar(marked, name, tools, good, bad):
    marker = {"gemma_4": "<|tool_call>", "deepseek_v4": "<\uff5cDSML\uff5c"}.get(
        name, "<tool_call>"
    )
    texts = [WRITE[name]([("f", {"input": t.replace("<tool_call>", marker)})]) for t in good + bad]
    grammar = marked.compile(mc.Tools(tools, "required", format=name))
    assert marked.passing(grammar, [*texts, WRITE[name]([("f", {})])]) == texts[: len(good)]


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        (None, "abc"),
        ({"type": "custom", "custom": {"name": "b"}}, "b"),
        ({"type": "function", "name": "a"}, "a"),
        ({"type": "allowed_tools", "mode": "required", "tools": [{"name": "c"}]}, "c"),
        (
            {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "a"}}]},
            },
            "a",
        ),
    ],
)
def test_the_shapes_of_tools_and_choices(marked, choice, allowed):
    nested = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "x"}}
    tools = [
        {"type": "function", "function": {"name": "a", "parameters": {"required": ["input"]}}},
        {"type": "custom", "custom": {"name": "b", "format": nested}},
        {"type": "custom", "name": "c"},
    ]
    calls = {name: WRITE["qwen_3"]([(name, {"input": "x"})]) for name in "abc"}
    grammar = marked.compile(mc.Tools(tools, choice))
    texts = [*calls.values(), calls["b"].replace('"x"', '"y"')]
    assert marked.passing(grammar, texts) == [calls[name] for name in allowed]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (mc.Tools(custom("lark", "start: missing")), "tool 'f': bad lark"),
        (
            mc.Tools(custom("lark", 'start: "a" start')),
            "tool 'f': bad lark: line 1: it matches no text",
        ),
        (mc.Tools(custom("regex", "(")), "tool 'f': bad regex"),
        (mc.Tools(custom("peg", "a")), "tool 'f': its format must be"),
        (mc.Tools([{"name": "f"}], "sometimes"), "tool_choice must be"),
        (mc.Tools('[{"name": "f"},]'), "remove the comma"),
        (mc.Tools('[{"name": "f"}] x'), "not valid JSON"),
        (mc.Tools([{"name": "f", "parameters": {"type": "null"}}], format="mimo"), "an object"),
        (mc.Tools([{"name": "f"}], response_format={"type": "structural_tag"}), "json_object or"),
    ],
)
def test_bad_requests_are_refused(marked, spec, message):
    with pytest.raises(mc.GrammarError, match=message):
        marked.compile(spec)
