"""Work that must not happen."""

from unittest import mock

from support import BYTES

from maskd.automaton.tokens.guide import Guide
from maskd.backends.compile import Backends, compile_spec
from maskd.backends.llguidance.backend import LlguidanceGrammar
from maskd.backends.llguidance.by_id import ByIdGrammar
from maskd.grammar.spec import Spec
from maskd.tokens.vocab import Vocab
from maskd.worker.mask_codes import Outbox
from maskd.worker.messages import Open
from maskd.worker.sequence.opening import Guides, WorkerGrammar

VOCAB = Vocab(BYTES.tokens, frozenset([256]), 257, "")
A = BYTES.tokens.index(b"a")


def calls(owner, method, steps, **options):
    backends = Backends(VOCAB)
    compiled = compile_spec(Spec("regex", "a*bc", steerable=True), VOCAB, backends, 9)
    grammar = WorkerGrammar(compiled, backends[compiled.backend], VOCAB, None)
    with mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method)) as spy:
        cursor = grammar.open(Open(frozenset([256]), **options), Guides(VOCAB))
        for _ in range(steps):
            assert isinstance(Outbox(1 << 20).mask(cursor), bytes)
            assert cursor.push(A)
    return spy.call_count


def test_far_from_its_limit_a_budget_follows_no_token():
    assert calls(Guide, "after_token", 10, max_tokens=20) == 0
    assert calls(Guide, "after_token", 17, max_tokens=20) > 0


def test_reasoning_makes_no_matcher():
    assert calls(LlguidanceGrammar, "matcher", 5, marker=b"ab") == 0
    assert calls(LlguidanceGrammar, "matcher", 5, marker=b"aaa") == 1


def test_text_that_looks_like_a_token_id_does_not_make_rollbacks_replay():
    def is_by_id(kind, text):
        backends = Backends(VOCAB)
        compiled = compile_spec(Spec(kind, text, backend="llguidance"), VOCAB, backends, 9)
        return isinstance(backends[compiled.backend].load(compiled), ByIdGrammar)

    assert not is_by_id("json_schema", '{"const": "a<[1]"}')
    assert not is_by_id("lark", 'start: "a<[1]>"')
    assert is_by_id("lark", 'start: "a" <[256]>')
    assert is_by_id("lark", 'start: "a" <[256]> x\nx[max_tokens=3]: /b+/')


def test_guides_that_have_grown_since_they_were_opened_count_as_grown(monkeypatch):
    backends, guides = Backends(VOCAB), Guides(VOCAB)
    automaton = compile_spec(Spec("regex", "a*bc", steerable=True), VOCAB, backends, 9).automaton
    first = guides.get(1, automaton)
    guides.get(2, automaton)
    assert guides.get(1, automaton) is first
    monkeypatch.setattr(Guide, "size", property(lambda guide: 40_000 * (guide is first)))
    guides.get(2, automaton)
    assert guides.get(1, automaton) is not first
