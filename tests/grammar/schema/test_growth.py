"""Large schemas are written in other ways than small ones. These mean the same, and stay small."""

import itertools
import json
import random
from unittest import mock

import generators
import jsonschema
import pytest
from in_process import Loaded, allowed, text_of

from maskd.automaton import order
from maskd.backends.llguidance import writer
from maskd.bench.growth import KINDS
from maskd.grammar import cfg
from maskd.grammar.regular import strings
from maskd.grammar.schema import arrays, counting, objects, solve
from maskd.grammar.schema.lower import lower
from maskd.grammar.spec import Refused, Spec

NULL, BOOLEAN = {"type": "null"}, {"type": "boolean"}


def lowered(kind, size, key_order="schema"):
    schema, _ = KINDS[kind].make(size, "name")
    return lower(schema, Spec("json_schema", key_order=key_order)).root


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.startswith("oneOf of")])
def test_branches_are_not_compared_in_pairs(kind):
    def meetings(size):
        with mock.patch.object(solve, "meet", side_effect=solve.meet) as spy:
            lowered(kind, size)
        return spy.call_count

    assert meetings(100) <= 12 * meetings(10)


@pytest.mark.parametrize("key_order", ["schema", "any"])
@pytest.mark.parametrize(
    "kind", [kind for kind in KINDS if "ropert" in kind or "ontains" in kind or "prefix" in kind]
)
def test_ten_times_the_size_takes_no_more_than_fifteen_times_the_symbols(kind, key_order):
    def symbols(size):
        rules = cfg.reachable(lowered(kind, size, key_order))
        return sum(len(body) for rule in rules for body in rule.productions)

    assert symbols(1300) <= 15 * symbols(130)


@pytest.mark.parametrize(
    "kind", [kind for kind in KINDS if "oneOf" not in kind and not KINDS[kind].best_effort]
)
def test_llguidance_gets_no_long_list_of_alternatives_and_no_deep_right_recursion(kind):
    """A step costs the square of the alternatives, and of the rules that one item ends."""
    lines = writer.write(lowered(kind, 600), {}, {}).splitlines()
    rules = {name: body.split(" | ") for name, body in (line.split(": ", 1) for line in lines)}
    rules = {name: bodies for name, bodies in rules.items() if name.islower()}
    assert max(map(len, rules.values())) < 10
    ending = set(rules)
    for _ in range(40):
        ending = {body.split()[-1] for name in ending for body in rules[name]} & rules.keys()
    assert not ending


