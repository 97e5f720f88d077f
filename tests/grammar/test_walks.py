"""Seeded random walks and random values, over generated schemas and both backends."""

import itertools
import json
import random

import generators
import jsonschema
import pytest
from support import passes

import maskd_client as mc
from maskd._walks import Walker

FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER


def key_orders(value):
    if isinstance(value, dict):
        for keys in itertools.permutations(value):
            for items in itertools.product(*[key_orders(value[key]) for key in keys]):
                yield dict(zip(keys, items, strict=True))
    elif isinstance(value, list):
        yield from map(list, itertools.product(*map(key_orders, value)))
    else:
        yield value


@pytest.mark.slow
def test_walks_end_valid_and_no_invalid_value_passes_in_any_key_order(bytewise, backend):
    walker, compiled, valid, accepted = Walker(bytewise), 0, 0, 0
    for seed in range(120):
        rng = random.Random(seed)
        schema, values = generators.document(rng), [generators.value(rng) for _ in range(12)]
        validator = jsonschema.Draft202012Validator(schema, format_checker=FORMATS)
        spec = mc.JsonSchema(schema, ["spaced", "flexible"][seed % 5 == 0], seed % 3 > 0)
        error = bytewise.compile_async(spec, backend).exception()
        if error is not None:
            assert error.pointer is not None
            assert "no value" not in str(error) or not any(map(validator.is_valid, values))
            continue
        grammar, compiled = bytewise.compile(spec, backend), compiled + 1
        for walk_seed in range(3):
            walk = walker.walk(grammar, walk_seed, generators.STRINGS, wander=20)
            assert walk.valid, (seed, walk)
            assert validator.is_valid(json.loads(walk.text)), (seed, walk)
        for value in values:
            orders = itertools.islice(key_orders(value), 6)
            passed = any(
                passes(bytewise, grammar, json.dumps(v, ensure_ascii=False)) for v in orders
            )
            assert validator.is_valid(value) or not passed, (seed, value)
            if spec.extra_properties and validator.is_valid(value):
                valid, accepted = valid + 1, accepted + passed
    assert compiled > 60
    assert accepted > 0.97 * valid > 150


EXAMPLES = {
    "date": "2024-02-29",
    "time": "23:59:01.5+05:30",
    "date-time": "1999-12-31T00:00:00Z",
    "duration": "P1Y2M3DT4H",
    "email": "jo.e+tag@mail.example.com",
    "idn-email": "jo@example.com",
    "hostname": "db-1.eu.example.com",
    "idn-hostname": "example.com",
    "ipv4": "192.168.0.255",
    "ipv6": "2001:db8::8a2e:370:7334",
    "uri": "https://user@example.com:8080/a%20b?q=1#top",
    "uri-reference": "../a/b?c",
    "iri": "https://example.com/größe",
    "iri-reference": "größe#x",
    "uri-template": "/users/{id}{?page,size}",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
    "json-pointer": "/a~1b/0",
    "relative-json-pointer": "1/name",
    "regex": r"^(?:[a-z0-9_]+|\d{2,4})\.txt$",
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_every_format_of_the_specification_is_enforced(bytewise, name):
    grammar = bytewise.compile(mc.JsonSchema({"type": "string", "format": name}))
    assert name in FORMATS.checkers
    assert passes(bytewise, grammar, json.dumps(EXAMPLES[name], ensure_ascii=False))
    walker = Walker(bytewise)
    for seed in range(15):
        walk = walker.walk(grammar, seed, [EXAMPLES[name]], wander=30)
        assert FORMATS.conforms(json.loads(walk.text), name), walk.text
