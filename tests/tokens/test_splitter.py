"""How forced bytes become tokens, with a byte-level tokenizer and a SentencePiece one."""

import pytest
import tokenizers
import transformers
from in_process import vocab_of
from support import encode

from maskd.tokens.splitter import Splitter


class Texts:
    """A Splitter that takes and returns texts rather than token ids."""

    def __init__(self, tokenizer):
        self._tokenizer, self._vocab = tokenizer, vocab_of(tokenizer)
        self.splitter = Splitter(self._vocab)

    def split(self, forced, after=""):
        tokens, settled = self.splitter.split(encode(self._tokenizer, after)[-2:], forced)
        return [self._vocab.tokens[token] for token in tokens], settled


@pytest.fixture(scope="module")
def bpe(tokenizer):
    return Texts(tokenizer)


def test_the_split_is_the_tokenizers_own(bpe, tokenizer):
    text = '{"first_name": "Ada", "age": 36}'
    assert list(bpe.splitter.split([], text.encode()).tokens) == encode(tokenizer, text)


def test_a_token_that_later_text_could_extend_is_not_settled(bpe):
    # The quote may yet become `":`.
    assert bpe.split(b'name"', after='{"') == ([b"name", b'"'], 1)
    # No token goes on from a digit.
    assert bpe.split(b"name 42") == ([b"name", b" ", b"4", b"2"], 4)


def test_forced_bytes_never_merge_with_an_accepted_token(bpe, tokenizer):
    assert len(encode(tokenizer, " hello")) == 1
    assert bpe.split(b"lo", after=" hel")[0] == [b"lo"]


def test_the_preceding_tokens_decide_a_split_that_depends_on_them(bpe):
    assert bpe.splitter.depends_on_context(b"'s")
    assert bpe.split(b"'s", after="it")[0] == [b"'s"]
    assert bpe.split(b"'s", after="it ¦")[0] == [b"'", b"s"]
    assert not bpe.splitter.depends_on_context(b"name")


def test_an_incomplete_character_is_left_out(bpe):
    assert bpe.split("name é".encode()[:-1])[0] == [b"name", b" "]
    assert bpe.split("é".encode()[1:]) == ([], 0)


def test_a_text_too_long_for_the_cache_is_split_in_the_same_way(bpe):
    assert bpe.split(b" name" * 100)[0] == [b" name"] * 100


def test_sentencepiece_adds_no_leading_space_and_falls_back_to_bytes(sentencepiece):
    pieces = Texts(sentencepiece)
    assert pieces.split(b"name")[0] == [b"name"]
    assert pieces.split(b" name")[0] == [b" name"]
    assert pieces.split("𓀀".encode())[0] == [b"\xf0", b"\x93", b"\x80", b"\x80"]


def test_a_token_that_could_take_a_part_of_the_next_is_not_settled():
    # These merges have this order in Llama 3. Ċ is a newline and Ġ a space.
    merges = [("}", "Ċ"), ("}", "}"), ("Ġ", "{"), ("Ġ{", "}")]
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = [*byte_level.alphabet(), *map("".join, merges)]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: n for n, t in enumerate(texts)}, merges)
    )
    backend.pre_tokenizer, backend.decoder = byte_level, tokenizers.decoders.ByteLevel()
    pieces = Texts(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<e>"))
    assert pieces.split(b": {}}\n")[0] == [b":", b" {}", b"}\n"]
    assert pieces.split(b": {}}") == ([b":", b" {", b"}}"], 1)
