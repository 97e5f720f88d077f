"""uniqueItems over scalars, and minProperties over undeclared keys."""

import json
import random

import jsonschema
import pytest
from support import allowed, closed, encode, passes

import maskd_client as mc
from maskd._walks import Walker, walk_within

INT, TEXT, NUMBER = {"type": "integer"}, {"type": "string"}, {"type": "number"}


def unique(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


def spelled(client, text):
    return [client.vocabulary.tokens.index(bytes([byte])) for byte in text.encode()]


@pytest.mark.parametrize(
    ("schema", "texts"),
    [
        (unique(TEXT), ['["ab", "a", "abc", ""]', "[]", '["a", "b", "a"]', '["", ""]']),
        (
            unique(TEXT),
            [r'["\u00e9", "e"]', r'["é", "\u00E9"]', r'["\/", "/"]', r'["\n", "\u000a"]'],
        ),
        (unique(TEXT), [r'["🦜", "\ud83e\udd9d"]', r'["🦜", "\ud83e\udd9c"]']),
        (unique(INT), ["[1, 12, 123, -1]", "[12, 1, 12]", "[0, 0]"]),
        (unique(NUMBER), ["[1, 1.01, 1e1]", "[1, 1.0]", "[0, -0.0]", "[150, 1.5e+02]", "[2e0, 2]"]),
        (unique(NUMBER), ["[0.3, 0.30000000000000004]", "[0.1, 0.10000000000000001]"]),
        (unique(NUMBER), ["[1e-07, 1e22]", "[1e23, 99999999999999991611392]"]),
        (unique({"type": ["string", "integer", "boolean"]}), ['["1", 1, true]', "[true, 1, true]"]),
        (unique({"enum": list(range(40))}), [str(list(range(40))), "[3, 39, 3]"]),
        (unique({"enum": [f"v{n}" for n in range(99)]}), ['["v9", "v98"]', '["v9", "v9"]']),
        (unique(TEXT, minItems=2, maxItems=3), ['["a", "b"]', '["a"]', '["a", "b", "c", "d"]']),
        (
            {"anyOf": [unique(TEXT), {"type": "array", "items": TEXT | {"maxLength": 1}}]},
            ['["a", "a", "b"]', '["a", "bc"]', '["a", "a", "bc"]'],
        ),
        (
            {"type": "array", "items": unique(INT)},
            ["[[1, 2], [1, 2]]", "[[1], [2, 2]]"],
        ),
        (
            {"properties": {"a": INT}, "additionalProperties": INT, "minProperties": 3},
            ['{"a": 1, "b": 1, "bc": 1}', '{"b": 1, "c": 1, "d": 1}', '{"a": 1, "b": 1, "b": 1}'],
        ),
    ],
)
def test_the_masks_agree_with_a_validator(bytewise, backend, schema, texts):
    grammar = bytewise.compile(mc.JsonSchema(schema), backend)
    valid = [jsonschema.Draft202012Validator(schema).is_valid(json.loads(t)) for t in texts]
    assert (grammar.exact, set(valid)) == (True, {True, False})
    assert [passes(bytewise, grammar, text) for text in texts] == valid


@pytest.mark.parametrize(
    ("text", "following"),
    [('["a", "', 'ab"'), ('["a", "a', "ab"), ('["aa", "ab", "a", "', 'b"'), ('["", "b', 'ab"')],
)
def test_no_mask_leads_where_only_used_values_are_left(bytewise, backend, text, following):
    schema = unique(TEXT | {"pattern": "^[ab]{0,2}$"})
    with bytewise.open(bytewise.compile(mc.JsonSchema(schema), backend)) as seq:
        seq.accept(spelled(bytewise, text))
        assert allowed(bytewise, seq) == set(spelled(bytewise, following))


def test_the_last_value_is_forced_and_then_the_end(bytewise):
    grammar = bytewise.compile(mc.JsonSchema(unique(TEXT | {"pattern": "^(on|off)$"}), "spaced"))
    with bytewise.open(grammar) as seq:
        seq.accept(spelled(bytewise, '["on",'))
        assert bytewise.step([seq]).forced() == [spelled(bytewise, ' "off"]')]


@pytest.mark.parametrize(
    "schema",
    [
        unique(TEXT | {"pattern": "^[ab]$"}, minItems=3),
        unique(NUMBER | {"minimum": 1, "maximum": 2, "multipleOf": 0.5}, minItems=4),
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "minProperties": 3},
    ],
)
def test_a_minimum_above_the_number_of_values_is_refused(bytewise, schema):
    with pytest.raises(mc.GrammarError, match="no value can satisfy"):
        bytewise.compile(mc.JsonSchema(schema))


