"""A compiler's and a worker's code in this process, with a token for each byte."""

import json
from functools import cache

from support import BYTES

from maskd.backends.compile import Backends, compile_spec
from maskd.grammar.spec import Spec
from maskd.tokens.vocab import Vocab, unpack
from maskd.worker.messages import Open
from maskd.worker.sequence.opening import Guides, WorkerGrammar
from maskd_client._api.vocabulary import read_vocabulary

STOP = 256
VOCAB = Vocab(BYTES.tokens, frozenset([STOP]), STOP + 1, "")
IDS = {piece[0]: token for token, piece in enumerate(BYTES.tokens[:STOP])}


@cache
def vocab_of(tokenizer):
    """A real tokenizer as the daemon holds it."""
    read = read_vocabulary(tokenizer)
    tokens = list(read.tokens)
    return Vocab(tokens, frozenset(read.special_tokens), len(tokens), read.tokenizer_json)


@cache
def _backends():
    return Backends(VOCAB)


class Loaded:
    """Takes a schema, or a text of that kind. Raises Refused."""

    def __init__(self, source, backend="llguidance", kind="regex", **options):
        kind, text = (
            (kind, source) if isinstance(source, str) else ("json_schema", json.dumps(source))
        )
        spec = Spec(kind, text, backend=backend, **options)
        self.compiled = compile_spec(spec, VOCAB, _backends(), 100)
        self.grammar = WorkerGrammar(self.compiled, _backends()[self.compiled.backend], VOCAB, None)
        self._guides = Guides(VOCAB)

    def open(self, max_tokens=None):
        return self.grammar.open(Open(frozenset([STOP]), max_tokens), self._guides)

    def takes(self, text):
        return all(map(self.open().push, tokens_in(text)))


def tokens_in(text):
    return [*map(IDS.get, text.encode()), STOP]


def allowed(cursor):
    return unpack(cursor.finish(*cursor.raw_mask()), VOCAB.width).nonzero()[0].tolist()


def walk(loaded, random, max_tokens=None):
    """An output under the masks, or None if it does not end soon. It favours ASCII and the stop."""
    cursor = loaded.open(max_tokens)
    for _ in range(max_tokens or 60):
        options = allowed(cursor)
        assert options, f"the mask is empty after {text_of(cursor)!r}"
        weights = [
            len(options) if t == STOP else 1 + 9 * (VOCAB.tokens[t] < b"\x80") for t in options
        ]
        [token] = random.choices(options, weights)
        assert cursor.push(token)
        if token == STOP:
            return BYTES.decode(cursor.answer()).decode()
    return None


def text_of(cursor):
    return BYTES.decode(cursor.answer()).decode(errors="replace")
