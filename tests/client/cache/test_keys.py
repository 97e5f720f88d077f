"""Cached states forget undeclared and optional keys, and the client keeps those distinct."""

import json
import random

import pytest
from daemons import learn
from support import closed, encode
from twins import counting

import maskd_client as mc

ANY_OBJECT = mc.JsonSchema({"type": "object"})
TOOL = mc.Tools([{"name": "f", "parameters": closed(q={"type": "object"})}], format="hermes")
CALL = '{ <tool_call>\n{"name": "f", "arguments": {"q": %s}}\n</tool_call>'
KEYS = ["a", "a.", "a b", "ab", "name", "name_2", "", ".", "é", '"', "{", "a/", "name)"]


@pytest.fixture(scope="module")
def clients(daemon, vocabulary):
    with (
        mc.connect(daemon.target, vocabulary) as cached,
        mc.connect(daemon.target, vocabulary, state_cache_bytes=0) as plain,
    ):
        yield cached, plain


def misses_in(clients, spec, tokens):
    """Compares every mask with the daemon's."""
    (cached, plain), misses = clients, 0
    with cached.open(cached.compile(spec)) as ours, plain.open(plain.compile(spec)) as theirs:
        for token in tokens:
            with counting() as counts:
                mask = cached.step([ours]).bitmask()
            misses += counts["state_cache_misses"]
            assert (mask == plain.step([theirs]).bitmask()).all(), plain.vocabulary.decode(
                ours.tokens
            )
            ours.accept([token])
            theirs.accept([token])
    learn(cached)
    return misses


def some_object(rng, depth=2):
    values = [lambda: 1, lambda: '", "a": {', lambda: [some_object(rng, 0), some_object(rng, 0)]]
    values += [lambda: some_object(rng, depth - 1)] * 2
    keys = rng.sample(KEYS[: rng.choice([6, len(KEYS)])], rng.randint(1, 4))
    return {key: rng.choice(values if depth else values[:2])() for key in keys}


@pytest.mark.parametrize(
    ("spec", "frame"), [(ANY_OBJECT, "%s"), (TOOL, CALL)], ids=["bare", "tool"]
)
@pytest.mark.slow
def test_every_mask_is_the_daemons(clients, tokenizer, spec, frame):
    for seed in range(4):
        rng = random.Random(seed)
        separators = rng.choice([(",", ":"), (", ", ": ")])
        text = json.dumps(some_object(rng), ensure_ascii=seed % 2, separators=separators)
        tokens = encode(tokenizer, frame % text)
        assert min(misses_in(clients, spec, tokens) for _ in range(2)) < len(tokens)


def test_new_keys_need_no_daemon_even_where_one_could_repeat(clients, tokenizer):
    def misses(text):
        return misses_in(clients, ANY_OBJECT, encode(tokenizer, text))

    for _ in range(2):
        misses('{"one": [{"two": "x", "three_4": "y"}, {"two": "z"}], "five": "w"}')
    assert misses('{"city": [{"name": "a", "zip_code": "b"}, {"name": "c"}], "name": "d"}') == 0
    assert misses('{"city": [{"name": "a", "name_2": "b"}, {"name": "c"}], "x": "d"}') == 0


def test_a_repeat_that_no_mask_was_asked_for_still_fails(clients, tokenizer):
    for _ in range(2):
        misses_in(clients, ANY_OBJECT, [*encode(tokenizer, '{"a": 1, "b": 2}'), 2])
    cached = clients[0]
    for text, error in [('{"x": 1, "y": 2}', type(None)), ('{"x": 1, "x": 2}', mc.TokenRejected)]:
        with cached.open(cached.compile(ANY_OBJECT)) as seq:
            seq.accept([*encode(tokenizer, text), 2])
            assert (seq.finished, type(seq.error)) == (True, error)


INT, LIST = {"type": "integer"}, {"type": "array", "items": {"type": "string"}}
INNER = closed(x=INT, name=LIST, name_2={"type": "string"}) | {"required": []}
OPTIONAL = closed(
    name={"type": "string"},
    name_2=INT,
    number=LIST,
    id=INT,
    inner=INNER,
    rows={"type": "array", "items": {"anyOf": [INNER, closed(x=INT, y=INT)]}},
    last={"type": "boolean"},
    more=INNER | {"additionalProperties": INT},
) | {"required": ["id", "last"]}


def some_document(rng, schema):
    schema = rng.choice(schema.get("anyOf", [schema]))
    if schema["type"] == "array":
        return [some_document(rng, schema["items"]) for _ in range(rng.randint(0, 2))]
    if schema["type"] != "object":
        return {"integer": 7, "string": rng.choice(["", "a."]), "boolean": True}[schema["type"]]
    keys = list(schema["required"])
    for key in schema["properties"]:
        if key not in keys and rng.random() < 0.8:
            keys.insert(rng.randint(0, len(keys)), key)
    return {key: some_document(rng, schema["properties"][key]) for key in keys}


@pytest.mark.slow
@pytest.mark.parametrize("whitespace", ["auto", "compact"])
def test_every_mask_among_optional_keys_is_the_daemons(clients, tokenizer, whitespace):
    spec = mc.JsonSchema(OPTIONAL, whitespace)
    separators = (",", ":") if whitespace == "compact" else None
    for seed in range(4):
        text = json.dumps(some_document(random.Random(seed), OPTIONAL), separators=separators)
        tokens = encode(tokenizer, text)
        assert min(misses_in(clients, spec, tokens) for _ in range(2)) < len(tokens) / 4


def test_a_new_set_of_optional_keys_needs_no_daemon_and_is_drafted(clients, tokenizer):
    names = ["alpha", "beta", "gamma", "delta", "kappa", "sigma", "omega", "theta"]
    spec, cached = mc.JsonSchema(closed(**dict.fromkeys(names, INT)) | {"required": []}), clients[0]

    def misses(*dropped):
        text = json.dumps({name: 1 for name in names if name not in dropped})
        return misses_in(clients, spec, [*encode(tokenizer, text), *cached.stop_tokens])

    for _ in range(3):
        misses()
    assert (misses("gamma"), misses("delta", "sigma")) == (0, 0)
    with cached.open(cached.compile(spec)) as seq:
        seq.accept(encode(tokenizer, '{"alpha": 1, "beta": 1, "kappa": 1'))
        assert tokenizer.decode(cached.propose([seq])[0]).startswith(', "sigma":')


@pytest.mark.parametrize("rest", [' "x": 2}}', ' "name_2": "", "name": [],', '\n\n\n"x": 2}}'])
def test_no_cached_state_hides_a_repeated_optional_key(clients, tokenizer, rest):
    spec, start = mc.JsonSchema(OPTIONAL), '{"id": 1, "last": true, "inner": {"x": 1,'
    cached, tokens = clients[0], encode(tokenizer, start + rest)
    for _ in range(3):
        with cached.open(cached.compile(spec)) as seq:
            seq.accept(tokens)
            cached.step([seq]).wait()
            assert isinstance(seq.error, mc.TokenRejected)
        learn(cached)
