"""Arguments that a parser could misread, and tools that cannot be read."""

import json

import pytest
from support import closed
from tool_templates import TEMPLATES

import maskd_client as mc
from maskd.grammar.arguments import gemma

WRITE = {n.rstrip("*"): t.write for t in reversed(TEMPLATES) for n in t.names.split()}
INT, TEXT = {"type": "integer"}, {"type": "string"}
GOOD = {"name": "good", "parameters": closed(n=INT)}


def text_or(other):
    return {"anyOf": [TEXT, other]}


def list_of(items, **more):
    return {"type": "array", "items": items, **more}


def passing(marked, name, member, values, backend="auto", **options):
    spec = mc.Tools([{"name": "f", "parameters": closed(v=member)}], format=name, **options)
    grammar = marked.compile(spec, backend)
    return [v for v in values if not marked.error(grammar, WRITE[name]([("f", {"v": v})]))]


BRACKETS = ["[todo] a", "[1] b", "[ ] c", "[1], [2]", "[[d]]", "{e}", "{ f }", '"g" or "h"', "007"]


@pytest.mark.parametrize(
    ("other", "good", "bad"),
    [
        (
            list_of(TEXT, maxItems=2),
            [*BRACKETS, '["a"] b', ["a", "b"], []],
            [[1], ["a"] * 3, [["a"]], {"a": [1]}, 12, "true", '"\\ud83d"'],
        ),
        (list_of(INT | {"minimum": 1}), [*BRACKETS, [1, 2]], [[0], ["a"]]),
        ({"type": "array"}, [*BRACKETS, [1, {"a": []}]], [{}, '["\\ud83d"]']),
        (
            list_of(closed(a=INT, b=INT)),
            ["[todo] a", "[1] b", [{"b": 1, "a": 2}]],
            [[{"a": 1}], [1]],
        ),
        (list_of(TEXT, uniqueItems=True), ["[todo] a", "[1] b", ["a", "b"]], [["a", "a"]]),
        ({"type": "object"}, ["[todo] a", "{e}", {"a": {"b": 1}}], [[1]]),
        (INT | {"minimum": 10}, ["1.5", "[1]", 10], [9, "09"]),
    ],
)
def test_a_raw_string_may_be_anything_but_a_forbidden_value(marked, other, good, bad):
    assert passing(marked, "qwen3_xml", text_or(other), good + bad) == good


def test_so_it_may_on_either_backend(marked, backend):
    good = ["[1] b", ["a"]]
    assert passing(marked, "qwen3_xml", text_or(list_of(TEXT)), [*good, [1]], backend) == good


@pytest.mark.parametrize("name", ["deepseek_v32", "gemma4", "kimi_k2", "qwen3_xml"])
def test_a_typed_string_is_not_one_that_the_parser_converts(marked, name):
    member = closed(ids=list_of(text_or(list_of(TEXT))))
    good = [{"ids": ["A12", "007", ["12345"]]}]
    bad = [{"ids": [text]} for text in ("12345", "true", "[1]")]
    assert passing(marked, name, member, good + bad) == good
    assert passing(marked, "hermes", member, bad) == bad


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("gemma4", ["filter[a][b]", "a&b", 'say "hi"', "a>b", "a<=b", "a b"], ["a:b", "a]", " a"]),
        ("qwen3_xml", ["filter[a]", "a&b", 'say "hi"', "a:b"], ["a>b"]),
        ("glm47", ["a<=b", "a]"], ["<arg_value>"]),
    ],
)
def test_an_undeclared_key_is_any_that_the_parser_reads(marked, name, good, bad):
    parameters = {"type": "object", "additionalProperties": TEXT}
    grammar = marked.compile(mc.Tools([{"name": "f", "parameters": parameters}], format=name))
    texts = [WRITE[name]([("f", {key: "x"})]) for key in good + bad]
    assert marked.passing(grammar, texts) == texts[: len(good)]


def test_an_undeclared_key_has_its_formats_escapes(marked):
    grammar = marked.compile(mc.Tools([{"name": "f", "parameters": {}}], format="kimi_k3"))
    call = WRITE["kimi_k3"]([("f", {"KEY": "x"})])
    texts = [call.replace("KEY", key) for key in ("a&amp;b", "a&b")]
    assert marked.passing(grammar, texts) == texts[:1]


