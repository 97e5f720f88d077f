"""Ending validly within `max_tokens`."""

import itertools
import json
import random
import re

import numpy as np
import pytest
from support import (
    BYTES,
    NON_ASCII,
    PERSON,
    accepts,
    allowed,
    closed,
    encode,
    sample,
    text_of,
    tokens_of,
)

import maskd_client as mc
from maskd._walks import walk_within
from maskd.grammar.schema.validator import validator_for

TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}
HEAVY = closed(**{f"key_{n}": {"type": "integer"} for n in range(10)})
SCHEMAS = [
    PERSON,
    NON_ASCII,
    True,
    TREE | {"required": ["kids"]},
    {"type": "array", "items": HEAVY},
    closed(
        at={"type": "string", "format": "date-time"},
        code={"type": "string", "pattern": "^[é-ü]+-[0-9]+$", "minLength": 6, "maxLength": 9},
        n={"type": "integer", "minimum": 1000, "multipleOf": 7},
    ),
    {"type": "object", "patternProperties": {"^x": {"type": "null"}}, "minProperties": 1},
]
TOOLS = [{"name": "find", "parameters": PERSON}]
OTHERS = [
    mc.Regex("(a|b{30})[a-z🦜]*!"),
    mc.Choice(["yes", "no, not at all, never in a hundred years"]),
    mc.Ebnf('root ::= e "="\ne ::= e "+" t | t\nt ::= [0-9]+ | "(" e ")"'),
    mc.Ebnf(
        'root ::= (ws | [0-3é])* [^a-z] b "ö1"{2,300}\nws ::= " "?\nb ::= ws c "x" | "y"\nc ::= b'
    ),
    mc.Lark('start: "[" (NUMBER ",")+ "]"\nNUMBER: /[0-9]+/\n%ignore " "'),
    mc.Tools(TOOLS, "required"),
    mc.Tools(TOOLS, "auto"),
]


def walks(client, grammar):
    least = grammar.min_tokens
    for seed, budget in enumerate([least, least + 1, least + 7, least + 40]):
        seq = walk_within(client, grammar, budget, seed)
        assert (seq.finished, seq.error) == (True, None)
        assert len(seq.tokens) <= budget
        yield seq


@pytest.mark.parametrize("schema", SCHEMAS)
def test_random_walks_end_valid_in_time(client, schema):
    for seq in walks(client, client.compile(mc.JsonSchema(schema), steerable=True)):
        validator_for(schema).validate(json.loads(text_of(client, seq)))


@pytest.mark.parametrize("spec", OTHERS)
def test_so_do_those_in_other_grammars(client, spec):
    for seq in walks(client, client.compile(spec, steerable=True)):
        assert accepts(client, client.compile(spec), seq.tokens[:-1])


@pytest.mark.parametrize(
    ("spec", "pattern"),
    [
        (mc.Regex("(ab|b{3}c)*c?"), "(ab|b{3}c)*c?"),
        (mc.Ebnf('root ::= root "b" | o\no ::= root "ca" | "a"'), "a(b|ca)*"),
    ],
)
def test_the_masks_allow_exactly_the_outputs_that_fit(bytewise, spec, pattern):
    def outputs(seq):
        for token in allowed(bytewise, seq):
            twin = seq.fork()
            twin.accept([token])
            yield from [text_of(bytewise, twin)] if twin.finished else outputs(twin)

    texts = ("".join(t) for n in range(7) for t in itertools.product("abc", repeat=n))
    want = {text for text in texts if re.fullmatch(pattern, text)}
    assert set(outputs(bytewise.open(bytewise.compile(spec), max_tokens=7))) == want


def test_a_budget_below_the_shortest_output_is_refused_at_once(client, tokenizer, backend):
    grammar = client.compile(mc.JsonSchema(PERSON), backend)
    least = client.compile(mc.JsonSchema(PERSON), backend, steerable=True).min_tokens
    assert least <= len(encode(tokenizer, '{"name": "", "age_in_years": 0}')) + 1
    assert walk_within(client, grammar, least, 0).finished
    with pytest.raises(mc.GrammarError, match=f"shortest output takes {least} tokens"):
        client.open(grammar, max_tokens=least - 1)


def test_an_output_with_room_to_spare_is_untouched(client, backend):
    grammar = client.compile(mc.JsonSchema(NON_ASCII), backend)
    tokens = sample(client, grammar, seed=1).tokens
    plain, limited = client.open(grammar), client.open(grammar, max_tokens=len(tokens) + 20)
    for token in tokens:
        step = client.step([plain, limited])
        assert step.bitmask()[0].tolist() == step.bitmask()[1].tolist()
        assert step.forced()[0] == step.forced()[1]
        plain.accept([token])
        limited.accept([token])
    assert (limited.finished, limited.steered) == (True, False)


