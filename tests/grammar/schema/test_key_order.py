"""Each order of keys, with none twice and none missing, on both backends."""

import itertools
import json
import random

import generators
import jsonschema
import pytest
from support import BYTES, allowed, closed, encode, passes

import maskd_client as mc
from maskd._walks import Walker, walk_within

INT, TEXT = {"type": "integer"}, {"type": "string"}
CITY = closed(city=TEXT, year=INT, note=TEXT) | {"required": ["city", "year"]}


def any_order(schema, **options):
    return mc.JsonSchema(schema, key_order="any", **options)


def written(keys):
    return "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"


def without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs), pairs
    return dict(pairs)


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"required": ["b"], "maxProperties": 2},
        {"required": ["a", "ab"], "minProperties": 3, "additionalProperties": INT},
        {"required": ["a", "ab"]},
        {"required": ["a", "ab"], "additionalProperties": INT},
        {"minProperties": 2, "additionalProperties": False},
    ],
)
@pytest.mark.parametrize("order", ["any", "auto"])
def test_every_short_list_of_keys_is_judged_as_a_validator_does(bytewise, backend, limits, order):
    schema = {"properties": {"a": INT, "b": INT, "ab": INT}, "additionalProperties": False} | limits
    grammar = bytewise.compile(mc.JsonSchema(schema, key_order=order), backend)
    required = limits.get("required", [])
    validator = jsonschema.Draft202012Validator(schema)
    for count in range(4):
        for keys in itertools.product(["a", "b", "ab", "x"], repeat=count):
            valid = len(set(keys)) == count and validator.is_valid(dict.fromkeys(keys, 1))
            valid &= order == "any" or [key for key in keys if key in required] == required
            assert passes(bytewise, grammar, written(keys)) == valid, keys


@pytest.mark.parametrize("count", [63, 70])
def test_any_number_of_keys(bytewise, backend, count):
    keys = [f"k{n}" for n in range(count)]
    grammar = bytewise.compile(any_order(closed(**dict.fromkeys(keys, INT))), backend)
    random.Random(count).shuffle(keys)
    for tried, valid in ((keys, True), (keys[1:], False), ([*keys[1:], keys[1]], False)):
        with bytewise.open(grammar) as seq:
            seq.accept(
                [bytewise.vocabulary.tokens.index(bytes([b])) for b in written(tried).encode()]
            )
            bytewise.step([seq]).wait()
            assert (seq.error is None) == valid


def test_among_many_keys_the_required_keep_their_order_and_the_others_come_anywhere(
    bytewise, backend
):
    schema = closed(**{f"k{n}": INT for n in range(70)}) | {"required": ["k5", "k60"]}
    grammar = bytewise.compile(mc.JsonSchema(schema), backend)
    lists = [["k69", "k5", "k0", "k60", "k7"], ["k60", "k5"], ["k5", "k1", "k60", "k1"]]
    assert [passes(bytewise, grammar, written(keys)) for keys in lists] == [True, False, False]


def test_a_token_that_opens_an_object_cannot_begin_a_key_out_of_turn(daemon):
    schema = closed(**{"a": INT, "$ref": INT, "b": INT}) | {"required": ["a", "$ref"]}
    tokens = [*BYTES.tokens, b'{"$', b'{"a']
    with mc.connect(daemon.target, mc.Vocabulary(tokens, [256], [256])) as wider:
        seq = wider.open(wider.compile(mc.JsonSchema(schema), "xgrammar"))
        assert allowed(wider, seq) & {257, 258} == {258}


@pytest.mark.parametrize("order", ["auto", "schema", "any"])
def test_no_order_lets_an_undeclared_key_repeat(bytewise, backend, order):
    schema = {"properties": {"a": INT}, "additionalProperties": True}
    grammar = bytewise.compile(mc.JsonSchema(schema, key_order=order), backend)
    texts = [written("axy"), written("axyx"), '{"x": {"x": 1}}', '{"x": [{"y": 1, "y": 1}]}']
    assert [passes(bytewise, grammar, text) for text in texts] == [True, False, True, False]


def test_each_depth_has_its_own_keys(bytewise, backend):
    tree = closed(a=INT, b={"anyOf": [INT, {"$ref": "#"}]})
    grammar = bytewise.compile(any_order(tree), backend)
    texts = [
        '{"b": {"a": 1, "b": {"b": 1, "a": 1}}, "a": 1}',
        '{"b": {"a": 1, "b": 1}}',
        '{"a": 1, "b": {"b": 1}}',
        '{"a": 1, "b": {"a": 1, "b": 1}, "a": 1}',
    ]
    assert [passes(bytewise, grammar, text) for text in texts] == [True, False, False, False]


