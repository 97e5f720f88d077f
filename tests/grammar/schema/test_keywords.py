"""Each keyword on both backends, judged by jsonschema."""

import json

import jsonschema
import pytest
from support import closed, passes

import maskd_client as mc

DRAFT4, DRAFT7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))
INT, TEXT = {"type": "integer"}, {"type": "string"}

# A schema, and values of which some are valid and some are not.
CASES = {
    "escapes count as one character": (
        TEXT | {"minLength": 2, "maxLength": 3},
        ['a"b', "\n\\", "🦜🦜", "\x01é", "a", "\n", "ab\tc"],
    ),
    "length holds beside a pattern": (
        TEXT | {"pattern": "^x+$", "minLength": 2, "maxLength": 4},
        ["xx", "xxxx", "x", "xxxxx", "xy"],
    ),
    "a pattern is a search": (TEXT | {"pattern": r"\d\d"}, ["room 12 up", "12", "1 2", ""]),
    "each alternative has its own anchors": (
        TEXT | {"pattern": "^in|out$|^both$"},
        ["inside", "lookout", "both", "within", "outer", "bothy"],
    ),
    "a lookahead": (TEXT | {"pattern": r"^(?!0\d)(?=.*5)\d+$"}, ["15", "5", "05", "12"]),
    "a quote or a newline under a pattern": (TEXT | {"pattern": r'^[^\n]"$'}, ['a"', '""', '\n"']),
    "anyOf with siblings": (
        {
            "type": "object",
            "properties": {"x": INT},
            "anyOf": [{"required": ["x"]}, {"maxProperties": 0}],
        },
        [{"x": 1}, {}, {"x": "1"}, {"y": 1}, 3],
    ),
    "allOf merges objects": (
        {
            "allOf": [
                {"properties": {"x": INT}, "required": ["x"]},
                {"properties": {"x": {"minimum": 2}, "y": TEXT}},
            ]
        },
        [{"x": 2, "y": ""}, {"x": 1}, {"y": ""}, {"x": 2, "y": 0}],
    ),
    "overlapping oneOf": ({"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, [2, 9, 6, 5, "x"]),
    "oneOf over open objects": (
        {"type": "object", "oneOf": [{"required": ["x"]}, {"required": ["y"]}]},
        [{"x": 1}, {"y": 1}, {"x": 1, "y": 1}, {"y": 1, "x": 1}, {}],
    ),
    "oneOf over formats": (
        TEXT | {"oneOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
        ["10.0.0.1", "fe80::1", "::ffff:1.2.3.4", "1.2.3.256", "1::2::3"],
    ),
    "not": (
        {"not": {"enum": ["a", 1, None, [1]]}},
        ["b", "", 2, [], [1, 1], "a", 1, 1.0, None, [1]],
    ),
    "if, then and else": (
        closed(kind={"enum": ["n", "s"]}, v={})
        | {
            "if": {"properties": {"kind": {"const": "n"}}},
            "then": {"properties": {"v": INT}},
            "else": {"properties": {"v": TEXT}},
        },
        [{"kind": k, "v": v} for k in "ns" for v in (1, "1")],
    ),
    "dependencies": (
        {
            "$schema": DRAFT7,
            "properties": {"x": {}, "y": {}},
            "dependencies": {"x": ["y"], "y": {"maxProperties": 2}},
        },
        [{}, {"y": 1}, {"x": 1, "y": 1}, {"x": 1}, {"x": 1, "y": 1, "z": 1}],
    ),
    "required with no properties": (
        {"type": "object", "required": ["x"]},
        [{"x": []}, {}, {"y": 1}],
    ),
    "a pattern also covers a declared name": (
        {
            "properties": {"n1": INT},
            "patternProperties": {"^n": {"maximum": 3}},
            "additionalProperties": False,
        },
        [{"n1": 3, "n2": 0.5}, {"n1": 4}, {"n2": 4}, {"m": 1}],
    ),
    "a declared name cannot return as an extra one": (
        {"properties": {"é": INT, 'a"\t': INT}},
        [{"é": 1, 'a"\t': 2, "è": ""}, {"é": ""}, {"è": 1, "é": ""}, {'a"\t': ""}],
    ),
    "propertyNames": (
        {"propertyNames": {"maxLength": 2}, "additionalProperties": INT},
        [{"ab": 1, "c": 2}, {"abc": 1}, {"ab": ""}],
    ),
    "counts of properties": (
        {"properties": {"x": {}, "y": {}, "z": {}}, "minProperties": 2, "maxProperties": 2},
        [{"x": 1, "z": 1}, {"y": 1, "other": 1}, {"x": 1}, {"x": 1, "y": 1, "z": 1}],
    ),
    "unevaluatedProperties": (
        {
            "allOf": [{"properties": {"x": {}}}],
            "properties": {"y": {}},
            "unevaluatedProperties": False,
        },
        [{"x": 1, "y": 1}, {"x": 1, "z": 1}],
    ),
    "uniqueItems over few values": (
        {"items": {"enum": [1, True, "1"]}, "uniqueItems": True, "minItems": 1},
        [["1", True, 1], [1], [], [1, "1", 1]],
    ),
    "contains": (
        {"contains": {"const": 0}, "minContains": 2, "maxContains": 2},
        [[0, "x", 0], [0], [0, 0, 0], []],
    ),
    "a tuple in draft 7": (
        {"$schema": DRAFT7, "items": [INT, TEXT], "additionalItems": False},
        [[], [1], [1, ""], [""], [1, "", 1]],
    ),
    "a tuple in 2020-12": (
        {"prefixItems": [INT], "items": TEXT, "maxItems": 3},
        [[1, "", ""], [1, 1], [1, "", "", ""]],
    ),
    "exclusive bounds in draft 4": (
        {"$schema": DRAFT4, "minimum": -1, "exclusiveMinimum": True, "maximum": 0.25},
        [-0.999, 0, 0.25, 1e-07, -1, -1.5, 0.251, 1e20],
    ),
    "64-bit bounds": (
        INT | {"minimum": -(2**63), "maximum": 2**64 - 1},
        [-(2**63), 2**64 - 1, 2**63 + 7, -(2**63) - 1, 2**64],
    ),
    "a fractional multipleOf": ({"multipleOf": 0.25, "maximum": 2}, [1.75, -3, 2.0, 1.3, 2.25]),
    "a composite multipleOf": (INT | {"multipleOf": 60}, [0, -120, 86400, 30, 61]),
    "$anchor and $id": (
        {
            "$id": "https://example.com/root",
            "prefixItems": [{"$ref": "#small"}, {"$ref": "words"}],
            "$defs": {
                "a": {"$anchor": "small", "maximum": 1},
                "b": {"$id": "words", "type": "string"},
            },
        },
        [[1, ""], [2, ""], [1, 1]],
    ),
    "siblings of $ref count in 2020-12": (
        {"$ref": "#/$defs/a~1b", "maximum": 5, "$defs": {"a/b": INT}},
        [5, 6, ""],
    ),
    "siblings of $ref do not count in draft 7": (
        {
            "$schema": DRAFT7,
            "not": {"$ref": "#/definitions/n", "maximum": 5},
            "definitions": {"n": INT},
        },
        ["", 5, 6],
    ),
    "recursion, with a branch that can never end": (
        {
            "type": "object",
            "properties": {"next": {"$ref": "#"}, "loop": {"$ref": "#/$defs/l"}},
            "$defs": {"l": closed(l={"$ref": "#/$defs/l"})},
        },
        [{"next": {"next": {}}}, {"next": 1}, {"loop": {"l": {}}}],
    ),
    "unknown keywords and formats are annotations": (
        TEXT | {"format": "colour", "x-max": 1, "nullable": True},
        ["anything", None],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_masks_agree_with_a_validator(bytewise, backend, name):
    schema, values = CASES[name]
    kind = jsonschema.validators.validator_for(schema)
    validator = kind(schema, format_checker=kind.FORMAT_CHECKER)
    grammar = bytewise.compile(mc.JsonSchema(schema, extra_properties=True), backend)
    valid = [validator.is_valid(value) for value in values]
    assert (grammar.backend, grammar.exact, set(valid)) == (backend, True, {True, False})
    assert [passes(bytewise, grammar, json.dumps(v, ensure_ascii=False)) for v in values] == valid


@pytest.mark.parametrize(
    ("schema", "options", "good", "bad"),
    [
        (INT, {}, ["9" * n for n in (10, 11, 19, 33, 312)], ["9" * 313, "01", "-0"]),
        ({"type": "number"}, {}, ["0." + "1" * 32, "1E+269", "1e-999"], ["0." + "1" * 33, "1e999"]),
        ({"exclusiveMaximum": 1}, {}, ["0.999999"], ["0." + "9" * 20]),
        ({}, {"whitespace": "flexible"}, ["[" + " " * 64 + "]"], ["[" + " " * 65 + "]", "[] "]),
        (
            {"type": "number"},
            {},
            [str(-(2**256)), "1e300", "1.7976931348623157e308"],
            ["9" * 305, "1.8e308", "1.7976931348623159e308"],
        ),
        (
            INT | {"minimum": -(2**255), "maximum": 2**256 - 1},
            {},
            [str(2**256 - 1), str(-(2**255)), "1" * 40],
            [str(2**256), str(-(2**255) - 1)],
        ),
        (INT | {"minimum": 0, "maximum": 10**400}, {}, ["9" * 400], ["2" + "0" * 400, "-1"]),
        (INT | {"multipleOf": 20}, {}, [str(20 * 3**99)], [str(10 * 3**99)]),
        ({"multipleOf": 1e-08}, {}, ["21000000.12345678"], ["0.123456789"]),
        ({"not": INT}, {}, ["3.14159265358979"], ["3.0"]),
        (TEXT, {}, [], [r'"\ud83d"', r'"\ude00a"', r'"\ud83d\u0041"']),
        ({"type": "object"}, {}, [r'{"\ud83d\ude00": 1}'], [r'{"\ud83d": 1}']),
        ({"enum": ["\ud83d", "a"]}, {}, ['"a"'], [r'"\ud83d"']),
        ({"properties": {"\ud83d": {}, "a": {}}}, {}, ['{"a": 1}'], [r'{"\ud83d": 1}']),
        (TEXT | {"format": "date", "pattern": r"^\d\d/\d\d$"}, {}, ['"31/12"'], ['"2031-12-31"']),
        ({"allOf": [{"format": "uuid"}], "pattern": "^[a-f]{4}$"}, {}, ['"abcd"'], ['"abc"']),
        (TEXT | {"format": "date", "pattern": "^2031"}, {}, ['"2031-12-31"'], ['"2031"']),
        (TEXT, {}, [r'"\u00e9\ud83e\udd9c\/"'], ['"\udced\udca0\udc80"', '"\t"']),
        (TEXT | {"minLength": 2}, {}, [r'"\u00e9\ud83e\udd9c"'], [r'"\ud83e\udd9c"']),
        ({"not": {"const": "a"}}, {}, ['"b"'], [r'"\u0061"']),
        ({"pattern": r"^\W\D$"}, {}, ['"-x"'], ['"éx"', '"-٣"']),
    ],
)
def test_spellings_that_could_run_away_or_mislead(bytewise, backend, schema, options, good, bad):
    grammar = bytewise.compile(mc.JsonSchema(schema, **options), backend)
    assert [text for text in good + bad if passes(bytewise, grammar, text)] == good


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]},
            [{"a": 1, "b": 1}],
            [{"c": 1}, 1],
        ),
        ({"type": "object", "properties": {}}, [{}], [{"a": 1}]),
        ({"type": "object"}, [{"a": 1}], [1]),
        ({"properties": {"a": {}}, "additionalProperties": INT}, [{"a": "", "b": 1}], [{"b": ""}]),
        (
            {"type": "object", "not": {"properties": {"a": INT}}},
            [{"a": "", "b": 1}],
            [{"a": 1, "b": 1}],
        ),
        (
            {"type": "object", "properties": {"a": {}}, "minProperties": 2},
            [{"a": 1, "b": 1}],
            [{"a": 1}],
        ),
    ],
)
def test_objects_are_closed_after_lowering(bytewise, schema, good, bad):
    grammar = bytewise.compile(mc.JsonSchema(schema))
    assert [value for value in good + bad if passes(bytewise, grammar, json.dumps(value))] == good


