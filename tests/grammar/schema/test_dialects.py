"""What frameworks send beside the specification."""

import datetime
import fractions
import ipaddress
import json
import sys

import pydantic
import pytest
from support import closed, passes

import maskd_client as mc
from maskd._walks import Walker

INT, TEXT = {"type": "integer"}, {"type": "string"}


def call(value):
    return f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': {'x': value}})}\n</tool_call>"


def tools(member, **options):
    parameters = closed(x=member) | {"$defs": {"n": INT}}
    return mc.Tools([{"name": "f", "parameters": parameters}], "required", **options)


@pytest.mark.parametrize(
    ("member", "good", "bad"),
    [
        (TEXT | {"nullable": True, "maxLength": 1}, [None, "a"], [1, "ab"]),
        (TEXT | {"nullable": False}, ["a"], [None]),
        (TEXT | {"enum": ["a"], "nullable": True}, [None, "a"], ["b"]),
        ({"const": 1, "nullable": True}, [None, 1], [2]),
        ({"allOf": [{"$ref": "#/$defs/n"}], "nullable": True}, [None, 1], ["a"]),
        ({"oneOf": [INT, {"type": "null"}], "nullable": True}, [None, 1], ["a"]),
        ({"type": "ARRAY", "items": {"type": "STRING"}, "minItems": "1"}, [["a"]], [[], [1]]),
        ({"type": "dict", "properties": {"a": {"type": "float"}}}, [{"a": 0.5}], [{"a": ""}]),
        ({"type": "any"}, [1, "a"], []),
        (TEXT | {"enum": None, "items": None, "format": None}, ["a"], [None]),
        ({"type": "object", "properties": [], "required": None}, [{}, {"a": 1}], [[]]),
        (INT | {"format": "uint8"}, [0, 255], [-1, 256]),
        (INT | {"format": "int32", "minimum": 1}, [2**31 - 1], [0, 2**31]),
        (TEXT | {"format": "byte"}, ["YQ=="], ["a"]),
        ({"type": "array"}, [[], [1, "a", [{"b": None}]]], [1]),
        ({"const": {"type": "STR", "a": None}}, [{"type": "STR", "a": None}], [{"type": "string"}]),
        (closed(nullable=INT, type=TEXT), [{"nullable": 1, "type": ""}], [None]),
    ],
)
def test_a_tool_is_read_as_its_author_meant(bytewise, member, good, bad):
    grammar = bytewise.compile(tools(member))
    assert [value for value in good + bad if passes(bytewise, grammar, call(value))] == good


def test_so_is_a_tool_in_an_engines_tag(bytewise):
    content = {"type": "json_schema", "json_schema": TEXT | {"nullable": True}}
    tag = {"format": {"type": "tag", "begin": "<function=f>", "content": content, "end": "."}}
    assert passes(bytewise, bytewise.compile(mc.StructuralTag(tag)), "<function=f>null.")


def test_a_property_may_say_that_it_is_required(bytewise):
    members = {"a": INT | {"required": True}, "required": INT | {"required": False}}
    grammar = bytewise.compile(mc.JsonSchema({"properties": members, "required": True}))
    texts = ['{"a": 1}', '{"a": 1, "required": 1}', '{"required": 1}']
    assert [passes(bytewise, grammar, text) for text in texts] == [True, True, False]


def test_the_final_check_reads_a_tool_as_the_masks_do(bytewise):
    member = {"type": "array", "uniqueItems": True, "nullable": True, "required": True}
    grammar = bytewise.compile(tools(member, best_effort=True))
    errors = []
    for value in (None, [[], []]):
        with bytewise.open(grammar) as seq:
            tokens = [bytewise.vocabulary.tokens.index(bytes([b])) for b in call(value).encode()]
            seq.accept([*tokens, *bytewise.stop_tokens])
            errors.append(type(seq.error))
    assert errors == [type(None), mc.ValidationFailed]


TYPES = [
    (pydantic.UUID1, "c232ab00-9414-11ec-b3c8-9f6bdeced846"),
    (pydantic.UUID4, "919108f7-52d1-4320-9bac-f847db4148a8"),
    (pydantic.UUID7, "017F22E2-79B0-7CC3-98C4-DC0C0C07398F"),
    (pydantic.IPvAnyAddress, "::1"),
    (pydantic.IPvAnyInterface, "10.1.2.3/8"),
    (pydantic.IPvAnyNetwork, "172.16.0.0/12"),
    (ipaddress.IPv6Interface, "fe80::1/64"),
    (ipaddress.IPv4Network, "192.168.1.128/25"),
    (ipaddress.IPv6Network, "fc00::/7"),
    (pydantic.Base64Bytes, "aGk/+w=="),
    (pydantic.Base64UrlBytes, "aGk_-w=="),
    (fractions.Fraction, "-3/4"),
    (datetime.date, "2024-02-29"),
    (set[str], ["a", "b"]),
    (frozenset[float], [0.5, 1]),
]


@pytest.mark.parametrize(("kind", "example"), TYPES, ids=[str(example) for _, example in TYPES])
def test_pydantic_reads_what_its_schemas_allow(bytewise, kind, example):
    adapter = pydantic.TypeAdapter(kind)
    grammar, walker = bytewise.compile(mc.JsonSchema(adapter)), Walker(bytewise)
    assert passes(bytewise, grammar, json.dumps(example))
    for seed in range(6):
        adapter.validate_json(walker.walk(grammar, seed, wander=30).text)


def test_a_name_before_an_address(bytewise):
    grammar = bytewise.compile(mc.JsonSchema(TEXT | {"format": "name-email"}))
    texts = ['"Zoë Ng <zoe@example.com>"', '"zoe@example.com"', '"Zoë Ng"']
    assert [passes(bytewise, grammar, text) for text in texts] == [True, True, False]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"minimum": 5e-324}, ["5e-324", "1e-320", "0.25"], ["0", "2e-324"]),
        ({"minimum": 0}, ["5e-324", "1.7e+308"], ["-5e-324", "1.8e+308"]),
        ({"minimum": 1.5e308}, ["1.6e+308"], ["1.4e+308"]),
        ({"exclusiveMinimum": 0}, ["5e-324", "1e-07"], ["1e-324", "0.0"]),
        ({"maximum": sys.float_info.max}, [repr(sys.float_info.max)], ["1.8e+308"]),
        ({"minimum": -3.4028235e38}, ["-3.4028235e+38", "-1e38"], ["-3.4028236e+38"]),
        ({"minimum": 2.5e-7, "exclusiveMaximum": 3e-7}, ["2.5e-07", "2.9e-7"], ["3e-07", "2e-07"]),
        ({"minimum": 10**23}, ["2e+23"], ["1e+23"]),
    ],
)
def test_an_extreme_bound_can_be_reached(bytewise, backend, schema, good, bad):
    grammar = bytewise.compile(mc.JsonSchema({"type": "number"} | schema), backend)
    assert [text for text in good + bad if passes(bytewise, grammar, text)] == good


def test_a_tag_that_only_xgrammar_follows_takes_a_host_name(bytewise):
    content = {"type": "json_schema", "json_schema": TEXT | {"format": "hostname"}}
    elements = [content, {"type": "any_text", "max_chars": 3}]
    grammar = bytewise.compile(
        mc.StructuralTag({"format": {"type": "sequence", "elements": elements}})
    )
    assert grammar.backend == "xgrammar"
    assert [passes(bytewise, grammar, f'"{host}" ok') for host in ("a.b", "a..b")] == [True, False]