def some_object(rng):
    names = rng.sample(
        ["a", "b", "c", "d", "e", "ab", "ba", "cc", "abc", "abd", "x"], rng.randint(2, 10)
    )
    values = [NULL, NULL, BOOLEAN, {"const": 1}, False, {"$ref": "#/$defs/endless"}]
    required = [name for name in names if rng.random() < 0.25]
    schema = {
        "type": "object",
        "properties": {name: rng.choice(values[: 4 if name in required else 6]) for name in names},
        "required": required,
        "$defs": {
            "endless": {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/endless"}}
        },
    }
    bounds = zip(
        ("minProperties", "maxProperties"), sorted(rng.choices(range(7), k=2)), strict=True
    )
    return schema | {keyword: count for keyword, count in bounds if rng.random() < 0.6}


def plain_and_large(monkeypatch, schema, backend):
    """As plain rules, and as a large object is written. Either is None if it is refused."""
    for limit in (1000, -1):
        monkeypatch.setattr(objects, "_MAX_PLAIN_OPTIONAL", limit)
        try:
            yield Loaded(schema, backend, steerable=True, key_order="schema", whitespace="spaced")
        except Refused:
            yield None


def test_a_large_object_has_the_masks_of_plain_rules_under_any_budget(monkeypatch, backend):
    followed = 0
    for seed in range(15):
        rng = random.Random(seed)
        plain, large = plain_and_large(monkeypatch, some_object(rng), backend)
        assert (plain is None) == (large is None), seed
        for spare in (None, None, 0, 3, 12) if plain else ():
            assert large.compiled.min_tokens == plain.compiled.min_tokens
            budget = None if spare is None else plain.compiled.min_tokens + spare
            ours, theirs = large.open(budget), plain.open(budget)
            while not theirs.stopped:
                token = rng.choice(mask := allowed(theirs))
                assert allowed(ours) == mask, (seed, text_of(theirs))
                assert (ours.push(token), theirs.push(token)) == (True, True)
            followed += bool(large.compiled.repeat_rules)
    assert followed > 35


def test_a_large_object_takes_undeclared_keys_last(monkeypatch):
    finished = 0
    for seed in range(10):
        rng = random.Random(seed)
        schema = some_object(rng) | {"additionalProperties": NULL}
        schema |= {"propertyNames": {"enum": [*schema["properties"], "y", "z"]}}
        plain, large = plain_and_large(monkeypatch, schema, "llguidance")
        assert (plain is None) == (large is None), seed
        for spare in (0, 15, 200) if plain else ():
            cursor = large.open(budget := large.compiled.min_tokens + spare)
            while not cursor.stopped:
                assert cursor.push(rng.choice(allowed(cursor))), (seed, text_of(cursor))
            assert len(cursor.tokens) <= budget
            assert plain.takes(text_of(cursor)), (seed, text_of(cursor))
            jsonschema.validate(json.loads(text_of(cursor)), schema)
            cursor = plain.open(plain.compiled.min_tokens + spare)
            while not cursor.stopped:
                cursor.push(rng.choice(allowed(cursor)))
            once = json.dumps(json.loads(text_of(cursor)))
            assert large.takes(once), (seed, once)
            finished += 1
    assert finished > 15


def test_cheapest_entries_in_order_are_first_in_the_alphabet():
    for seed in range(300):
        rng = random.Random(seed)
        texts = rng.sample([b"a.", b"b.", b"c.", b"d.", b"e.", b"f.", b".", b"aa.", b"bb."], 8)
        places = sorted(rng.sample(range(8), 2))
        optional, more = [n for n in range(8) if n not in places], rng.randint(1, 5)
        counts = cfg.Counts(8, 2, 2 + more, None, (places[0], places[1] - 1))
        needed, others = (
            dict(enumerate([texts[n] for n in among], first))
            for among, first in ((places, 0), (optional, 2))
        )
        every = (
            b"".join(texts[n] for n in sorted([*places, *chosen]))
            for chosen in itertools.combinations(optional, more)
        )
        best = min(every, key=lambda text: (len(text), text))
        assert b"".join(order.cheapest(counts, needed, others, more)) == best


COUNTED = [
    {},
    {"minContains": 0, "maxContains": 0},
    {"minContains": 0, "maxContains": 2},
    {"minContains": 2, "maxContains": 3},
    {"minContains": 2},
    {"minContains": 5},
    {"minContains": 5, "maxItems": 6},
    {"minItems": 3, "maxContains": 1},
    {"minItems": 3},
    {"maxItems": 5},
    {"minItems": 3, "maxItems": 6},
    {"minItems": 5, "maxItems": 5},
    {"prefixItems": [{"const": 0}, {}], "minContains": 2},
    {"prefixItems": [{}, {"const": 0}, {}, {}, {"const": 1}, {}], "minItems": 2},
    {"allOf": [{"contains": {"const": 0}, "minContains": 2}]},
]


@pytest.mark.parametrize("more", COUNTED, ids=json.dumps)
def test_every_short_array_is_judged_as_a_validator_would(monkeypatch, backend, more):
    monkeypatch.setattr(counting, "_MAX_SHORT", 1)
    monkeypatch.setattr(arrays, "_MAX_CHAIN", 1)
    schema = {"type": "array", "items": {"enum": [0, 1]}, "contains": {"const": 1}, **more}
    grammar, validator = Loaded(schema, backend), jsonschema.Draft202012Validator(schema)
    for length in range(8):
        for items in map(list, itertools.product((0, 1), repeat=length)):
            assert grammar.takes(json.dumps(items)) == validator.is_valid(items), items


def test_counts_need_no_state_each():
    schema = {"type": "array", "items": {"enum": [0, 1]}, "contains": {"const": 1}}
    by_matches = Loaded(schema | {"minContains": 5000, "maxContains": 5001})
    assert [by_matches.takes(json.dumps([1] * n)) for n in (4999, 5001, 5002)] == [0, 1, 0]
    by_length = Loaded(schema | {"maxItems": 5000})
    assert [by_length.takes(json.dumps([0] * n + [1])) for n in (4999, 5000)] == [1, 0]


def test_a_large_minimum_needs_no_negation_that_a_mask_cannot_enforce():
    item = {"properties": {"a": {"uniqueItems": True, "items": NULL}}, "required": ["a"]}
    grammar = Loaded({"type": "array", "contains": item, "minContains": 6})
    assert [grammar.takes(json.dumps([{"a": []}] * n)) for n in (5, 6)] == [False, True]


@pytest.mark.slow
def test_the_index_misses_no_branch_that_overlaps(monkeypatch):
    """Without it, every pair is tried."""
    rejected = 0
    for seed in range(60):
        rng = random.Random(seed)
        values = [generators.value(rng) for _ in range(8)]
        branches = [{"const": rng.choice(values)} for _ in range(4)]
        branches += [{"type": "string", "pattern": rng.choice(generators.PATTERNS)}]
        branches += [{"type": "number", "minimum": (low := rng.randrange(5)), "maximum": low + 2}]
        branches += [{"type": "object", "required": [rng.choice(generators.NAMES)]}]
        branches += [{"type": "array", "items": {"const": rng.choice(values)}}]
        schema, verdicts = {"oneOf": rng.sample(branches, 6)}, []
        for few in (0, 100):
            monkeypatch.setattr(solve, "_FEW_BRANCHES", few)
            grammar = Loaded(schema, extra_properties=True, key_order="any", best_effort=True)
            verdicts.append([grammar.takes(json.dumps(v, ensure_ascii=False)) for v in values])
        assert verdicts[0] == verdicts[1], seed
        matches = [
            [jsonschema.Draft202012Validator(b).is_valid(v) for b in schema["oneOf"]]
            for v in values
        ]
        rejected += sum(
            sum(each) > 1 and not took for each, took in zip(matches, verdicts[0], strict=True)
        )
    assert rejected > 30


def test_a_long_list_of_texts_is_a_shallow_tree_of_the_same_texts():
    texts = ["", *(f"item{n}" for n in range(0, 3000, 3)), *("a" * n for n in range(1, 100))]
    language = strings.one_of(texts)
    assert all(map(language.matches, texts))
    assert not any(map(language.matches, ["item", "item1", "item30000", "b", "a" * 100]))


def test_an_object_that_would_take_too_many_plain_rules_is_refused_before_they_are_written():
    schema, _ = KINDS["maxProperties"].make(2000, "name")
    with mock.patch.object(objects.Builder, "rule") as rule, pytest.raises(Refused, match="split"):
        lower(schema, Spec("json_schema", plain_rules=True))
    assert not rule.called
