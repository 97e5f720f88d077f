"""Grammars as users hold them: pydantic models, OpenAI requests, tags, and other tools' output."""

import datetime
import decimal
import enum
import json
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from support import closed, passes

import maskd_client as mc
from maskd._walks import Walker

RATE = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)$"


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Order(pydantic.BaseModel):
    id: uuid.UUID
    total: decimal.Decimal
    # Some releases of pydantic describe a Decimal with lookaheads like these.
    rate: Annotated[decimal.Decimal, pydantic.WithJsonSchema({"type": "string", "pattern": RATE})]
    placed: datetime.datetime
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    sizes: set[Size]
    point: tuple[int, str]
    notes: dict[str, int | None]


def test_a_pydantic_model(bytewise):
    grammar = bytewise.compile(mc.JsonSchema(Order))
    order = Order(
        id=uuid.UUID(int=7),
        total="-1234.5678",
        rate="12.50",
        placed="2025-01-02T03:04:05Z",
        pet=Dog(kind="dog", friend=Dog(kind="dog")),
        sizes={Size.LARGE},
        point=(1, "é"),
        notes={"a": None},
    )
    data = order.model_dump(mode="json")
    assert passes(bytewise, grammar, json.dumps(data, ensure_ascii=False))
    for change in ({"rate": "."}, {"rate": "1.234"}, {"pet": {"kind": "cat", "lives": 0}}):
        assert not passes(bytewise, grammar, json.dumps(data | change, ensure_ascii=False))
    adapter = bytewise.compile(mc.JsonSchema(pydantic.TypeAdapter(list[int])))
    assert passes(bytewise, adapter, "[1, 2]")


def test_a_schema_in_the_manner_of_zod(bytewise):
    email = r"^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([a-z\d][a-z\d-]*\.)+[a-z]{2,}$"
    schema = closed(
        to={"type": "string", "format": "email", "pattern": email},
        cc={"anyOf": [{"not": {}}, {"$ref": "#/properties/to"}, {"type": "null"}]},
        count={"type": "integer", "exclusiveMinimum": 0, "maximum": 2**53 - 1},
        extra={"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}},
    ) | {"$schema": "http://json-schema.org/draft-07/schema#"}
    grammar = bytewise.compile(mc.JsonSchema(schema))
    data = {"to": "a.b@example.com", "cc": None, "count": 1, "extra": {"x": [1]}}
    assert passes(bytewise, grammar, json.dumps(data))
    assert not passes(bytewise, grammar, json.dumps(data | {"cc": "a..b@example.com"}))


@pytest.mark.parametrize(
    ("response_format", "good", "bad"),
    [
        ({"type": "json_object"}, '{"a": [1]}', "[1]"),
        ({"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 1}}}, "1", "2"),
        ('{"type": "json_schema", "name": "n", "schema": {"const": 1}}', "1", "2"),
        (Cat, '{"kind": "cat", "lives": 9}', "{}"),
        ({"type": "structural_tag", "format": {"type": "const_string", "value": "x"}}, "x", "y"),
    ],
)
def test_response_formats(bytewise, response_format, good, bad):
    grammar = bytewise.compile(mc.from_response_format(response_format))
    assert (passes(bytewise, grammar, good), passes(bytewise, grammar, bad)) == (True, False)


def test_plain_text_has_no_grammar_and_a_bad_format_is_refused():
    assert mc.from_response_format({"type": "text"}) is mc.from_response_format(None) is None
    for bad in ({"type": "yaml"}, {"type": "json_schema", "json_schema": {"name": "n"}}):
        with pytest.raises(mc.GrammarError, match="response_format"):
            mc.from_response_format(bad)


TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get",
            "strict": False,
            "parameters": closed(n={"multipleOf": 3, "type": "integer"}),
        },
    },
    {"name": "get_all", "inputSchema": {"type": "object", "properties": {}}},
    {"type": "function", "name": "now"},
]
GET, ALL, NOW, BAD = (
    f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
    for name, arguments in [
        ("get", '{"n": 6}'),
        ("get_all", "{}"),
        ("now", "{}"),
        ("get", '{"n": 7}'),
    ]
)


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        ({}, ["", "Hi <tool", f"Hi {GET} and {ALL}{NOW}."], [BAD, GET[:-1], "<tool_call>x"]),
        ({"tool_choice": "required"}, [GET, ALL + NOW], ["Hi", ""]),
        ({"tool_choice": "none"}, ["Hi", "<think>"], ["<tool_call>"]),
        ({"tool_choice": {"type": "function", "function": {"name": "now"}}}, [NOW], [GET, NOW * 2]),
        ({"parallel_tool_calls": False}, ["Hi", "Hi " + GET], [GET + NOW]),
        ({"format": "llama"}, ['{"name": "get", "parameters": {"n": 3}}'], ['{"name": "x"']),
        ({"whitespace": "compact"}, [GET.replace('"n": ', '"n":')], [GET]),
        ({"extra_properties": True}, [ALL.replace("{}", '{"a": 1}')], [BAD]),
    ],
)
def test_tools(bytewise, backend, options, good, bad):
    grammar = bytewise.compile(mc.Tools(TOOLS, **options), backend)
    assert [text for text in good + bad if passes(bytewise, grammar, text)] == good


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (mc.Tools([]), "at least one"),
        (mc.Tools([{"type": "function"}]), "with a name"),
        (mc.Tools(TOOLS * 2), "two tools are named 'get'"),
        (mc.Tools(TOOLS, {"type": "function", "name": "gone"}), "gone"),
        (mc.Tools(TOOLS, format="nonesuch"), "nonesuch"),
    ],
)
def test_bad_tools_are_refused(bytewise, spec, message):
    with pytest.raises(mc.GrammarError, match=message):
        bytewise.compile(spec)