def test_a_long_length_limit_is_routed_to_the_backend_that_can_take_it(bytewise):
    spec = mc.JsonSchema(TEXT | {"maxLength": 100_000})
    assert passes(bytewise, bytewise.compile(spec), json.dumps("line\n" * 100))
    with pytest.raises(mc.GrammarError, match="too many states"):
        bytewise.compile(spec, "xgrammar")


def test_many_open_branches_of_a_one_of_are_kept_apart(bytewise):
    branches = [
        {"properties": {f"k{n}": INT, f"v{n}": TEXT}, "required": [f"k{n}"]} for n in range(12)
    ]
    spec = mc.JsonSchema({"type": "object", "oneOf": branches}, extra_properties=True)
    texts = [
        '{"k3": 1, "v3": ""}',
        '{"k11": 1, "other": 1}',
        '{"k3": 1, "k4": 1}',
        '{"k4": 1, "k3": 1}',
    ]
    grammar = bytewise.compile(spec)
    assert [passes(bytewise, grammar, text) for text in texts] == [True, True, False, False]


def test_an_object_with_thousands_of_optional_members(bytewise):
    grammar = bytewise.compile(mc.JsonSchema({"properties": {f"p{n}": INT for n in range(3000)}}))
    assert passes(bytewise, grammar, '{"p7": 1, "p2999": 2}')


def test_a_long_list_of_branches_is_not_a_case_explosion(bytewise):
    grammar = bytewise.compile(
        mc.JsonSchema({"anyOf": [closed(k={"const": n}) for n in range(600)]})
    )
    assert [passes(bytewise, grammar, f'{{"k": {n}}}') for n in (599, 600)] == [True, False]
