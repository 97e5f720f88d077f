"""Two tries, of a vocabulary's tokens and of their suffixes. Nodes are built on first use."""

from __future__ import annotations

import re
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.intp]

_MAX_NODES = 100_000
_END = 256


class Node:
    """Holds the index just past each occurrence of the node's bytes in the joined token texts."""

    __slots__ = ("_byte_indexes", "_children", "_tokens", "_trie")

    def __init__(self, trie: Trie, byte_indexes: NDArray[np.int32]) -> None:
        self._trie, self._byte_indexes = trie, byte_indexes
        self._children: dict[int, Node] | None = None
        self._tokens: Tokens | None = None

    def children(self) -> dict[int, Node]:
        if self._children is None:
            following = self._trie.text.take(self._byte_indexes)
            order = np.argsort(following, kind="stable")
            values, firsts = np.unique(following.take(order), return_index=True)
            groups = np.split(self._byte_indexes.take(order) + 1, firsts[1:])
            pairs = zip(values.tolist(), groups, strict=False)
            self._children = {
                b: Node(self._trie, byte_indexes) for b, byte_indexes in pairs if b != _END
            }
            self._trie.size += len(self._children)
        return self._children

    def tokens(self) -> Tokens:
        """The tokens that contain those occurrences."""
        if self._tokens is None:
            self._tokens = self._trie.ends.searchsorted(self._byte_indexes)
        return self._tokens

    def finished(self) -> Tokens:
        """The tokens that end with one of those occurrences."""
        return np.compress(self._trie.text.take(self._byte_indexes) == _END, self.tokens())


class Trie:
    def __init__(self, tokens: list[bytes]) -> None:
        self._joined = b"\n".join([*tokens, b""])
        self.ends = np.cumsum([len(token) + 1 for token in tokens], dtype=np.int32) - 1
        self.text = np.frombuffer(self._joined, np.uint8).astype(np.uint16)
        self.text[self.ends] = _END
        self.size = 0

    @property
    def is_full(self) -> bool:
        return self.size > _MAX_NODES

    @cached_property
    def starts(self) -> Node:
        return Node(self, np.concatenate([np.zeros(1, np.int32), self.ends[:-1] + 1]))

    @cached_property
    def middles(self) -> Node:
        """The root for suffixes: every token from its second byte on, from its third, and so on."""
        return Node(self, (np.flatnonzero(self.text[:-1] != _END) + 1).astype(np.int32))

    def matching(self, pattern: bytes) -> Tokens:
        """The tokens in which the regex is found. Its dot matches any byte."""
        text = self.text.astype(np.uint8)
        text[text == ord("\n")] = ord(" ")
        text[self.ends] = ord("\n")
        byte_indexes = [found.start() for found in re.finditer(pattern, text.tobytes())]
        return np.unique(self.ends.searchsorted(np.array(byte_indexes, np.int32)))
