"""The decoding loop for a batch, which appends forced spans and verifies drafts."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from maskd_client import Client, Grammar, Sequence, Step, TokenRejected
from maskd_client.engines._local.lookahead import Lookahead
from maskd_client.engines._local.loop import MAX_DRAFT
from maskd_client.engines._local.result import OnTokens, Result
from maskd_client.engines.transformers._feeder import Feeder
from maskd_client.engines.transformers._masking import Terms, masked
from maskd_client.engines.transformers._streaming import ColumnStreamer


class MaskGoesHere(transformers.LogitsProcessor):
    """Marks the mask's place in the list that `model.generate` builds: before the warpers."""


@dataclass
class _Row:
    index: int
    seq: Sequence | None
    # The padded prompt and the output, as processors and criteria see it in `model.generate`.
    ids: torch.Tensor
    # Tokens that the model has yet to read.
    queue: list[int]
    result: Result
    # Its own, so that what it draws does not depend on how the other rows' drafts fare.
    random: torch.Generator | None
    ended: bool = False
    ahead: Lookahead[torch.Tensor] = field(default_factory=Lookahead)
    logprobs: list[float] = field(default_factory=list)


@dataclass
class JumpLoop:
    """Its `run` is a `custom_generate` callable: transformers prepares what it is given."""

    client: Client
    prompts: list[list[int]]
    grammars: list[Grammar | None]
    terms: Terms
    logprobs: bool
    streamer: Any
    on_tokens: OnTokens | None

    def run(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: list[Any],
        stopping_criteria: transformers.StoppingCriteriaList,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> list[Result]:
        mark = [isinstance(p, MaskGoesHere) for p in logits_processor].index(True)
        self._before, self._after = logits_processor[:mark], logits_processor[mark + 1 :]
        self._criteria, self._config = stopping_criteria, generation_config
        pad = generation_config.pad_token_id
        self._columns = None
        if self.streamer is not None:
            self._columns = ColumnStreamer(self.streamer, input_ids, pad)
        feeder = Feeder(model, model_kwargs, pad)

        with contextlib.ExitStack() as cleanup:
            rows = []
            for index, ids in enumerate(input_ids):
                prompt = index * len(self.prompts) // len(input_ids)
                seq = None
                if grammar := self.grammars[prompt]:
                    seq = cleanup.enter_context(self.terms.open(self.client, grammar))
                random = None
                if generation_config.do_sample and len(input_ids) > 1:
                    random = torch.Generator(ids.device).manual_seed(int(torch.randint(2**62, ())))
                queue = list(self.prompts[prompt])
                rows.append(_Row(index, seq, ids[None], queue, Result(), random))
            while not all(row.ended for row in rows):
                self._step(rows, feeder)
            while self._forward(rows, feeder):
                pass
        for row in rows:
            row.result.logprobs = row.logprobs if self.logprobs else None
            row.result.steered = row.seq is not None and row.seq.steered
        return [row.result for row in rows]

    def _step(self, rows: list[_Row], feeder: Feeder) -> None:
        live = [row for row in rows if not row.ended]
        room = [self._config.max_length - row.ids.shape[1] for row in live]
        step = self.client.step([row.seq for row in live], jump=True, max_span=room)
        for row, span in zip(live, step.forced(), strict=True):
            self._append(row, span, forced=True)
        self._flush(rows)

        for row in rows:
            self._skip_what_was_drafted(row)
        if all(row.queue for row in live if not row.ended):
            self._forward(rows, feeder)
        step.wait()
        for row in live:
            if row.seq is not None and row.seq.error is not None:
                self._fail(row)
        if ready := [row for row in live if not row.ended and not row.queue]:
            self._sample(step, live, ready)
        self._flush(rows)

    def _skip_what_was_drafted(self, row: _Row) -> None:
        while row.queue and (logits := row.ahead.logits) is not None:
            if self.logprobs and len(row.result.tokens) - len(row.logprobs) == len(row.queue):
                row.logprobs.append(logits.log_softmax(-1)[row.queue[0]].item())
            if row.ahead.take(row.queue[0]):
                del row.queue[0]

    def _forward(self, rows: list[_Row], feeder: Feeder) -> bool:
        """Returns whether any row needed a pass."""
        for row in rows:
            self._skip_what_was_drafted(row)
        unscored = [len(row.result.tokens) - len(row.logprobs) for row in rows]
        if not self.logprobs:
            unscored = [0] * len(rows)
        # A span that ended its row is read only to score it.
        queues = [
            row.queue if not row.ended or count else []
            for row, count in zip(rows, unscored, strict=True)
        ]
        if not any(queues):
            return False
        drafts = self._drafts(rows, feeder)
        feeder.forget([row.ahead.drop() for row in rows])
        keep = 1 + max(count + len(draft) for count, draft in zip(unscored, drafts, strict=True))
        logits, taken = feeder.feed([q + d for q, d in zip(queues, drafts, strict=True)], keep)
        for row, read, missing, draft in zip(rows, taken, unscored, drafts, strict=True):
            if not read:
                continue
            row.result.forward_passes += 1
            first, count = len(row.queue) - missing, read - len(draft)
            for place in range(first, min(count + 1, len(row.queue))):
                scores = logits[row.index, place - read - 1].float().log_softmax(-1)
                row.logprobs.append(scores[row.queue[place]].item())
            del row.queue[:count]
            if not row.queue:
                row.ahead.fill(draft, logits[row.index, -1 - len(draft) :].float())
        return True

    def _drafts(self, rows: list[_Row], feeder: Feeder) -> list[list[int]]:
        # A wrong draft is taken back by masking it like padding.
        seqs = [row.seq if feeder.may_pad and not row.ended else None for row in rows]
        return [
            draft[: max(0, self._config.max_length - row.ids.shape[1] - 1)]
            for row, draft in zip(rows, self.client.propose(seqs, MAX_DRAFT), strict=True)
        ]

    def _sample(self, step: Step, live: list[_Row], ready: list[_Row]) -> None:
        logits = {row.index: own for row in ready if (own := row.ahead.logits) is not None}
        filler = logits[ready[0].index]
        scores = torch.stack([logits.get(row.index, filler) for row in live]).to(live[0].ids.device)
        places = {row.index: place for place, row in enumerate(live)}
        for row in ready:
            place = places[row.index]
            for processor in self._before:
                scores[place] = processor(row.ids, scores[place][None])[0]
        scores = masked(step, scores)
        for row in ready:
            row_scores = scores[places[row.index]][None]
            for processor in self._after:
                row_scores = processor(row.ids, row_scores)
            if self._config.do_sample:
                token = int(torch.multinomial(row_scores.softmax(-1), 1, generator=row.random))
            else:
                token = int(row_scores.argmax())
            try:
                if row.seq is not None:
                    row.seq.accept([token])
            except TokenRejected:
                self._fail(row)
                continue
            if self.logprobs:
                row.logprobs.append(logits[row.index].log_softmax(-1)[token].item())
            self._append(row, [token], forced=False)
            # A best-effort grammar checks its output only now.
            if row.ended and row.seq is not None and row.seq.error is not None:
                self._fail(row)

    def _append(self, row: _Row, tokens: list[int], forced: bool) -> None:
        """Token by token, so that a stop string or a limit cuts a span where it falls."""
        kept = []
        for token in tokens:
            kept.append(token)
            row.ids = torch.cat([row.ids, row.ids.new_tensor([[token]])], 1)
            if is_stop := token in self.terms.stop_tokens:
                row.result.finish_reason = "stop"
            if is_stop or self._criteria(row.ids, None).any():
                row.ended = True
                break
        row.queue += kept
        row.result.tokens += kept
        row.result.forced_tokens += len(kept) * forced
        if self._columns:
            self._columns.add(row.index, kept)
        if kept and self.on_tokens:
            self.on_tokens(row.index, kept, forced)

    def _fail(self, row: _Row) -> None:
        assert row.seq is not None
        row.ended, row.result.finish_reason, row.result.error = True, "error", row.seq.error

    def _flush(self, rows: list[_Row]) -> None:
        if self._columns:
            self._columns.flush([row.ended for row in rows])
