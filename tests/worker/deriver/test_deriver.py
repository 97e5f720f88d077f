import gc
import json

from in_process import STOP, VOCAB

from maskd._memo import forget_all
from maskd.backends.compile import Backends, compile_spec
from maskd.grammar.regular import algebra
from maskd.grammar.spec import Spec
from maskd.worker.deriver import deriver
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