def test_an_xml_style_takes_plain_schemas(bytewise):
    tool = {"name": "f", "parameters": closed(n={"type": "integer", "description": "count"})}
    grammar = bytewise.compile(mc.Tools([tool], "required", format="qwen_3_coder"))
    text = "<tool_call>\n<function=f>\n<parameter=n>\n{}\n</parameter>\n</function>\n</tool_call>"
    assert [passes(bytewise, grammar, text.format(n)) for n in (1, "x")] == [True, False]


@pytest.mark.parametrize("family", ["qwen_3", "llama", "harmony", "deepseek_v3_1", "kimi"])
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.slow
def test_both_backends_read_a_tag_alike(bytewise, family, choice):
    spec = mc.Tools(TOOLS, choice, format=family)
    grammars = [bytewise.compile(spec, name) for name in ("llguidance", "xgrammar")]
    bar = "\uff5c"
    hints = [
        GET,
        '{"name": ',
        f"<{bar}tool▁calls▁begin{bar}>",
        "<|tool_calls_section_begin|>",
        "<|end|>",
    ]
    walker = Walker(bytewise)
    walks = [(g, walker.walk(g, seed, hints, limit=400)) for g in grammars for seed in range(4)]
    # Only xgrammar lets bytes that are not UTF-8 into free text.
    texts = [w.text.decode(errors="replace") for _, w in walks if w.valid]
    assert texts
    assert all(passes(bytewise, grammar, text) for grammar in grammars for text in texts)


def test_a_blank_alternative_in_ebnf(bytewise):
    grammar = bytewise.compile(mc.Ebnf('root ::= a "|" b\na ::= | "x"\nb ::= ( | "y") | "z" |\n'))
    texts = ["|", "x|y", "|z", "xx|"]
    assert [passes(bytewise, grammar, text) for text in texts] == [True, True, True, False]


def test_a_negated_class_excludes_whole_characters(bytewise, backend):
    grammar = bytewise.compile(mc.Regex("[^à-ÿ]+"), backend)
    assert [passes(bytewise, grammar, text) for text in ("aÀ中", "é", "aÿ")] == [True, False, False]


def test_the_older_form_of_a_structural_tag(bytewise):
    call = {"begin": "<f>", "schema": {"type": "integer", "multipleOf": 3}, "end": "</f>"}
    tag = {"structures": [call, {"begin": "<g>", "schema": None, "end": "</g>"}], "triggers": ["<"]}
    grammar = bytewise.compile(mc.StructuralTag(tag))
    texts = ["so <f>9</f>", "no call", "<g>[true]</g>", "<f>10</f>"]
    assert [passes(bytewise, grammar, text) for text in texts] == [True, True, True, False]
    required = bytewise.compile(mc.StructuralTag(tag | {"at_least_one": True}))
    assert not passes(bytewise, required, "no call")
    with pytest.raises(mc.GrammarError, match="needs triggers"):
        bytewise.compile(mc.StructuralTag({"structures": [call]}))
