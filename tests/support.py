"""What the tests share: a reference matcher, and a few grammars."""

import numpy as np
import torch
import xgrammar as xgr
from cases import MODEL as MODEL
from cases import ROOT as ROOT
from cases import closed as closed

import maskd_client as mc
from maskd._bytewise import bytewise_vocabulary

BYTES = bytewise_vocabulary()


PERSON = closed(name={"type": "string"}, age_in_years={"type": "integer"})
PERSON_TEXT = '{"name": "Ada", "age_in_years": 36}'
NON_ASCII = closed(
    **{
        "größe": {"type": "boolean"},
        "名前と住所": {"enum": ["東京", "東北", "🦜🦚", "🦜🦩"]},
        "🧭 ключ": {"type": "null"},
        "list": {"type": "array", "items": {"enum": ["é", "è"]}, "maxItems": 3},
    }
)


def slow_grammar(seed):
    """Takes minutes: xgrammar walks the whole vocabulary for each of many wide classes."""
    rules = [f'r{n} ::= [^"\\u{0x100 + n + seed:04x}]* [a-z] r{n + 1}' for n in range(3000)]
    return mc.Ebnf("\n".join(["root ::= r0", *rules, "r3000 ::= Token(5)"]))


# A spec and its backend. Each token costs more than the one before.
AMBIGUOUS = mc.Ebnf("root ::= x\nx ::= x x | [a-z ]"), "xgrammar"


# After this text, one mask of a `stalling` grammar takes many seconds.
STALL = "!" + " a" * 60


def stalling(letter):
    rules = f'root ::= "!" x | [{letter}] [{letter}]\nx ::= x x | y\ny ::= [a-z ] | "[" y "]"'
    return mc.Ebnf(rules), "xgrammar"


def tokens_of(row):
    """The ids whose bits are set in one row of a bitmask."""
    return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little"))


def masked(step, logits, start=0):
    """The plain reference for `apply`."""
    bits = np.unpackbits(step.bitmask().view(np.uint8), axis=1, bitorder="little")
    banned = torch.from_numpy(bits[:, start : start + logits.shape[1]] == 0)
    return logits.masked_fill(banned.to(logits.device), -torch.inf)


def allowed(client, seq):
    return set(tokens_of(client.step([seq]).bitmask()[0]).tolist())


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def text_of(client, seq):
    tokens = [token for token in seq.tokens if token not in client.stop_tokens]
    return client.vocabulary.decode(tokens).decode()


def accepts(client, grammar, tokens):
    with client.open(grammar) as seq:
        seq.accept([*tokens, client.stop_tokens[0]])
        assert seq.finished
        return seq.error is None


def passes(client, grammar, text):
    """For a client with a token per byte: whether the masks let the text through to its end."""
    ids = {piece: token for token, piece in enumerate(client.vocabulary.tokens)}
    tokens = [ids[bytes([byte])] for byte in text.encode(errors="surrogateescape")]
    tokens.append(client.stop_tokens[0])
    with client.open(grammar) as seq:
        masks = client.step([seq], drafts=[tokens]).bitmask()
        assert seq.error is None
    return all(
        row[token // 32] >> token % 32 & 1 for row, token in zip(masks, tokens, strict=False)
    )


def sample(client, grammar, seed, jump=False, max_span=None, limit=400):
    """Generates with a model whose logits depend only on the seed and the position."""
    seq = client.open(grammar)
    while not seq.finished:
        assert len(seq.tokens) < limit
        step = client.step([seq], jump=jump, max_span=max_span)
        step.wait()
        logits = np.random.default_rng([seed, len(seq.tokens)]).random(client.vocab_size)
        step.apply(logits)
        seq.accept([logits.argmax()])
    assert seq.error is None
    return seq


class Reference:
    """xgrammar in this process, set up from the tokenizer in its own way."""

    def __init__(self, tokenizer, width=None, stop_tokens=None):
        self.info = xgr.TokenizerInfo.from_huggingface(
            tokenizer, vocab_size=width, stop_token_ids=stop_tokens
        )
        self.compiler = xgr.GrammarCompiler(self.info)
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        special = {token for token, entry in added.items() if entry.special}
        self._banned = list(special - set(self.info.stop_token_ids))

    def schema(self, schema):
        return self.compiler.compile_json_schema(schema, any_whitespace=False)

    def allowed(self, grammar, tokens):
        """Its mask after these tokens, without the special tokens that it lets into strings."""
        matcher = xgr.GrammarMatcher(grammar)
        assert all(map(matcher.accept_token, tokens))
        if matcher.is_terminated():
            return np.array(sorted(self.info.stop_token_ids))
        bitmask = xgr.allocate_token_bitmask(1, self.info.vocab_size)
        matcher.fill_next_token_bitmask(bitmask)
        bits = np.unpackbits(bitmask.numpy().view(np.uint8), bitorder="little")
        bits[self._banned] = 0
        return np.flatnonzero(bits[: self.info.vocab_size])
