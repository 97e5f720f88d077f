"""Token budgets on generated schemas, with tokens that cross every boundary."""

import json
import random

import generators
import pytest

from maskd.automaton import follower
from maskd.backends.compile import Backends, compile_spec
from maskd.bench.growth import vocab_of
from maskd.grammar.spec import Refused, Spec
from maskd.tokens.vocab import unpack
from maskd.worker.messages import Open
from maskd.worker.sequence.opening import Guides, WorkerGrammar

VOCAB = vocab_of(generators.vocabulary())
STOP, BACKENDS = VOCAB.width - 1, Backends(VOCAB)
NUMBER = {"type": "integer"}
SCHEMAS = [
    {"properties": {"": NUMBER, "a": NUMBER}, "minProperties": 3},
    {"properties": {"": NUMBER}, "minProperties": 3},
    {"properties": {"a": NUMBER, "": {"type": "string"}, "b": NUMBER}, "minProperties": 2},
    {"properties": {"a": {"$ref": "#"}, "b": {"items": {"$ref": "#"}}}, "required": ["ab"]},
]


def walk(schema, key_order, rng, spares):
    options = {"key_order": key_order, "extra_properties": True, "best_effort": True}
    spec = Spec("json_schema", json.dumps(schema), steerable=True, **options)
    compiled = compile_spec(spec, VOCAB, BACKENDS, 100)
    grammar, guides = (
        WorkerGrammar(compiled, BACKENDS[compiled.backend], VOCAB, None),
        Guides(VOCAB),
    )
    for spare in spares:
        cursor = grammar.open(Open(frozenset([STOP]), compiled.min_tokens + spare), guides)
        guide, speller = cursor._guide, cursor._speller
        while not cursor.stopped:
            text = b"".join(VOCAB.tokens[token] for token in cursor.tokens)
            options = unpack(cursor.finish(*cursor.raw_mask()), VOCAB.width).nonzero()[0].tolist()
            assert options, (schema, key_order, spare, text)
            state = cursor._states.at(cursor.tokens)
            if (reach := guide.reach(state, speller)) < 1000:
                for token in rng.sample(options, min(8, len(options))):
                    after = follower.after(state, VOCAB.tokens[token])
                    assert token == STOP or guide.fits(after, int(reach), speller), (schema, text)
            ending = [t for t in options if set(VOCAB.tokens[t]) & set(b'"{[,')]
            assert cursor.push(rng.choice(ending if ending and rng.random() < 0.6 else options))
        assert len(cursor.tokens) <= compiled.min_tokens + spare


@pytest.mark.parametrize("key_order", ["auto", "any", "schema"])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_no_mask_is_empty_and_no_ending_passes_its_bound(schema, key_order):
    walk({"type": "object"} | schema, key_order, random.Random(0), [0, 0, 0, 1, 2, 12])


@pytest.mark.slow
def test_so_it_is_for_generated_schemas():
    rng, walked = random.Random(0), 0
    while walked < 120:
        try:
            walk(generators.document(rng), rng.choice(["auto", "any"]), rng, [0, 3, 25])
        except Refused:
            continue
        walked += 1