def test_gemmas_arguments_are_read_back():
    text = '{a,b:[1,{/u/{id}:<|"|>x:{,<|"|>,c[0]:{}},[]], d: null }'
    expected = {"a,b": [1, {"/u/{id}": "x:{,", "c[0]": {}}, []], "d": None}
    assert gemma.read(text, '<|"|>', str) == expected


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml"])
def test_an_object_that_lists_nothing_is_free_form_unless_it_is_the_arguments(marked, name):
    empty = {"type": "object", "properties": {}}
    kept = closed(n=INT) | {"x-kubernetes-preserve-unknown-fields": True}
    del kept["additionalProperties"]
    assert passing(marked, name, empty, [{}, {"a": [1]}, [1]]) == [{}, {"a": [1]}]
    assert passing(marked, name, kept, [{"n": 1, "a": 2}, {"n": "1"}]) == [{"n": 1, "a": 2}]
    for parameters in (empty, {"$ref": "#/$defs/none", "$defs": {"none": empty}}):
        grammar = marked.compile(mc.Tools([{"name": "f", "parameters": parameters}], format=name))
        texts = [WRITE[name]([("f", given)]) for given in ({}, {"a": 1})]
        assert marked.passing(grammar, texts) == texts[:1]


MISSING = {"$ref": "#/components/schemas/Missing"}
PASTED = {"$ref": "#/$defs/K", "$defs": {"K": closed(k={"$ref": "#/$defs/N"}), "N": INT}}
MANY = {f"p{n}": MISSING for n in range(40)}


@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        (closed(a=MISSING, n=INT), [{"a": "x", "n": 1}], [{"a": "x", "n": "x"}]),
        ({"properties": MANY | {"n": INT}}, [{"p39": "x"}], [{"n": "x"}]),
        (closed(a=list_of(PASTED)), [{"a": [{"k": 1}]}], [{"a": [{"k": "x"}]}]),
        (closed(a={"oneOf": [MISSING, TEXT]}), [{"a": "x"}], [{}]),
        (closed(a={"type": "text"}, n=INT | {"minimum": []}), [{"a": "x", "n": 1}], [{"a": "x"}]),
        (closed(a=TEXT | {"pattern": "("}), [{"a": "x"}], [{}]),
        (closed(n=INT | {"maximum": float("inf")}), [{"n": 1}], [{"n": "x"}]),
        ("none", [{"a": "x"}], []),
        (closed(n=INT | {"minimum": 2, "maximum": 1}), [], [{"n": 2}]),
        (closed(**{"a>b": INT}), [], [{"a": 1}]),
        ({"type": "string"}, [], [{}]),
    ],
)
def test_with_best_effort_no_tool_fails_its_list(marked, parameters, good, bad):
    tools = json.dumps([{"name": "f", "parameters": parameters}, GOOD])
    with pytest.raises(mc.GrammarError):
        marked.compile(mc.Tools(tools, format="qwen3_xml"))
    grammar = marked.compile(mc.Tools(tools, format="qwen3_xml", best_effort=True))
    assert {problem.tool for problem in grammar.unenforced} == {"f"}
    calls = [("good", {"n": 1}), *[("f", given) for given in good + bad], ("good", {"n": "x"})]
    texts = [WRITE["qwen3_xml"]([call]) for call in calls]
    assert marked.passing(grammar, texts) == texts[: 1 + len(good)]


def test_with_best_effort_a_tool_that_cannot_be_named_is_left_out(marked):
    unnamed = {"name": "get-user"}
    custom = {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex"}}
    broken = custom | {"name": "d", "format": custom["format"] | {"definition": "("}}
    tools = [unnamed, {"type": "web_search"}, GOOD, GOOD, custom, broken]
    grammar = marked.compile(mc.Tools(tools, format="pythonic", best_effort=True))
    assert [problem.tool for problem in grammar.unenforced] == ["c", "d", None, None, "get-user"]
    texts = ["[good(n=1)]", '[c(input="x"), d(input="y")]', "[get-user()]"]
    assert marked.passing(grammar, texts) == texts[:2]
    alone = marked.compile(mc.Tools([unnamed], format="pythonic", best_effort=True))
    assert marked.passing(alone, ["Hello", texts[2]]) == ["Hello"]
    with pytest.raises(mc.GrammarError, match="rename the tool"):
        marked.compile(mc.Tools([unnamed], "required", format="pythonic", best_effort=True))
