import json

from in_process import VOCAB, Loaded, vocab_of
from support import PERSON, closed

from maskd.backends.compile import Backends, compile_spec
from maskd.backends.xgrammar import backend
from maskd.grammar.spec import Spec


def test_the_rule_cache_stops_growing_and_earlier_grammars_still_work(monkeypatch):
    monkeypatch.setattr(backend, "_MAX_CACHED_COMPILES", 5)
    monkeypatch.setattr(backend, "_MAX_SERIALIZED_RULES", 0)
    backends, loaded, sizes = Backends(VOCAB), {}, []
    for n in range(10, 40):
        schema = json.dumps(closed(k={"const": n}))
        spec = Spec("json_schema", schema, whitespace="spaced", backend="xgrammar")
        loaded[n] = backends["xgrammar"].load(compile_spec(spec, VOCAB, backends, 100))
        sizes.append(backends["xgrammar"]._compiler.get_cache_size_bytes())
    assert 0 < max(sizes[-10:]) <= 1.2 * max(sizes[:10])
    for n, grammar in loaded.items():
        assert grammar.matcher().forced_bytes() == b'{"k": %d}' % n


def test_whitespace_keeps_its_bound_without_a_state_for_each_count(tokenizer):
    loaded = Loaded({"type": "array", "items": {"const": 1}}, "xgrammar")
    assert [n for n in range(70) if loaded.takes(f"[{' ' * n}1]")] == list(range(65))
    vocab = vocab_of(tokenizer)
    spec = Spec("json_schema", json.dumps(PERSON), backend="xgrammar")
    assert len(compile_spec(spec, vocab, Backends(vocab), 9).payload) < 4 << 20
