"""How much of a text may be written before a single token can pass its end."""

import bisect
import itertools

from maskd._memo import MOST, remember_method


class Triggers:
    def __init__(self, tokens: list[bytes]) -> None:
        self._sorted = sorted(tokens)
        longest_first = sorted(tokens, key=len, reverse=True)
        self._joined = b"\xff".join(longest_first)
        # For each length, how far into `_joined` the tokens are longer than that.
        self._ends, end = dict[int, int](), 0
        for length, alike in itertools.groupby(longest_first, len):
            self._ends[length] = end
            end += (length + 1) * len(list(alike))
        self.of = remember_method(self._find, MOST)

    def _find(self, text: str) -> bytes:
        data = text.encode(errors="surrogatepass")
        end = next((end for length, end in self._ends.items() if length <= len(data)), None)
        if self._joined.find(data, 0, end) >= 0:
            return b""
        starts = (n for n in range(1, len(data)) if self._begins_a_longer_token(data[n:]))
        return data[: next(starts, len(data))]

    def _begins_a_longer_token(self, text: bytes) -> bool:
        later = bisect.bisect_right(self._sorted, text)
        return later < len(self._sorted) and self._sorted[later].startswith(text)
