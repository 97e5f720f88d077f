"""Finding tokens by the text that they begin with."""

import bisect
from collections.abc import Sequence


class Prefixes:
    def __init__(self, tokens: Sequence[bytes]) -> None:
        self._ids = sorted(range(len(tokens)), key=tokens.__getitem__)
        self._texts = [tokens[token] for token in self._ids]

    def spelling(self, text: bytes) -> list[int] | None:
        """The tokens with exactly this text. None if no token even begins with it."""
        start = bisect.bisect_left(self._texts, text)
        if start == len(self._texts) or not self._texts[start].startswith(text):
            return None
        return self._ids[start : bisect.bisect_right(self._texts, text, start)]

    def beginning(self, text: bytes) -> list[int]:
        """The tokens that begin with this text."""
        start = bisect.bisect_left(self._texts, text)
        end = bisect.bisect_right(self._texts, text, start, key=lambda token: token[: len(text)])
        return self._ids[start:end]