def test_steering_is_reported_through_drafts_forks_and_rollback(bytewise):
    a, dot = BYTES.tokens.index(b"a"), BYTES.tokens.index(b".")
    other = bytewise.open(bytewise.compile(mc.Regex("a*")))
    seq = bytewise.open(bytewise.compile(mc.Regex(r"a*\.")), max_tokens=4)
    assert bytewise.step([other, seq], drafts=[[a], [a, a, a]]).valid() == [1, 2]
    seq.accept([a, a])
    assert not seq.steered
    seq.accept([dot])
    assert (seq.steered, seq.fork().steered, other.steered) == (True, True, False)
    seq.rollback(2)
    seq.accept([dot])
    assert allowed(bytewise, seq) == {256}
    assert not seq.steered


def test_a_token_that_leaves_no_room_is_rejected_without_a_mask(bytewise):
    seq = bytewise.open(bytewise.compile(mc.Regex(r"a*\.")), max_tokens=4)
    seq.accept([BYTES.tokens.index(b"a")] * 3)
    bytewise.step([seq]).wait()
    assert isinstance(seq.error, mc.TokenRejected)


def test_an_ending_is_not_spelled_with_a_stop_token(client, tokenizer):
    [whole] = encode(tokenizer, "hello")
    grammar = client.compile(mc.Regex("x*hello"))
    seq = walk_within(client, grammar, 6, 0, stop_tokens=[whole])
    assert (seq.error, seq.tokens.index(whole)) == (None, len(seq.tokens) - 1)


def test_a_thousand_optional_members(bytewise):
    schema = {"type": "object", "properties": {f"k{n}": {"type": "null"} for n in range(1000)}}
    seq = walk_within(bytewise, bytewise.compile(mc.JsonSchema(schema)), 20, 1)
    assert (seq.finished, seq.error) == (True, None)


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (mc.Lark("start: <[5]>"), "line 1: .* token by name"),
        (mc.Ebnf("root ::= Token(5)"), "Token"),
        (mc.JsonSchema({"type": "array", "minItems": 10**6}), "short enough"),
    ],
)
def test_what_cannot_be_steered_is_refused_with_the_reason(bytewise, spec, reason):
    with pytest.raises(mc.GrammarError, match=reason):
        bytewise.open(bytewise.compile(spec), max_tokens=100)


@pytest.mark.parametrize(
    ("backend", "reasoning"),
    [("auto", None), ("xgrammar", mc.Reasoning('": ', 6)), ("auto", mc.Reasoning("\n"))],
)
def test_any_edits_give_the_masks_of_a_replay(client, backend, reasoning):
    grammar = client.compile(mc.JsonSchema(NON_ASCII), backend, steerable=True)
    rng, spelled = random.Random(0), client.vocabulary.tokens
    options = {"max_tokens": grammar.min_tokens + 10, "reasoning": reasoning}
    seq, ends = client.open(grammar, **options), 0
    for _ in range(60):
        step = client.step([seq], jump=rng.random() < 0.8, max_span=rng.choice([None, None, 2]))
        mask = tokens_of(step.bitmask()[0])
        with client.open(grammar, **options) as replayed:
            replayed.accept(seq.tokens)
            assert np.array_equal(tokens_of(client.step([replayed]).bitmask()[0]), mask)
        some = rng.choices(mask.tolist(), k=2000)
        token = next((t for t in some if b'"' in spelled[t] or b"\n" in spelled[t]), some[0])
        assert client.step([seq], drafts=[[token, *some[:2]]]).valid()[0] >= 1
        seq.accept([token])
        assert seq.error is None
        assert len(seq.tokens) <= options["max_tokens"]
        if seq.finished or rng.random() < 0.1:
            ends += seq.finished
            seq = seq.fork()
            seq.rollback(rng.randint(1, len(seq.tokens) if seq.finished else 1))
    assert ends


def write_within(client, tokenizer, schema, document, max_tokens):
    """Each mask must allow the document's next token."""
    grammar = client.compile(mc.JsonSchema(schema, key_order="any"), steerable=True)
    tokens = [*encode(tokenizer, json.dumps(document)), client.stop_tokens[0]]
    with client.open(grammar, max_tokens=max_tokens(len(tokens)), spans=False) as seq:
        assert client.step([seq], drafts=[tokens]).valid() == [len(tokens)]
        assert seq.error is None


def test_a_budget_works_with_200_keys_in_any_order(client, tokenizer):
    names = [f"field_{n}" for n in range(200)]
    schema = closed(**{name: {"type": "integer"} for name in names})
    document = dict.fromkeys(random.Random(0).sample(names, 200), 1)
    write_within(client, tokenizer, schema, document, lambda length: 2 * length)


def test_a_budget_works_deep_in_a_recursive_union(client, tokenizer):
    def branch(key):
        members = {key: {"type": "string"}, "child": {"$ref": "#"}}
        return {"type": "object", "properties": members, "additionalProperties": True}

    document = {}
    for key in "abc" * 5:
        document = {key: "x", "child": document}
    write_within(client, tokenizer, {"anyOf": list(map(branch, "abc"))}, document, lambda _: 4096)
