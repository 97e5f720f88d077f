"""A logits processor for a stock `model.generate`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import NamedTuple, cast

import torch
import transformers

from maskd_client import Client, Grammar, MaskdError, Reasoning, Sequence, TokenRejected, UsageError
from maskd_client._cache.visited import common_prefix
from maskd_client.engines.transformers._masking import (
    Grammars,
    OutputSettings,
    compile_all,
    masked,
    until_stop,
)


class _Output(NamedTuple):
    grammar: Grammar | None
    history: list[int]
    seq: Sequence | None


class LogitsProcessor(transformers.LogitsProcessor):
    """Masks each output of `model.generate`. It skips no forward pass; `generate` does.

    `grammars` is one grammar, or a list with one per prompt (None is unconstrained).
    `stop_tokens` should be those at which generation stops. `max_tokens` and `reasoning` are
    as in `Client.open`. Use it for one call of `model.generate` at a time, with `reset()` between.

    `model.generate` cannot fail one output, so an error such as a lost daemon is raised. A
    history that leaves the grammar is no error, since dead beams and rejected drafts do
    that; it is allowed only stop tokens, and `verify` finds it in the output.
    """

    def __init__(
        self,
        client: Client,
        grammars: Grammars,
        stop_tokens: Iterable[int] | None = None,
        *,
        max_tokens: int | None = None,
        reasoning: Reasoning | None = None,
    ) -> None:
        self._client = client
        self._grammars = compile_all(client, grammars, max_tokens is not None)
        stops = list(client.stop_tokens if stop_tokens is None else stop_tokens)
        self._settings = OutputSettings(stops, max_tokens, reasoning)
        # Each grammar and history after which `max_tokens` first narrowed a mask.
        self._narrowed: set[tuple[Grammar | None, tuple[int, ...]]] = set()
        self._prompts: torch.Tensor | None = None
        self._followed: list[_Output] = []

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        seqs = self._follow(input_ids)
        result = masked(self._client.step(seqs), scores)
        for index, seq in enumerate(seqs):
            if seq is not None and seq.error and not isinstance(seq.error, TokenRejected):
                raise seq.error
            if seq is not None and seq._log.steered_at is not None:
                history = tuple(seq.tokens[: seq._log.steered_at])
                self._narrowed.add((self._grammar(index, len(seqs)), history))
        return cast(torch.FloatTensor, result)

    def verify(self, sequences: torch.Tensor) -> list[MaskdError | None]:
        """For each output that `model.generate` returned, the error if it left its grammar.

        An output with no error is valid if it reached a stop token, and cut short otherwise.
        """
        outputs = self._outputs(sequences)
        seqs = [
            self._advance(None, self._grammar(index, len(outputs)), tokens)
            for index, tokens in enumerate(outputs)
        ]
        self._client.step(seqs).wait()
        return [seq.error if seq else None for seq in seqs]

    def steered(self, sequences: torch.Tensor) -> list[bool]:
        """For each output of `model.generate`, whether `max_tokens` narrowed its masks."""
        outputs = self._outputs(sequences)
        return [
            any(
                (self._grammar(index, len(outputs)), tuple(tokens[:length])) in self._narrowed
                for length in {len(history) for _, history in self._narrowed}
            )
            for index, tokens in enumerate(outputs)
        ]

    def reset(self) -> None:
        """Frees the sequences, and gets ready for another call of `model.generate`."""
        self._replace_followed([])
        self._prompts, self._narrowed = None, set()

    def _outputs(self, sequences: torch.Tensor) -> list[list[int]]:
        if self._prompts is None:
            raise UsageError("call this after model.generate, and before reset()")
        return sequences[:, self._prompts.shape[1] :].tolist()

    def _follow(self, input_ids: torch.Tensor) -> list[Sequence | None]:
        """Finds each output's sequence by its history, since beams move and drafts are dropped."""
        if self._prompts is None or not torch.equal(
            input_ids[:, : self._prompts.shape[1]], self._prompts
        ):
            self.reset()
            self._prompts = input_ids.clone()
        histories = input_ids[:, self._prompts.shape[1] :].tolist()
        # Within one call, a history is always the start of a known one, plus one token.
        known = histories[0][:-1]
        if known and not any(output.history[: len(known)] == known for output in self._followed):
            raise UsageError("the prompt extends that of an earlier call; call reset() first")

        by_history = {
            (output.grammar, *output.history): output for output in self._followed if output.seq
        }
        grammars = [self._grammar(index, len(histories)) for index in range(len(histories))]
        sources: list[Sequence | None] = []
        claimed = set()
        for index, history in enumerate(histories):
            output = by_history.get((grammars[index], *history[:-1]))
            seq = output.seq if output else self._followed[index].seq if self._followed else None
            # Every fork is made before any edit.
            sources.append(seq.fork() if seq and seq in claimed else seq)
            claimed.add(seq)
        seqs = list(map(self._advance, sources, grammars, histories))
        self._replace_followed(list(map(_Output, grammars, histories, seqs)))
        return seqs

    def _advance(
        self, seq: Sequence | None, grammar: Grammar | None, history: list[int]
    ) -> Sequence | None:
        if grammar is None:
            return None
        if seq is None or seq.error is not None:
            # A sequence's error is permanent, but the history that caused it may be gone.
            seq = self._settings.open(self._client, grammar)
        tokens, history = seq.tokens, until_stop(history, self._settings.stop_tokens)
        kept = common_prefix(tokens, history)
        seq.rollback(len(tokens) - kept)
        with contextlib.suppress(TokenRejected):
            seq.accept(history[kept:])
        return seq

    def _grammar(self, index: int, size: int) -> Grammar | None:
        """Beams and samples of one prompt are neighbours in the batch."""
        if not self._grammars or size % len(self._grammars):
            raise UsageError(f"{len(self._grammars)} grammars do not fit a batch of {size}")
        return self._grammars[index * len(self._grammars) // size]

    def _replace_followed(self, outputs: list[_Output]) -> None:
        for seq in {output.seq for output in self._followed} - {output.seq for output in outputs}:
            if seq is not None:
                seq.close()
        self._followed = outputs
