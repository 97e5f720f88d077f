"""The decoding loop for a batch, which appends forced spans and verifies drafts."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from maskd_client import Client, Grammar, Sequence, Step, TokenRejected
from maskd_client.engines._local.lookahead import Lookahead
from maskd_client.engines._local.loop import MAX_DRAFT
from maskd_client.engines._local.result import OnResult, OnTokens, Result
from maskd_client.engines.transformers._feeder import Feeder
from maskd_client.engines.transformers._masking import Terms, masked
from maskd_client.engines.transformers._packed import PackedFeeder
from maskd_client.engines.transformers._streaming import ColumnStreamer

AnyFeeder = Feeder | PackedFeeder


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
    reported: bool = False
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
    on_result: OnResult
    # If set, so many rows run at a time, packed, and one that ends makes way for the next.
    slots: int | None

    def run(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: list[Any],
        stopping_criteria: transformers.StoppingCriteriaList,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> None:
        mark = [isinstance(p, MaskGoesHere) for p in logits_processor].index(True)
        self._before, self._after = logits_processor[:mark], logits_processor[mark + 1 :]
        self._criteria, self._config = stopping_criteria, generation_config
        pad = generation_config.pad_token_id
        self._columns = None
        if self.streamer is not None:
            self._columns = ColumnStreamer(self.streamer, input_ids, pad)
        slots = min(self.slots or len(input_ids), len(input_ids))
        feeder: AnyFeeder
        feeder = PackedFeeder(model, slots) if self.slots else Feeder(model, model_kwargs, pad)

        waiting, rows = deque(range(len(input_ids))), list[_Row]()
        try:
            while waiting or not all(row.reported for row in rows):
                free = [n for n in range(slots) if n >= len(rows) or rows[n].reported]
                # One prompt goes first, so that the others need not read the start they share.
                for slot in free[: 1 if self.slots and not rows else len(waiting)]:
                    rows[slot : slot + 1] = [
                        self._start(waiting.popleft(), input_ids, slot, feeder)
                    ]
                if all(row.ended for row in rows):
                    self._forward(rows, feeder)
                else:
                    self._step(rows, feeder)
                for row in rows:
                    self._report_if_done(row)
        finally:
            for row in rows:
                if row.seq is not None and not row.reported:
                    row.seq.close()

    def _start(self, index: int, input_ids: torch.Tensor, slot: int, feeder: AnyFeeder) -> _Row:
        prompt, random = index * len(self.prompts) // len(input_ids), None
        if self._config.do_sample and len(input_ids) > 1:
            random = torch.Generator(input_ids.device).manual_seed(int(torch.randint(2**62, ())))
        queue, grammar = feeder.start(slot, self.prompts[prompt]), self.grammars[prompt]
        seq = self.terms.open(self.client, grammar) if grammar else None
        return _Row(index, seq, input_ids[index, None], queue, Result(), random)

    def _report_if_done(self, row: _Row) -> None:
        if row.reported or not row.ended:
            return
        self._skip_what_was_drafted(row)
        if row.queue and self._unscored(row):
            return
        row.result.logprobs = row.logprobs if self.logprobs else None
        if row.seq is not None:
            row.result.steered = row.seq.steered
            row.seq.close()
        row.reported = True
        self.on_result(row.index, row.result)

    def _unscored(self, row: _Row) -> int:
        return len(row.result.tokens) - len(row.logprobs) if self.logprobs else 0

    def _step(self, rows: list[_Row], feeder: AnyFeeder) -> None:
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

    def _forward(self, rows: list[_Row], feeder: AnyFeeder) -> None:
        for row in rows:
            self._skip_what_was_drafted(row)
        unscored = list(map(self._unscored, rows))
        # A span that ended its row is read only to score it.
        queues = [
            row.queue if not row.ended or count else []
            for row, count in zip(rows, unscored, strict=True)
        ]
        if not any(queues):
            return
        drafts = self._drafts(rows, feeder)
        feeder.forget([row.ahead.drop() for row in rows])
        keep = [1 + count + len(draft) for count, draft in zip(unscored, drafts, strict=True)]
        logits, taken = feeder.feed([q + d for q, d in zip(queues, drafts, strict=True)], keep)
        for row, own, read, missing, draft in zip(
            rows, logits, taken, unscored, drafts, strict=True
        ):
            if not read:
                continue
            row.result.forward_passes += 1
            first, count = len(row.queue) - missing, read - len(draft)
            for place in range(first, min(count + 1, len(row.queue))):
                scores = own[place - read - 1].float().log_softmax(-1)
                row.logprobs.append(scores[row.queue[place]].item())
            del row.queue[:count]
            if not row.queue:
                row.ahead.fill(draft, own[-1 - len(draft) :].float())

    def _drafts(self, rows: list[_Row], feeder: AnyFeeder) -> list[list[int]]:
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
