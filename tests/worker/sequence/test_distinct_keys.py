"""Keys that are read off the text give the masks of following the rules, with any vocabulary."""

import json
import random

import numpy as np
import pytest
from in_process import Loaded
from support import BYTES

from maskd.backends.compile import Backends, compile_spec
from maskd.grammar import cfg
from maskd.grammar.spec import Spec
from maskd.tokens.vocab import Vocab, unpack
from maskd.worker.messages import Open
from maskd.worker.sequence.opening import Guides, WorkerGrammar
from maskd_client._wire.keys import START, KeyReader

STOP = 256
PIECES = ['"', '"', "a", ".", ",", ":", "{", "}", "]", "1", '":', ',"', "\\", "\\u00", "61", "/"]
WHOLE = [b'"a":1,"a"', b'":1,"a"', b'},"a"', b'\\/"', b'1"', b'","."', b'\\ude00"', b'0"', b'""']
# Each object's keys are close to each other, or equal but for their spelling.
TEXTS = [
    '{"a":1,"a.":{"a":[{"a":1},{"a":"\\",\\"a"}],".":1},"":1,"a..":1,".":1}',
    '{"a":1,"\\u0061a":1,"\\u00611":1,"/":1,"\\/a":1,"\\"":1,"\\".":1,"\\\\":1,"\\\\a":1}',
    '{"😀":1,"\\ud83d\\ude00a":1,"é":1,"\\u00e9.":1,"\\n":1,"\\u000a1":1}',
]
SCHEMAS = {
    "free": {"type": "object"},
    "open": {"type": "object", "properties": {"a": {"const": 1}}, "additionalProperties": {}},
}


@pytest.fixture(scope="module")
def backends():
    rng = random.Random(0)
    longer = {"".join(rng.choices(PIECES, k=rng.randint(2, 6))).encode() for _ in range(400)}
    tokens = [*BYTES.tokens, *sorted(longer.union(WHOLE))]
    vocab = Vocab(tokens, frozenset([STOP]), len(tokens), "")
    return vocab, Backends(vocab)


def opened(backends, schema, reads_keys):
    vocab, spec = backends[0], Spec("json_schema", json.dumps(schema), whitespace="compact")
    compiled = compile_spec(spec, *backends, 9)
    assert (compiled.lets_keys_repeat, compiled.repeat_rules is None) == (reads_keys, reads_keys)
    grammar = WorkerGrammar(compiled, backends[1][compiled.backend], vocab, None)
    return grammar.open(Open(frozenset([STOP])), Guides(vocab))


def allowed(cursor, vocab):
    return np.flatnonzero(unpack(cursor.finish(*cursor.raw_mask()), vocab.width)).tolist()


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize("text", TEXTS)
def test_masks_are_the_followers(backends, monkeypatch, name, text):
    vocab, reading = backends[0], opened(backends, SCHEMAS[name], True)
    monkeypatch.setattr(cfg, "may_need_repeats", lambda _: True)
    following, library = opened(backends, SCHEMAS[name], False), reading._matcher._matcher
    compared = narrowed = 0
    for byte in text.encode():
        mask = allowed(reading, vocab)
        assert mask == allowed(following, vocab), compared
        banned = set(np.flatnonzero(unpack(library.raw_mask(), vocab.width)).tolist()) - set(mask)
        assert not any(map(reading.push, banned - {STOP}))
        compared, narrowed = compared + 1, narrowed + bool(banned)
        if not following.push(token := vocab.tokens.index(bytes([byte]))):
            # A declared key has one spelling.
            assert name == "open"
            break
        assert reading.push(token)
    assert narrowed > 2


def test_forks_and_rollbacks_keep_their_own_keys():
    def takes(cursor, text):
        return all(cursor.push(BYTES.tokens.index(bytes([byte]))) for byte in text.encode())

    first = Loaded({"type": "object"}).open()
    assert takes(first, '{"a":1,')
    second, length = first.fork(), len(first.tokens)
    assert takes(first, '"b":1,"c":1,')
    assert takes(second, '"c":1,"d":1,"b":1,')
    assert takes(first, '"d":1,')
    for cursor in (first, second):
        assert not any(takes(cursor.fork(), f'"{key}"') for key in "abcd")
    first.truncate(length)
    assert takes(first, '"d":1,"b":1,')
    assert not takes(first, '"a"')


def test_an_output_can_end_where_only_a_repeated_key_satisfies_the_schema():
    schema = {"type": "object", "not": {"patternProperties": {"^a$": {"type": "string"}}}}
    assert Loaded(schema).takes('{"a": "x", "b": {}, "a": 1}')


def test_drafts_and_trials_that_end_a_key_copy_no_store():
    reader, stores = KeyReader([b'"."', b'"a"', b'9"', b'0"']), set()
    keys = reader.after(START, b'{".":1', {})
    for number in range(50):
        for piece in (b',"', b"\\u00e9", b"%d" % number):
            keys = reader.after(keys, piece, {})
            reader.repeating(keys)
            if drafted := reader.after(keys, b'":', {}):
                stores.add(id(drafted[0].store))
        keys = reader.after(keys, b'":1', {})
    assert stores == {id(keys[0].store)}
