"""Cached states stay exact where a rule remembers keys or items."""

import pytest
from daemons import learn
from support import allowed, closed
from twins import Twins, counting

import maskd_client as mc
from maskd._bytewise import connect_bytewise

FEW = {"type": "string", "pattern": "^[ab]?$"}
SHAPE = closed(width={"type": "boolean"}, wide={"enum": [1, 2]}, name={"type": "string"})
NESTED = closed(size=SHAPE | {"required": ["wide"]}, note={"type": "null"})
SETS = closed(
    a={"type": "array", "items": FEW, "uniqueItems": True},
    b={"type": "array", "items": {"type": "string"}, "uniqueItems": True},
    c={"type": "object", "additionalProperties": {"type": "null"}, "propertyNames": FEW},
)
MANY = {"properties": {f"k{n}": {"const": 1} for n in range(70)}, "maxProperties": 3}
TOOLS = [{"name": "resize", "parameters": NESTED}, {"name": "label", "parameters": SETS}]


def any_order(schema, **options):
    return mc.JsonSchema(schema, key_order="any", **options)


OPENINGS = {
    "keys": [(any_order(NESTED), "auto", {}), (any_order(NESTED), "auto", {"spare": 30})],
    "sets": [(any_order(SETS, whitespace=w), "auto", {}) for w in ("spaced", "compact")],
    "loose keys": [(any_order(NESTED), "xgrammar", {}), (any_order(MANY), "auto", {})],
    "open objects": [(any_order(NESTED, extra_properties=True), "auto", {})],
    "sets within a budget": [(any_order(SETS), "auto", {"spare": n}) for n in (4, 400)],
    "tools": [
        (mc.Tools(TOOLS, "required", format=name, parallel_tool_calls=False), "auto", {})
        for name in ("hermes", "qwen3_coder", "gemma4")
    ],
}


def compare(daemon, vocabulary, openings, rounds, steps):
    with (
        mc.connect(daemon.target, vocabulary) as cached,
        mc.connect(daemon.target, vocabulary, state_cache_bytes=0) as plain,
    ):
        twins = Twins(cached, plain, openings)
        twins.run_rounds(rounds, steps)
        return twins


def test_every_mask_and_span_is_the_daemons(daemon, vocabulary):
    openings = [OPENINGS["keys"][0], OPENINGS["sets"][0]]
    assert compare(daemon, vocabulary, openings, rounds=2, steps=30).hits > 30


@pytest.mark.slow
@pytest.mark.parametrize("kind", OPENINGS)
def test_so_it_is_on_long_walks(daemon, vocabulary, kind):
    twins = compare(daemon, vocabulary, OPENINGS[kind], rounds=3, steps=100)
    assert twins.hits > 60


def test_a_log_comes_back_to_the_cache_after_a_set(daemon):
    schema = closed(tags=SETS["properties"]["b"], note={"type": "string"})
    with connect_bytewise(daemon.target) as client:
        grammar, tokens = client.compile(mc.JsonSchema(schema)), client.vocabulary.tokens
        for first in ("x]", "y]", "z]"):
            with client.open(grammar) as seq:
                seq.accept(
                    [tokens.index(bytes([b])) for b in f'{{"tags": ["{first}", "{first}'.encode()]
                )
                hits = []
                for text, has_quote in (("", False), ('!"], "note": "a', True)):
                    seq.accept([tokens.index(bytes([byte])) for byte in text.encode()])
                    # One step checks the new tokens, and the next asks for their states.
                    for _ in range(2):
                        client.step([seq]).wait()
                        learn(client)
                    with counting() as counts:
                        assert (tokens.index(b'"') in allowed(client, seq)) == has_quote
                    hits.append(counts["state_cache_hits"])
        assert hits == [0, 1]
