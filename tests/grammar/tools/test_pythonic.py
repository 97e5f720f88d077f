"""Calls in Python's syntax, where it differs from JSON."""

import pytest
from support import closed
from tool_templates.tokenizer import small_tokenizer

import maskd_client as mc

TEXT = {"type": "string"}


def check(marked, parameters, good, bad, backend="llguidance", format="pythonic", **options):
    tools = [{"name": "f", "parameters": parameters}]
    grammar = marked.compile(mc.Tools(tools, "required", format=format, **options), backend)
    call = "<function_calls>f({})</function_calls>" if format == "olmo3" else "[f({})]"
    good, bad = [call.format(text) for text in good], [call.format(text) for text in bad]
    assert marked.passing(grammar, good + bad) == good


def test_strings_take_either_quote_and_only_escapes_that_python_reads_alike(marked, backend):
    good = ["s='a\"'", 's="a\'"', r"s='\'\n'", r's="\u00e9\\"']
    bad = ["s='a\"", r's="\/"', r's="\ud83d\ude00"', "s='a\n'", "s='abc'", "s='''"]
    check(marked, closed(s=TEXT | {"maxLength": 2}), good, bad, backend)


def test_a_pattern_and_listed_values_hold_in_either_quote(marked, backend):
    schema = closed(p=TEXT | {"pattern": "^['\"x]$"}, e={"enum": ["a'\"", True, None]})
    good = [r"""p='\'', e='a\'"'""", r'''p="'", e="a'\""''', "p='\"', e=True", "p='x', e=null"]
    bad = ["p='y', e=None", r"p='\u0078', e=None", "p='x', e=False", "p='x', e='a'"]
    check(marked, schema, good, bad, backend)


def test_a_second_spelling_does_not_make_a_value_distinct(marked):
    distinct = {"type": "array", "uniqueItems": True}
    schema = closed(
        free=distinct | {"items": TEXT},
        listed=distinct | {"items": {"enum": ["a", True]}},
        named=closed(k={"type": "null"}) | {"additionalProperties": {"type": "null"}},
    ) | {"required": []}
    good = ['free=["a", "b"]', "listed=['a', true]", "named={'k': None, \"j\": None}"]
    bad = ["free=[\"a\", 'a']", r'free=["a", "\u0061"]', r"""free=["'", "\'"]"""]
    bad += ["listed=['a', \"a\"]", "listed=[True, true]", "named={'k': None, \"k\": None}"]
    check(marked, schema, good, bad)


def test_only_names_that_python_reads_are_written(marked):
    schema = {"properties": {"from": TEXT, "a-b": TEXT}, "additionalProperties": TEXT}
    bad = ["from=''", "a-b=''", "class=''", "1a=''", "a='', a=''"]
    check(marked, schema, ["", "fromage='', b2=''"], bad)
    for tool, reason in (
        ({"name": "get-user"}, "rename the tool"),
        ({"name": "import"}, "rename the tool"),
        ({"name": "f", "parameters": schema | {"required": ["from"]}}, "such as 'from'"),
        ({"name": "f", "parameters": {"type": "array"}}, "must be an object"),
    ):
        with pytest.raises(mc.GrammarError, match=reason) as refusal:
            marked.compile(mc.Tools([tool], format="pythonic"))
        assert refusal.value.tool == tool["name"]


def test_an_olmo_call_stays_on_one_line(marked):
    good, bad = [r'a="\u2028", b=""'], ['a="\u2028", b=""', 'a="",\nb=""']
    check(marked, closed(a=TEXT, b=TEXT), good, bad, format="olmo3", whitespace="flexible")


@pytest.mark.parametrize("definition", ['start: /[a"]+/', 'start: "\\"" start "a" | "a"'])
def test_a_custom_tools_input_is_a_string_with_escapes(marked, definition):
    syntax = {"type": "grammar", "syntax": "lark", "definition": definition}
    spec = mc.Tools([{"type": "custom", "name": "f", "format": syntax}], format="pythonic")
    texts = [r'[f(input="\"aa")]', '[f(input=""aa")]', '[f(input="b")]']
    assert marked.passing(marked.compile(spec), texts) == texts[:1]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("pythonic", ["See [f()]", "[f(),f()]"], ["[g()]", " [f()]", "[f()] done"]),
        ("llama4_pythonic", ["[f()]", "See [1]"], ["<|python_start|>[f()]", "[1]"]),
        ("olmo3", ["So f() it is", "f (x)"], ["f()", "\ng(a=1)"]),
        ("xlam", ["See [1], `x`"], [" [1]", "So ```[]```", "<tool_call>[]"]),
    ],
)
def test_free_text_cannot_begin_as_a_call_does(marked, name, good, bad):
    grammar = marked.compile(mc.Tools([{"name": "f"}], format=name))
    assert marked.passing(grammar, good + bad) == good


def test_one_token_cannot_bring_a_repeated_or_missing_argument(daemon):
    good, bad = ["(a=1, b=1", "(b=1, a=1)"], ["(b=1, b=", "(b=1)", "(a=1, a="]
    tokenizer, vocabulary = small_tokenizer([], good + bad)
    schema = closed(a={"type": "integer"}) | {"additionalProperties": {"type": "integer"}}
    spec = mc.Tools([{"name": "f", "parameters": schema}], "required", format="pythonic")
    with mc.connect(daemon.target, vocabulary) as client, client.open(client.compile(spec)) as seq:
        seq.accept(tokenizer.encode("[f").ids)
        [mask] = client.step([seq]).bitmask()
    ids = {text: tokenizer.token_to_id(text) for text in good + bad}
    assert [text for text, n in ids.items() if mask[n // 32] >> n % 32 & 1] == good
