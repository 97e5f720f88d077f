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
# Contexts that test whether a split depends on the text before it. There is one for each way in
# which tokenizers start a word: each kind of character, and each digit of a group. Rare characters
# are preferred, since a merge with the forced bytes would hide the dependence.
_PROBES = tuple(text.encode() for text in ("ǂ", "q", "Q", "7", "77", "¦", " ¦", "'", " ", "\n"))


class Split(NamedTuple):
    tokens: tuple[int, ...]
    # How many leading tokens stay the same whatever text comes next.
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
        self._split_after = lru_cache(maxsize=1 << 15)(self._split)
        self._depends = lru_cache(maxsize=1 << 13)(self._depends_on_context)
        self.never_after_space = self._find_never_after_space()

    def split(self, recent: Sequence[int], forced: bytes) -> Split:
        """Tokenizes `forced` as it would be after the tokens `recent`.

        The result is empty if the tokenizer cannot spell exactly these bytes.
        """
        forced = _whole_characters(forced)
        split = self._split_after if len(forced) <= _MAX_CACHED_BYTES else self._split
        found = split(b"".join([self._tokens[token] for token in recent]), forced)
        alone = split(b"", forced)
        return found if found == alone or self.depends_on_context(forced) else alone

    def depends_on_context(self, forced: bytes) -> bool:
        """Whether the preceding text can change the split.

        If it cannot, `split` ignores the recent tokens, so one cached state serves every context.
        """
        forced = _whole_characters(forced)
        is_short = len(forced) <= _MAX_CACHED_BYTES
        return self._depends(forced) if is_short else self._depends_on_context(forced)

    def _find_never_after_space(self) -> frozenset[int]:
        """The tokens that begin a JSON value, and that the tokenizer never puts after a lone space.

        A model that wants a number writes that space. If it must then write a string, its best
        token is junk such as `">`, so these are masked there.
        Single bytes are left out, so that every text can still be written there.
        """
        if any(text.endswith(b": ") for text in self._tokens):
            return frozenset()
        found = set()
        for token, text in enumerate(self._tokens):
            if len(text) > 1 and text[0] in b'"{[' and text.isascii():
                split = self._split(b'"a":', b" " + text).tokens
                if split and self._tokens[split[0]] != b" ":
                    found.add(token)
        return frozenset(found)

    def _depends_on_context(self, forced: bytes) -> bool:
        alone = self._split(b"", forced)
        return any(self._split(context, forced) != alone for context in _PROBES)

    def _split(self, context: bytes, forced: bytes) -> Split:
        # The context is dropped if the tokenizer would merge it with the forced bytes, since
        # accepted tokens never change. A newline then absorbs SentencePiece's leading space.
        for before in dict.fromkeys([context.lstrip(_CONTINUATION_BYTES), b"", b"\n"]):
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
        """Counts the leading tokens that later text cannot change.

        If a longer token begins with some suffix of the bytes, later text could merge with that
        suffix, so every token that overlaps it is held back. What that merge leaves of a token
        could join the token before: Llama 3 has ` {` `}}`, but ` {}` `}\\n`.
        """
        starts = range(max(0, len(forced) - self._longest), len(forced))
        cuts = [i for i in starts if self._is_extensible(forced[i:])]
        count, end = len(tokens), len(forced)
        while cuts and end > cuts[0]:
            count -= 1
            end -= len(self._tokens[tokens[count]])
        if not count:
            return 0
        start = end - len(self._tokens[tokens[count - 1]])
        return count - any(self._is_token(forced[start:cut]) for cut in cuts if cut > end)

    def _is_token(self, text: bytes) -> bool:
        index = bisect.bisect_left(self._sorted, text)
        return self._sorted[index : index + 1] == [text]

    def _is_extensible(self, tail: bytes) -> bool:
        index = bisect.bisect_right(self._sorted, tail)
        return index < len(self._sorted) and self._sorted[index].startswith(tail)


def _whole_characters(text: bytes) -> bytes:
    try:
        text.decode()
    except UnicodeDecodeError as error:
        return text[: error.start]
    return text
