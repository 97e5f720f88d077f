"""Tokens that are pushed early give the spans of those that are pushed one by one."""

import json
import random

import pytest
from in_process import vocab_of
from support import encode

from maskd.backends.compile import Backends, compile_spec
from maskd.grammar.spec import Spec
from maskd.tokens.splitter import Splitter
from maskd.worker.messages import Open
from maskd.worker.sequence.opening import Guides, WorkerGrammar

ITEM = {
    "type": "object",
    "properties": {
        "größe 日本語": {"enum": ["🙂🙂 groß und weit", 'a "b"\n c']},
        "long_description_text": {"type": "string"},
        "numbers": {"type": "array", "items": {"type": "integer"}},
        "free": {"type": "object"},
        "one": {"const": {"a": "x, y"}},
    },
    "required": ["größe 日本語", "long_description_text"],
}
VALUES = [
    {
        "größe 日本語": "🙂🙂 groß und weit",
        "long_description_text": "東京 is {big}",
        "free": {"a": 1},
    },
    {"größe 日本語": 'a "b"\n c', "long_description_text": "", "numbers": list(range(40))},
    {"one": {"a": "x, y"}, "größe 日本語": 'a "b"\n c', "long_description_text": "a\\b c d"},
]


@pytest.mark.parametrize("layout", [{}, {"indent": 2}])
def test_at_any_length_and_after_a_rollback_or_a_fork(tokenizer, backend, layout):
    vocab, rng = vocab_of(tokenizer), random.Random(0)
    backends = Backends(vocab)
    spec = Spec("json_schema", json.dumps({"type": "array", "items": ITEM}), backend=backend)
    compiled = compile_spec(spec, vocab, backends, 100)
    grammar = WorkerGrammar(compiled, backends[backend], vocab, Splitter(vocab))
    tokens = encode(tokenizer, json.dumps(VALUES, ensure_ascii=False, **layout))

    def opened():
        return grammar.open(Open(frozenset([tokenizer.eos_token_id])), Guides(vocab))

    plain, spans = opened(), []
    for token in tokens:
        spans.append((plain.span(), plain.spacing))
        if not plain.push(token):
            break
    assert len(spans) > 150
    assert sum(bool(span) for span, _ in spans) > 30
    for length in range(1, len(spans), 3):
        cursor = opened()
        assert all(map(cursor.push_early, tokens[: length - 1]))
        assert cursor.fork().span() == spans[length - 1][0]
        assert cursor.push(tokens[length - 1])
        assert (cursor.span(), cursor.spacing) == spans[length]
        cursor.truncate(back := rng.randrange(length))
        assert (cursor.span(), cursor.spacing) == spans[back]
