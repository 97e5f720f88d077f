"""A narrowed mask holds just the tokens that are taken, even where one spans many terminals."""

import json
import random

import numpy as np
import pytest
from support import BYTES

from maskd.backends.compile import Backends, compile_spec
from maskd.grammar.spec import Spec
from maskd.tokens.vocab import Vocab, unpack
from maskd.worker.messages import Open
from maskd.worker.sequence.opening import Guides, WorkerGrammar

PIECES = ['"', "a", "b", ",", ", ", ":", "{", "}", "[", "]", "1", "0", ".", '""', '"a"', r"\u0061"]
STOP = 256
INT, TEXT = {"type": "integer"}, {"type": "string"}


def unique(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


SCHEMAS = {
    "strings": unique(TEXT, minItems=2),
    "few strings": unique(TEXT | {"pattern": "^[ab]{0,2}$"}, minItems=4),
    "numbers": unique({"type": "number", "minimum": 0, "maximum": 11, "multipleOf": 0.5}),
    "nested": {"type": "array", "items": unique({"type": ["string", "integer"]}, maxItems=3)},
    "either": {"anyOf": [unique(TEXT), {"type": "array", "items": TEXT | {"maxLength": 1}}]},
    "open": {
        "type": "object",
        "properties": {"a": INT},
        "required": ["a", "b"],
        "maxProperties": 4,
    },
}


@pytest.fixture(scope="module")
def backends():
    rng = random.Random(0)
    longer = {"".join(rng.choices(PIECES, k=rng.randint(2, 6))).encode() for _ in range(900)}
    tokens = [*BYTES.tokens, *sorted(longer | {b'["",""]', b"[1,1]", b'","a"]', b'":1}'})]
    vocab = Vocab(tokens, frozenset([STOP]), len(tokens), "")
    return vocab, Backends(vocab)


def checked_mask(cursor, vocab):
    allowed = np.flatnonzero(unpack(cursor.finish(*cursor.raw_mask()), vocab.width)).tolist()
    taken, length = [], len(cursor.tokens)
    for token in range(vocab.width):
        taken += [token] * cursor.push(token)
        cursor.truncate(length)
    assert allowed == taken, [vocab.tokens[token] for token in cursor.tokens]
    return allowed


def check(backends, name, seed, backend, whitespace, spare):
    vocab, rng, schema = backends[0], random.Random(seed), json.dumps(SCHEMAS[name])
    options = {"extra_properties": True, "key_order": "any", "steerable": spare is not None}
    spec = Spec("json_schema", schema, whitespace=whitespace, backend=backend, **options)
    compiled = compile_spec(spec, *backends, 9)
    opened = Open(frozenset([STOP]), spare and compiled.min_tokens + spare)
    cursor = WorkerGrammar(compiled, backends[1][backend], vocab, None).open(opened, Guides(vocab))
    for _ in range(12):
        allowed = checked_mask(cursor, vocab)
        likely = [token for token in allowed if token > STOP or vocab.tokens[token] in b'"ab1,: ']
        if not cursor.push(rng.choice(likely or allowed)) or cursor.stopped:
            break


@pytest.mark.parametrize("name", ["few strings", "nested", "either"])
def test_the_mask_is_what_the_matcher_takes(backends, name):
    check(backends, name, 1, "llguidance", "compact", None)


@pytest.mark.parametrize("key_order", ["any", "schema"])
def test_so_it_is_where_one_token_fits_many_numbered_keys(backends, key_order):
    vocab, names = backends[0], [f"a{n:b}" for n in range(140)]
    schema = json.dumps({"properties": dict.fromkeys(names, INT), "type": "object"})
    spec = Spec("json_schema", schema, whitespace="compact", key_order=key_order)
    compiled = compile_spec(spec, *backends, 9)
    grammar = WorkerGrammar(compiled, backends[1][compiled.backend], vocab, None)
    cursor = grammar.open(Open(frozenset([STOP])), Guides(vocab))
    document = dict.fromkeys(["a0", "a10", "a1100", "a1111111", "a10001000"], 1)
    for byte in json.dumps(document, separators=(",", ":")).encode():
        assert (token := vocab.tokens.index(bytes([byte]))) in checked_mask(cursor, vocab)
        assert cursor.push(token)


@pytest.mark.slow
@pytest.mark.parametrize("whitespace", ["compact", "spaced", "flexible"])
@pytest.mark.parametrize("name", SCHEMAS)
def test_so_it_is_on_both_backends_and_within_a_budget(backends, backend, name, whitespace):
    check(backends, name, 2, backend, whitespace, None)
    check(backends, name, 3, backend, whitespace, 5)
