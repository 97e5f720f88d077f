"""Splitting forced bytes into the tokens that the tokenizer itself would choose."""

import bisect
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tokenizers import Tokenizer

from maskd.tokens.vocab import Vocab

CONTEXT_TOKENS = 2

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# Longer texts are rare, and would make the cache's memory unbounded.
_MAX_CACHED_BYTES = 256


class Split(NamedTuple):
    tokens: tuple[int, ...]
    # How many of them stay the same whatever text comes next.
    settled: int


class Splitter:
    def __init__(self, vocab: Vocab) -> None:
        self._tokens = vocab.tokens
        self._sorted = sorted(vocab.tokens)
        self._longest = max(map(len, vocab.tokens))
        self._encoder = Tokenizer.from_str(vocab.tokenizer_json)
        self._encoder.no_padding()
        self._encoder.no_truncation()
        if getattr(self._encoder.model, "dropout", None):
            self._encoder.model.dropout = None
        self._cached_split = lru_cache(maxsize=1 << 15)(self._split)

    def split(self, recent: Sequence[int], forced: bytes) -> Split:
        """No tokens if the tokenizer cannot spell exactly these bytes."""
        # Only whole characters can be encoded.
        try:
            forced.decode()
        except UnicodeDecodeError as error:
            forced = forced[: error.start]
        context = b"".join([self._tokens[token] for token in recent])
        split = self._cached_split if len(forced) <= _MAX_CACHED_BYTES else self._split
        return split(context, forced)

    def _split(self, context: bytes, forced: bytes) -> Split:
        # The context is dropped if the tokenizer would merge it with the forced bytes, since
        # accepted tokens never change. A newline then absorbs SentencePiece's leading space.
        for before in (context.lstrip(_CONTINUATION_BYTES), b"", b"\n"):
            if tokens := self._encode_after(before, forced):
                return Split(tokens, self._settled(tokens, forced))
        return Split((), 0)

    def _encode_after(self, before: bytes, forced: bytes) -> tuple[int, ...]:
        text = before.decode(errors="replace") + forced.decode()
        ids = self._encoder.encode(text, add_special_tokens=False).ids
        start, end = len(ids), len(forced)
        while end and start:
            start -= 1
            piece = self._tokens[ids[start]] if ids[start] < len(self._tokens) else b""
            if not piece or not forced.endswith(piece, 0, end):
                return ()
            end -= len(piece)
        return () if end else tuple(ids[start:])

    def _settled(self, tokens: tuple[int, ...], forced: bytes) -> int:
        """Holds back every token that overlaps a tail with which some longer token begins."""
        offsets = range(max(0, len(forced) - self._longest), len(forced))
        open_from = next((i for i in offsets if self._is_extensible(forced[i:])), len(forced))
        count, end = len(tokens), len(forced)
        while end > open_from:
            count -= 1
            end -= len(self._tokens[tokens[count]])
        return count

    def _is_extensible(self, tail: bytes) -> bool:
        index = bisect.bisect_right(self._sorted, tail)
        return index < len(self._sorted) and self._sorted[index].startswith(tail)
