import gc
import json
import math

import pytest
from in_process import IDS, STOP, VOCAB, vocab_of
from support import encode

from maskd._memo import forget_all
from maskd.backends.compile import Backends, compile_spec
from maskd.grammar.regular import algebra
from maskd.grammar.spec import Spec
from maskd.tokens.splitter import Splitter
from maskd.worker.deriver import deriver
from maskd.worker.deriver.following import follow
from maskd.worker.messages import Derive, Open


def test_a_dropped_graph_leaves_nothing_but_entries_in_bounded_caches(monkeypatch):
    monkeypatch.setattr(deriver, "_MAX_GRAPHS", 2)
    backends = Backends(VOCAB)
    derive, held = deriver.Deriver(VOCAB, backends, None), []
    for grammars in (range(100, 120), range(120, 180)):
        for n in grammars:
            spec = Spec("json_schema", json.dumps({"const": f"{n} apples, {n}"}))
            source = spec, compile_spec(spec, VOCAB, backends, 100)
            opened = Open(frozenset([STOP]), grammar=n)
            assert derive.answer(Derive(opened, source, 0, 0, [[]], True)).states
        forget_all()
        gc.collect()
        held.append(len(algebra._interned))
    assert held[1] - held[0] < 60


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"separators": (",", ":")}])
def test_exploring_finds_other_keys_in_the_models_layout_alone(monkeypatch, layout):
    monkeypatch.setattr(deriver, "_EXPLORING_SECONDS", 60)
    backends, inner = Backends(VOCAB), {"properties": {"x": {"type": "null"}}, "type": "object"}
    schema = {"type": "object", "properties": {"a": {"type": "null"}, "b": inner}}
    spec = Spec("json_schema", json.dumps(schema | {"required": ["a"]}))
    source, opened = (spec, compile_spec(spec, VOCAB, backends, 100)), Open(frozenset([STOP]))
    derive = deriver.Deriver(VOCAB, backends, None)
    seen = [IDS[byte] for byte in json.dumps({"a": None}, **layout).encode()]
    while not derive.answer(Derive(opened, source, 0, 0, [seen], False)).states_at:
        pass
    while derive.answer(Derive(opened, source, 0, 0, [], True)).more_to_explore:
        pass
    graph = derive._graphs[opened, False].graph

    def is_derived(**layout):
        node = graph.start
        for byte in json.dumps({"a": None, "b": {"x": None}}, **layout).encode():
            node = node and node.state and graph.nodes.get(node.target(IDS[byte]))
        return bool(node and node.state)

    assert is_derived(**layout)
    assert not is_derived(**{} if layout else {"indent": 2})


def derived(derive, vocab, number, schema, logs):
    """The graph, once it has followed these logs and explored."""
    spec, opened = Spec("json_schema", json.dumps(schema)), Open(frozenset([2]), grammar=number)
    source = spec, compile_spec(spec, vocab, derive._backends, 100)
    while len(derive.answer(Derive(opened, source, 0, 0, logs, False, True)).states_at) < len(logs):
        pass
    while derive.answer(Derive(opened, source, 0, 0, [], True, True)).more_to_explore:
        pass
    return derive._graphs[opened, True].graph


@pytest.fixture(scope="module")
def real(tokenizer):
    vocab = vocab_of(tokenizer)
    return deriver.Deriver(vocab, Backends(vocab), Splitter(vocab)), vocab


def test_schemas_that_differ_in_their_keys_share_all_class_rows(real, tokenizer, monkeypatch):
    monkeypatch.setattr(deriver, "_EXPLORING_AGAIN_SECONDS", 0)
    monkeypatch.setattr(deriver, "_EXPLORING_SECONDS", 0)
    rows = []
    for number, names in enumerate([("city", "street_name", "zip"), ("title", "page_count", "id")]):
        schema = {"type": "object", "additionalProperties": {"type": "string"}}
        schema["properties"] = dict.fromkeys(names, schema["additionalProperties"])
        log = encode(tokenizer, json.dumps(dict.fromkeys([*names, "other"], "a b")))
        graph = derived(*real, number, schema, [log])
        rows.append({node.class_row for node in graph.nodes.values() if node.class_row})
    assert rows[0] == rows[1]


def test_exploring_goes_on_into_the_value_of_an_unseen_key(real, tokenizer, monkeypatch):
    monkeypatch.setattr(deriver, "_EXPLORING_SECONDS", 60)
    text = {"type": "string"}
    schema = {"properties": {"name": text, "tags": {"type": "array", "items": text}}}
    graph = derived(*real, 2, schema, [encode(tokenizer, '{"name": "a"}')])
    known = len(graph.states)
    follow(graph, encode(tokenizer, '{"name": "b", "tags": ["c d", "e"]}'), math.inf)
    assert len(graph.states) == known
