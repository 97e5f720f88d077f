"""Taking another backend's output through maskd's masks, spans and drafts."""

from __future__ import annotations

import itertools
import time
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import maskd_client as mc
from maskd_client._masks.mask import Mask
from maskd_client._wire.layout import INVALID_TOKEN


class Walk(NamedTuple):
    # The output's text, without a stop token.
    text: bytes
    # The part of it that the masks allowed, in the tokens that maskd would have written.
    taken: list[int]
    # The output's token at which they stopped it, or None.
    masked: int | None
    passes_saved: int


class Walker:
    def __init__(self, client: mc.Client) -> None:
        self.client, self._spelled = client, client.vocabulary.tokens

    def walk(
        self, seq: mc.Sequence, tokens: list[int], stops: Collection[int], max_draft: int
    ) -> Walk:
        """Accepts only allowed tokens, so the sequence fails only if its validation does.

        With `max_draft` of 0, spans are appended. Raises the sequence's error if it has no mask.
        """
        body = list(itertools.takewhile(lambda token: token not in stops, tokens))
        tokens, pieces = tokens[: len(body) + 1], list(map(self.spell, body))
        text, ends = b"".join(pieces), [0, *itertools.accumulate(map(len, pieces))]
        # The bytes that are done, and the output's token that holds the next one.
        done = index = saved = 0
        draft: list[int] | None = []
        while index < len(tokens):
            step = self.client.step([seq])
            [span], [mask] = step.forced(), step._position_masks()
            if seq.error is not None:
                raise seq.error
            token: int | None = tokens[index]
            if span:
                # A span splits its text as the tokenizer would, which the model may not have.
                piece = self.spell(span[0])
                if len(body) == len(tokens) and piece.startswith(text[done:]):
                    break
                token = span[0] if text.startswith(piece, done) else None
            elif done > ends[index]:
                token = self._first_part(text[done : ends[index + 1]], mask)
            if token is None or not mask.allows(token):
                return Walk(text, seq.tokens, tokens[index], saved)
            if draft is None:
                proposed = self.client.propose([seq], max_draft)[0]
                draft = max(span[: max_draft or None], proposed, key=len)
            # A pass yields its draft as far as that is right, and one token more.
            saved, draft = (saved + 1, draft[1:]) if draft[:1] == [token] else (saved, None)
            seq.accept([token])
            if token in stops:
                break
            done += len(self.spell(token))
            while index < len(body) and ends[index] < ends[index + 1] <= done:
                index += 1
            # Hands the GIL back to the engine's scheduler.
            time.sleep(0)
        return Walk(text, seq.tokens, None, saved)

    def valid_bytes(self, grammar: mc.Grammar, taken: list[int], data: bytes) -> int:
        """How much of `data` the grammar takes after these tokens, whatever its spans would do."""
        draft = [self._ids.get(bytes([byte]), INVALID_TOKEN) for byte in data]
        with self.client.open(grammar, spans=False) as seq:
            seq.accept(taken)
            return self.client.step([seq], drafts=[draft]).valid()[0]

    def spell(self, token: int) -> bytes:
        return self._spelled[token] if 0 <= token < len(self._spelled) else b""

    def _first_part(self, rest: bytes, mask: Mask) -> int | None:
        parts = (self._ids.get(rest[:size], INVALID_TOKEN) for size in range(len(rest), 0, -1))
        return next(filter(mask.allows, parts), None)

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        special = set(self.client.vocabulary.special_tokens)
        return {piece: token for token, piece in enumerate(self._spelled) if token not in special}
