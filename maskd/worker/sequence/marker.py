"""The marker that ends a sequence's reasoning: finding it among tokens, and spelling it."""

from collections.abc import Collection

import numpy as np

from maskd._memo import FEW, remember, remember_method
from maskd.automaton.tokens.classes import ClassRow
from maskd.tokens.vocab import Vocab, bitmask_of
from maskd.worker.messages import Failed, Fault


class Marker:
    """A reasoning marker, such as </think>: either a text or one token.

    *Progress* is the longest suffix of the output so far that is a prefix of the text. A *free*
    token is one that reasoning may use: any in the vocabulary but a stop token.
    """

    def __init__(self, marker: bytes | int, vocab: Vocab, stop_tokens: frozenset[int]) -> None:
        """Raises Failed if free tokens cannot spell the marker."""
        self._token = marker if isinstance(marker, int) else None
        self._text = b"" if isinstance(marker, int) else marker
        self._vocab, self.stop_tokens = vocab, stop_tokens
        self._speller = vocab.speller(stop_tokens)
        self._free = np.arange(vocab.width) < len(vocab.tokens)
        self._free[list(stop_tokens)] = False
        self.free_mask = bitmask_of(self._free).tobytes()
        if self._token is None:
            most = max(self._speller.count(self._text[n:]) for n in range(len(self._text)))
        else:
            most = 1 if self.is_free(self._token) else np.inf
        if most == np.inf:
            message = "the reasoning marker needs a stop token or a token that does not exist"
            raise Failed(Fault.INVALID_EDIT, message)
        self.most_tokens = int(most)
        last = self._text[-1:]
        self._may_run_over = [
            token for token, text in enumerate(vocab.tokens) if last and last in text[:-1]
        ]
        self.running_over = remember_method(self._running_over, FEW)
        self.classes = remember_method(self._classes, FEW)

    def is_free(self, token: int) -> bool:
        return 0 <= token < len(self._free) and bool(self._free[token])

    def advance(self, progress: bytes, token: int) -> tuple[bytes, bytes | None]:
        """Returns the new progress, and the token's bytes after the marker (None until it ends)."""
        if self._token is not None:
            return b"", b"" if token == self._token else None
        text = progress + self._vocab.tokens[token]
        _, found, rest = text.partition(self._text)
        if found:
            return b"", rest
        start = text.find(self._text[0], -len(self._text))
        while start >= 0 and not self._text.startswith(text[start:]):
            start = text.find(self._text[0], start + 1)
        return text[start:] if start >= 0 else b"", None

    def remaining(self, progress: bytes) -> tuple[int, ...]:
        """The fewest tokens that end the marker."""
        if self._token is not None:
            return (self._token,)
        return tuple(self._speller.spell(self._text[len(progress) :]) or ())

    def _classes(self, progress: bytes) -> ClassRow:
        """Tokens of one class have the same result in `advance`."""
        classes, results = self._free.astype(np.uint32), dict[object, int]({(b"", None): 1})
        # Any other token neither continues the marker nor begins it.
        for token, text in enumerate(self._vocab.tokens):
            may_match = text[:1] in self._text or self._text[:1] in text
            if (token == self._token or (self._text and may_match)) and self._free[token]:
                classes[token] = results.setdefault(self.advance(progress, token), len(results) + 1)
        return ClassRow(classes)

    def mask_without(self, running_over: dict[bytes, list[int]], but: Collection[bytes]) -> bytes:
        free = self._free.copy()
        free[[t for start, ids in running_over.items() if start not in but for t in ids]] = False
        return bitmask_of(free).tobytes()

    def _running_over(self, progress: bytes) -> dict[bytes, list[int]]:
        """The tokens that run over the marker's end, by the bytes they add to the answer."""
        found: dict[bytes, list[int]] = {}
        for token in self._may_run_over:
            if rest := self.advance(progress, token)[1]:
                found.setdefault(rest, []).append(token)
        return found


find_marker = remember(FEW)(Marker)
