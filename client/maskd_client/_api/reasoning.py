"""Letting a model think before its grammar applies."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from maskd_client._api.vocabulary import Vocabulary
from maskd_client._errors import UsageError
from maskd_client._wire.layout import MAX_MARKER_BYTES


@dataclass(frozen=True)
class Reasoning:
    """Leaves the output free until `marker`, a text or a token id, and constrains what follows.

    The model cannot stop before the marker. After `budget` tokens, the marker is forced.
    """

    marker: str | int
    budget: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.marker, str):
            if not 0 < len(self.marker.encode(errors="replace")) <= MAX_MARKER_BYTES:
                raise UsageError(f"the reasoning marker needs 1 to {MAX_MARKER_BYTES} bytes")
        elif type(self.marker) is not int:
            raise UsageError(f"the reasoning marker is {self.marker!r}, not a text or a token id")
        if self.budget is not None and not (type(self.budget) is int and self.budget >= 0):
            raise UsageError(f"the reasoning budget is {self.budget!r}, not a count of tokens")

    def split(self, vocabulary: Vocabulary, tokens: Iterable[int]) -> tuple[bytes, bytes]:
        """The text before the marker, and the text after it."""
        if isinstance(self.marker, str):
            thought, _, answer = vocabulary.decode(tokens).partition(self._text())
            return thought, answer
        log = list(tokens)
        end = log.index(self.marker) if self.marker in log else len(log)
        return vocabulary.decode(log[:end]), vocabulary.decode(log[end + 1 :])

    def _text(self) -> bytes:
        return str(self.marker).encode(errors="replace")

    def _marker(self, vocabulary: Vocabulary, stop_tokens: Collection[int]) -> str | int:
        if isinstance(self.marker, str):
            return self._text().decode()
        if not 0 <= self.marker < len(vocabulary.tokens) or self.marker in stop_tokens:
            raise UsageError(f"the reasoning marker {self.marker} is a stop token or out of range")
        return self.marker
