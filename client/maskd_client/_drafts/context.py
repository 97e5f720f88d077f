"""Looking up, in a request's own prompt and output, what followed its last tokens before."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from maskd_client._wire.layout import INVALID_TOKEN

# By the length of a match, longest first: the chance in percent that the next token matches too.
_CHANCES = {8: 90, 4: 75, 3: 55, 2: 40, 1: 20}


class Context:
    """For engines whose drafts are made on the host. Each token is a character, for `rfind`."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self._text = _as_text(prompt)
        self._prompt_length = len(self._text)

    def update(self, output: list[int]) -> None:
        """`output` is all of it so far. It may only have grown."""
        self._text += _as_text(output[len(self._text) - self._prompt_length :])

    def next_token(self, draft: list[int], least_chance: float) -> tuple[int, int]:
        """The token that is likeliest to follow the draft, and its chance, which may be 0."""
        text, found = self._text, (INVALID_TOKEN, 0)
        tail, end = text[-max(_CHANCES) :] + _as_text(draft), len(text) - 1
        # The latest match of a longer tail is never after that of a shorter one.
        for length, chance in reversed(_CHANCES.items()):
            if chance >= least_chance:
                if length > len(tail) or (start := text.rfind(tail[-length:], 0, end)) < 0:
                    break
                end = start + length
                found = ord(text[end]), chance
        return found

    def extend(self, draft: list[int], limit: int, least_chance: float) -> list[int]:
        """The draft, and more tokens while the chance that all of those are right stays as high."""
        draft, chance = draft[:limit], 100.0
        while len(draft) < limit:
            token, own = self.next_token(draft, 100 * least_chance / chance)
            if not own:
                break
            draft, chance = [*draft, token], chance * own / 100
        return draft


def _as_text(tokens: Iterable[int]) -> str:
    """An engine may put other numbers among a prompt's tokens, such as an image's hash."""
    return "".join([chr(token if 0 <= token <= sys.maxunicode else 0) for token in tokens])