def test_a_token_that_closes_a_repeat_is_banned_however_it_is_split(client, tokenizer):
    grammar = client.compile(mc.JsonSchema(unique(TEXT), whitespace="compact"))
    tokens = client.vocabulary.tokens
    with client.open(grammar) as fresh, client.open(grammar) as seq:
        fresh.accept(encode(tokenizer, '["other","a'))
        seq.accept(encode(tokenizer, '["a.","a'))
        banned = allowed(client, fresh) - allowed(client, seq)
        assert banned == {t for t in allowed(client, fresh) if tokens[t].startswith(b'."')}
        assert len(banned) > 1


def test_a_rollback_frees_a_value_and_a_fork_has_its_own(bytewise):
    quote = spelled(bytewise, '"')[0]
    with bytewise.open(bytewise.compile(mc.JsonSchema(unique(TEXT)))) as seq:
        seq.accept(spelled(bytewise, '["a", "a'))
        assert quote not in allowed(bytewise, seq)
        with seq.fork() as twin:
            seq.rollback(6)
            seq.accept(spelled(bytewise, 'b", "a'))
            assert [quote in allowed(bytewise, s) for s in (seq, twin)] == [True, False]


TIGHT = closed(
    codes=unique(TEXT | {"pattern": "^[ab]{0,2}$"}, minItems=5),
    levels=unique(INT | {"minimum": 0, "maximum": 99}, minItems=11),
    sizes={"type": "object", "additionalProperties": NUMBER, "minProperties": 3},
)


def test_walks_end_valid(bytewise, backend):
    grammar, walker = bytewise.compile(mc.JsonSchema(TIGHT), backend), Walker(bytewise)
    for seed in range(4):
        walk = walker.walk(grammar, seed, wander=150)
        assert walk.valid, walk
        jsonschema.validate(json.loads(walk.text), TIGHT)


@pytest.mark.parametrize("whitespace", ["spaced", "compact"])
def test_a_token_budget_leaves_room_for_distinct_values(client, whitespace):
    grammar = client.compile(mc.JsonSchema(TIGHT, whitespace), steerable=True)
    for seed, spare in enumerate([0, 9]):
        seq = walk_within(client, grammar, grammar.min_tokens + spare, seed)
        assert (seq.finished, seq.error) == (True, None)
        jsonschema.validate(json.loads(client.vocabulary.decode(seq.tokens[:-1])), TIGHT)


def test_a_worker_can_read_a_deeply_nested_terminal(bytewise):
    low = int("12" * 120)
    grammar = bytewise.compile(mc.JsonSchema(unique(INT | {"minimum": low})))
    assert [passes(bytewise, grammar, f"[{n}]") for n in (low, low - 1)] == [True, False]


def test_a_set_in_a_tool_list_with_a_left_recursive_grammar(bytewise):
    lark = 'start: start "+" start | "(" start ")" | "1"'
    form = {"type": "grammar", "syntax": "lark", "definition": lark}
    tools = [
        {"type": "custom", "name": "add", "format": form},
        {"name": "tag", "parameters": closed(tags=unique(TEXT))},
    ]
    grammar = bytewise.compile(mc.Tools(tools))
    calls = [
        ("add", {"input": "1+(1+1)+1"}),
        ("tag", {"tags": ["a", "b"]}),
        ("tag", {"tags": ["a", "a"]}),
    ]
    texts = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    found = [passes(bytewise, grammar, f"<tool_call>\n{text}\n</tool_call>") for text in texts]
    assert found == [True, True, False]


@pytest.mark.slow
def test_a_long_set(client, tokenizer):
    numbers = random.Random(0).sample(range(10**6), 1000)
    grammar = client.compile(mc.JsonSchema(unique(TEXT)))
    with client.open(grammar) as seq:
        for token in encode(tokenizer, json.dumps(list(map(str, [*numbers, numbers[0]])))[:-2]):
            client.step([seq]).wait()
            seq.accept([token])
        assert encode(tokenizer, '"')[0] not in allowed(client, seq)