def test_branches_that_begin_alike_do_not_multiply(bytewise):
    child = {"anyOf": [{"$ref": "#"}, {"type": "null"}]}
    branches = [closed(c=child, **{tag: INT}) | {"additionalProperties": INT} for tag in "xyz"]
    grammar = bytewise.compile(any_order({"anyOf": branches}))
    assert passes(bytewise, grammar, '{"c": ' * 14 + "null" + ', "y": 1}' * 14)


def test_an_undeclared_key_is_not_repeated_in_another_spelling(bytewise, backend):
    grammar = bytewise.compile(any_order({"type": "object"}), backend)
    texts = [written(keys) for keys in (["é", "e"], ["é", r"\u00E9"], ["", ""])]
    assert [passes(bytewise, grammar, text) for text in texts] == [True, False, False]


def test_the_default_is_any_order_for_tools_only(bytewise):
    arguments = '{"year": 1, "city": ""}'
    call = f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'
    tools = [{"name": "f", "parameters": CITY}]
    tag = {"format": {"type": "json_schema", "json_schema": CITY}}
    response = {"type": "json_schema", "schema": CITY}
    for make, text, default in [
        (lambda **o: mc.Tools(tools, "required", **o), call, True),
        (lambda **o: mc.JsonSchema(CITY, **o), arguments, False),
        (lambda **o: mc.StructuralTag(tag, **o), arguments, False),
        (lambda **o: mc.from_response_format(response, **o), arguments, False),
    ]:
        specs = make(), make(key_order="any"), make(key_order="schema")
        found = [passes(bytewise, bytewise.compile(spec), text) for spec in specs]
        assert found == [default, True, False]
    with pytest.raises(mc.GrammarError, match="key_order is 'sorted'"):
        bytewise.compile(mc.JsonSchema(CITY, key_order="sorted"))


def test_a_tag_that_only_xgrammar_can_follow_has_any_order_in_small_objects(bytewise):
    content = {"type": "json_schema", "json_schema": CITY}
    letters = {"type": "grammar", "grammar": 'root ::= "<" [a-z]+ ">"'}
    tag = {"format": {"type": "sequence", "elements": [letters, content]}}
    grammar = bytewise.compile(mc.StructuralTag(tag, key_order="any"))
    texts = ['{"year": 1, "city": ""}', '{"year": 1}', '{"year": 1, "city": "", "year": 1}']
    assert [passes(bytewise, grammar, "<a>" + text) for text in texts] == [True, False, False]


def test_the_last_key_is_forced(client, tokenizer, backend):
    schema = closed(first_name=TEXT, year_of_birth=INT)
    with client.open(client.compile(any_order(schema, whitespace="spaced"), backend)) as seq:
        seq.accept(encode(tokenizer, '{"year_of_birth": 1815,'))
        [span] = client.step([seq]).forced()
    assert tokenizer.decode(span) == ' "first_name":'


OPEN = {
    "type": "object",
    "properties": {"city": CITY, "tags": {"type": "object", "minProperties": 2}, "n": INT},
    "patternProperties": {"^x": INT},
    "required": ["tags", "city"],
    "additionalProperties": False,
}


def test_walks_never_repeat_a_key(bytewise, backend):
    grammar, walker = bytewise.compile(any_order(OPEN), backend), Walker(bytewise)
    for seed in range(8):
        walk = walker.walk(grammar, seed, ['"', 'x"', 'x1"'], wander=80)
        assert walk.valid, walk
        jsonschema.validate(json.loads(walk.text, object_pairs_hook=without_repeats), OPEN)


@pytest.fixture(scope="module")
def few_tokens(daemon):
    """A tight budget walks over the whole vocabulary at each step."""
    with mc.connect(daemon.target, generators.vocabulary()) as connected:
        yield connected


@pytest.mark.parametrize("schema", [CITY | {"minProperties": 3}, OPEN], ids=["closed", "open"])
@pytest.mark.parametrize("order", ["any", "auto"])
def test_a_token_budget_leaves_room_for_the_missing_keys(few_tokens, schema, order):
    grammar = few_tokens.compile(mc.JsonSchema(schema, key_order=order), steerable=True)
    for seed, spare in enumerate([0, 1, 6]):
        seq = walk_within(few_tokens, grammar, grammar.min_tokens + spare, seed)
        assert (seq.finished, seq.error) == (True, None)
        text = few_tokens.vocabulary.decode(seq.tokens[:-1])
        jsonschema.validate(json.loads(text, object_pairs_hook=without_repeats), schema)
