import json
import socket

import pytest
from support import closed, passes

import maskd_client as mc

# Masks keep only scalars distinct.
TAGS = {"type": "array", "items": {"type": ["string", "array"]}, "uniqueItems": True}


def finish(client, grammar, text):
    """Samples the text one mask at a time, as an engine would."""
    ids = {piece: token for token, piece in enumerate(client.vocabulary.tokens)}
    seq = client.open(grammar)
    for token in [*(ids[bytes([byte])] for byte in text.encode()), client.stop_tokens[0]]:
        client.step([seq], drafts=[[ids[b"}"], client.stop_tokens[0]]]).wait()
        seq.accept([token])
    assert seq.finished
    return seq.error


@pytest.mark.parametrize(
    ("schema", "pointer", "advice"),
    [
        (closed(**{"a/b": TAGS}), "/properties/a~1b/uniqueItems", "best_effort=True"),
        ({"pattern": r"(a)\1"}, "/pattern", "back-reference"),
        ({"patternProperties": {r"\bx": {}}}, "/patternProperties", "word boundary"),
        ({"type": "object", "minProperties": 2000}, "/minProperties", "declare them"),
        ({"multipleOf": 7919}, "/multipleOf", "rounder"),
        (
            {"anyOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False},
            "/unevaluatedProperties",
            "close each",
        ),
        (
            closed(n={"type": "integer", "minimum": 0.2, "maximum": 0.8}),
            "/properties/n/maximum",
            "no value",
        ),
        ({"type": "string", "pattern": "^ab$", "minLength": 3}, "/minLength", "no value"),
        ({"type": "array", "items": False, "minItems": 1}, "/items", "no value"),
        ({"type": "array", "contains": {}, "maxContains": 0}, "/contains", "no value"),
        (closed(again={"$ref": "#"}), "/properties/again/$ref", "optional"),
        ({"allOf": [{"$ref": "#"}]}, "", "break the cycle"),
        ({"$ref": "#/$defs/missing"}, "/$ref", "not in this document"),
        ({"items": {"type": "text"}}, "/items/type", "must be one of"),
        ({"properties": {"a": {"required": "a"}}}, "/properties/a/required", "list of names"),
        ({"maxLength": -1}, "/maxLength", "whole number"),
        ({"pattern": "("}, "/pattern", "regular expression"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "/$schema", "too old"),
    ],
)
def test_a_refusal_says_where_and_what_to_do(bytewise, schema, pointer, advice):
    with pytest.raises(mc.GrammarError, match=advice) as caught:
        bytewise.compile(mc.JsonSchema(schema))
    error = caught.value
    assert (error.pointer, error.keyword, error.tool) == (
        pointer,
        pointer.rpartition("/")[2] or None,
        None,
    )
    assert f"#{pointer}" in str(error)


@pytest.mark.slow
def test_too_many_cases_are_refused_and_not_tried(bytewise):
    schema = {"dependentRequired": {f"a{n}": [f"b{n}"] for n in range(30)}}
    with pytest.raises(mc.GrammarError, match="more than 512 cases"):
        bytewise.compile(mc.JsonSchema(schema))


def test_what_no_output_can_reach_is_not_held_against_a_schema(bytewise):
    schema = {
        "type": "integer",
        "uniqueItems": True,
        "pattern": r"\b",
        "$defs": {"unused": {"$ref": "x"}},
    }
    assert bytewise.compile(mc.JsonSchema(schema)).exact


def test_a_reference_never_opens_a_file_or_a_url(bytewise, tmp_path):
    (tmp_path / "s.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for target in (
            f"http://127.0.0.1:{server.getsockname()[1]}/s",
            (tmp_path / "s.json").as_uri(),
        ):
            with pytest.raises(mc.GrammarError, match="nothing is fetched"):
                bytewise.compile(mc.JsonSchema({"$ref": target}), best_effort=True)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_best_effort_enforces_what_it_can_and_validates_the_rest(bytewise, backend):
    grammar = bytewise.compile(mc.JsonSchema(closed(tags=TAGS), best_effort=True), backend)
    assert not grammar.exact
    assert [(e.keyword, e.pointer) for e in grammar.unenforced] == [
        ("uniqueItems", "/properties/tags/uniqueItems")
    ]
    assert not passes(bytewise, grammar, '{"tags": [1]}')
    assert finish(bytewise, grammar, '{"tags": ["a", "b"]}') is None
    error = finish(bytewise, grammar, '{"tags": ["a", "a"]}')
    assert isinstance(error, mc.ValidationFailed)
    assert "uniqueItems at $.tags" in str(error)


def test_best_effort_leaves_an_exact_schema_exact(bytewise):
    assert bytewise.compile(mc.JsonSchema({"type": "null"}), best_effort=True).exact


TOOLS = [
    {"type": "function", "function": {"name": "ping", "parameters": closed(n={"type": "integer"})}},
    {"type": "function", "function": {"name": "label", "parameters": closed(tags=TAGS)}},
]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_a_refusal_names_the_tool(bytewise):
    content = {"type": "json_schema", "json_schema": closed(tags=TAGS)}
    tag = {"format": {"type": "tag", "begin": "<function=label>", "content": content, "end": "."}}
    for spec in (mc.Tools(TOOLS), mc.StructuralTag(tag)):
        with pytest.raises(mc.GrammarError, match="tool 'label': uniqueItems") as caught:
            bytewise.compile(spec)
        assert (caught.value.tool, caught.value.pointer) == (
            "label",
            "/properties/tags/uniqueItems",
        )


def test_best_effort_validates_each_call_of_the_tools_that_need_it(bytewise, backend):
    grammar = bytewise.compile(mc.Tools(TOOLS, best_effort=True), backend)
    good, bad = call("label", tags=["a", "b"]), call("label", tags=["a", "a"])
    assert [error.tool for error in grammar.unenforced] == ["label"]
    assert finish(bytewise, grammar, f'["a", "a"] {good}{call("ping", n=1)}') is None
    for text in (bad + good, good + bad):
        assert "the call of 'label' violates uniqueItems" in str(finish(bytewise, grammar, text))


def test_a_schema_inside_lark_is_lowered_too(bytewise):
    lark = 'start: "v=" %json {"oneOf": [{"maximum": 5}, {"minimum": 3}], "type": "integer"} ";"'
    grammar = bytewise.compile(mc.Lark(lark))
    assert [passes(bytewise, grammar, f"v={n};") for n in (1, 4, 9)] == [True, False, True]
    grammar = bytewise.compile(mc.Lark(f"start: %json {json.dumps(TAGS)}"), best_effort=True)
    assert finish(bytewise, grammar, '["a"]') is None
    assert isinstance(finish(bytewise, grammar, '["a", "a"]'), mc.ValidationFailed)


def test_a_lark_grammar_that_can_never_finish_is_refused(bytewise, backend):
    for name in ("auto", backend):
        with pytest.raises(mc.GrammarError, match="never finish"):
            bytewise.compile(mc.Lark('start: "a" | loop\nloop: %json {} loop'), name)


def test_the_final_check_reads_a_schema_as_the_masks_do(bytewise):
    old_tuple = {"type": "array", "items": [{"multipleOf": 0.01}, TAGS]}
    grammar = bytewise.compile(mc.JsonSchema(old_tuple), best_effort=True)
    assert finish(bytewise, grammar, '[0.07, ["a"]]') is None
    assert "uniqueItems" in str(finish(bytewise, grammar, '[0.07, ["a", "a"]]'))
