"""Spelling a text with as few tokens as possible."""

import math
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

from maskd.grammar.regular.shortest import RESERVED

_MAX_NODES = 50_000
_MAX_PIECES, _SHORT = 8192, 256
# Keys in a trie node: how many tokens its text takes, and the byte length of the first one.
_COUNT, _FIRST = -1, -2
# A text is counted key by key, since an object's endings differ in which keys they have. Hardly
# any token runs across these points.
_BEFORE_KEY = re.compile(rb'(?:(?<=,")|(?<=, "))(?=[A-Za-z0-9])|(?<=\n)(?=<)')


class Speller:
    """Finds the fewest tokens for a text, which need not be the tokenizer's own split."""

    def __init__(self, tokens: Sequence[bytes], without: Collection[int]) -> None:
        self._ids = {text: t for t, text in enumerate(tokens) if text and t not in without}
        self.longest = max(map(len, self._ids), default=1)
        # Endings share their last bytes, so results are kept in a trie of texts read backwards.
        self._trie: dict[int, Any] = {_COUNT: 0}
        self._size = 0
        self._count_short = lru_cache(_MAX_PIECES)(self._count)

    def count(self, text: bytes) -> float:
        """Infinite if the text cannot be spelled."""
        pieces = _BEFORE_KEY.split(text)
        return sum(self._count_short(p) if len(p) < _SHORT else self._count(p) for p in pieces)

    def spell(self, text: bytes) -> list[int] | None:
        path, tokens, start = self._path(text), [], 0
        if path[-1][_COUNT] == math.inf:
            return None
        while start < len(text):
            end = start + path[len(text) - start][_FIRST]
            tokens.append(self._ids[text[start:end]])
            start = end
        return tokens

    def _count(self, text: bytes) -> float:
        pieces = filter(None, text.split(RESERVED))
        count: float = text.count(RESERVED) + sum(self._path(p)[-1][_COUNT] for p in pieces)
        return count

    def _path(self, text: bytes) -> list[dict[int, Any]]:
        """The trie node of each suffix of the text, indexed by the suffix's length."""
        if self._size > _MAX_NODES:
            self._trie, self._size = {_COUNT: 0}, 0
        path = [node := self._trie]
        for byte in reversed(text):
            if byte not in node:
                left = len(path)
                piece = text[len(text) - left :][: self.longest]
                lengths = [n for n in range(len(piece), 0, -1) if piece[:n] in self._ids]
                first = min(lengths, key=lambda n: path[left - n][_COUNT], default=0)
                count = 1 + path[left - first][_COUNT] if first else math.inf
                node[byte] = {_COUNT: count, _FIRST: first}
                self._size += 1
            path.append(node := node[byte])
        return path
