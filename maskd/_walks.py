"""Random walks under the masks."""

import itertools
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import maskd_client as mc

_CLOSERS = (b'"', b"}", b"]")


class Walk(NamedTuple):
    text: bytes
    tokens: int
    forced: int
    # False if it was cut off, or failed.
    valid: bool
    error: mc.MaskdError | None


def allowed_tokens(step: mc.Step) -> Any:
    """A boolean per token, for a step of one position."""
    return np.unpackbits(step.bitmask()[0].view(np.uint8), bitorder="little").view(np.bool_)


def walk_within(
    client: mc.Client, grammar: mc.Grammar, max_tokens: int, seed: int, **options: Any
) -> mc.Sequence:
    """A walk that never tries to end.

    Half of its choices are short tokens, to use up the budget.
    """
    rng = np.random.default_rng(seed)
    with client.open(grammar, max_tokens=max_tokens, **options) as seq:
        while not seq.finished and len(seq.tokens) <= max_tokens:
            allowed = np.flatnonzero(allowed_tokens(client.step([seq], jump=bool(seed % 3))))
            # Vocabularies start with their shortest tokens.
            seq.accept([rng.choice(allowed[: rng.choice([len(allowed), 100])])])
        return seq


class Walker:
    def __init__(self, client: mc.Client) -> None:
        self._client = client
        self._ids = {text: token for token, text in enumerate(client.vocabulary.tokens)}
        self._closers = [*client.stop_tokens, *filter(None, map(self._ids.get, _CLOSERS))]
        self._letters = [t for byte in range(32, 127) if (t := self._ids.get(bytes([byte])))]

    def walk(
        self,
        grammar: mc.Grammar,
        seed: int,
        hints: Sequence[str] = (),
        wander: int = 60,
        limit: int = 20_000,
    ) -> Walk:
        """Wanders for some steps, then closes what it can.

        It now and then types one of `hints`, since chance alone would never spell what a
        pattern searches for.
        """
        rng, client = random.Random(seed), self._client
        typing, forced = b"", 0
        with client.open(grammar) as seq:
            for count in itertools.count():
                if seq.finished or count == limit:
                    break
                step = client.step([seq], jump=True)
                forced += len(step.forced()[0])
                allowed = allowed_tokens(step)
                letters = [token for token in self._letters if allowed[token]]
                # Inside a string, a bracket closes nothing.
                closers = self._closers[:-2] if len(letters) > 30 else self._closers
                closers = [token for token in closers if allowed[token]]
                if hints and not typing and rng.random() < 0.2:
                    typing = rng.choice(hints).encode()
                typed = self._ids.get(typing[:1]) if typing else None
                typing = typing[1:]
                if typed is not None and allowed[typed] and (count <= wander or not closers):
                    token = typed
                elif closers and rng.random() < (0.95 if count > wander else 0.15):
                    token = closers[0] if count > wander else rng.choice(closers)
                elif letters and rng.random() < 0.8:
                    token = rng.choice(letters)
                else:
                    token = int(rng.choice(np.flatnonzero(allowed)))
                seq.accept([token])
            tokens = [token for token in seq.tokens if token not in client.stop_tokens]
            valid = seq.finished and seq.error is None
            return Walk(client.vocabulary.decode(tokens), len(tokens), forced, valid, seq.error)
