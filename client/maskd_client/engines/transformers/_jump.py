"""The decoding loop for a batch, which appends forced spans and verifies drafts."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from maskd_client import Client, Grammar, Sequence, Step, TokenRejected
from maskd_client._drafts.context import Context
from maskd_client.engines._local.lookahead import Lookahead, propose
from maskd_client.engines._local.loop import MAX_DRAFT
from maskd_client.engines._local.result import OnResult, OnTokens, Result
from maskd_client.engines.transformers._feeder import Feeder
from maskd_client.engines.transformers._masking import OutputSettings, masked
from maskd_client.engines.transformers._packed import PackedFeeder
from maskd_client.engines.transformers._streaming import ColumnStreamer

AnyFeeder = Feeder | PackedFeeder


class MaskGoesHere(transformers.LogitsProcessor):
    """Marks the mask's place in the list that `model.generate` builds: before the warpers."""


@dataclass
class _Output:
    index: int
    seq: Sequence | None
    # The padded prompt and the output, as processors and criteria see it in `model.generate`.
    ids: torch.Tensor
    # Tokens that the model has yet to read.
    queue: list[int]
    result: Result
    # Each output has its own generator, so that its draws do not depend on the others' drafts.
    random: torch.Generator | None
    context: Context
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
    settings: OutputSettings
    logprobs: bool
    streamer: Any
    on_tokens: OnTokens | None
    on_result: OnResult
    # If set, this many outputs run at a time, packed, and one that ends frees its slot.
    slots: int | None
    # One for each output. Without them, sampling draws on torch's global generator.
    seeds: list[int] | None = None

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

        waiting, outputs = deque(range(len(input_ids))), list[_Output]()
        try:
            while waiting or not all(output.reported for output in outputs):
                free = [n for n in range(slots) if n >= len(outputs) or outputs[n].reported]
                # One prompt is read first, so that the others can reuse the prefix that they share.
                for slot in free[: 1 if self.slots and not outputs else len(waiting)]:
                    outputs[slot : slot + 1] = [
                        self._start(waiting.popleft(), input_ids, slot, feeder)
                    ]
                if all(output.ended for output in outputs):
                    self._forward(outputs, feeder)
                else:
                    self._step(outputs, feeder)
                for output in outputs:
                    self._report_if_done(output)
        finally:
            for output in outputs:
                if output.seq is not None and not output.reported:
                    output.seq.close()

    def _start(self, index: int, input_ids: torch.Tensor, slot: int, feeder: AnyFeeder) -> _Output:
        prompt, random = index * len(self.prompts) // len(input_ids), None
        if self._config.do_sample and (self.seeds or len(input_ids) > 1):
            seed = self.seeds[index] if self.seeds else int(torch.randint(2**62, ()))
            random = torch.Generator(input_ids.device).manual_seed(seed)
        queue, grammar = feeder.start(slot, self.prompts[prompt]), self.grammars[prompt]
        seq = self.settings.open(self.client, grammar) if grammar else None
        context = Context(self.prompts[prompt])
        return _Output(index, seq, input_ids[index, None], queue, Result(), random, context)

    def _report_if_done(self, output: _Output) -> None:
        if output.reported or not output.ended:
            return
        self._skip_what_was_drafted(output)
        if output.queue and self._unscored(output):
            return
        output.result.logprobs = output.logprobs if self.logprobs else None
        if output.seq is not None:
            output.result.steered = output.seq.steered
            output.seq.close()
        output.reported = True
        self.on_result(output.index, output.result)

    def _unscored(self, output: _Output) -> int:
        return len(output.result.tokens) - len(output.logprobs) if self.logprobs else 0

    def _step(self, outputs: list[_Output], feeder: AnyFeeder) -> None:
        live = [output for output in outputs if not output.ended]
        room = [self._config.max_length - output.ids.shape[1] for output in live]
        step = self.client.step([output.seq for output in live], jump=True, max_span=room)
        for output, span in zip(live, step.forced(), strict=True):
            self._append(output, span, forced=True)
        self._flush(outputs)

        for output in outputs:
            self._skip_what_was_drafted(output)
        if all(output.queue for output in live if not output.ended):
            self._forward(outputs, feeder)
        step.wait()
        for output in live:
            if output.seq is not None and output.seq.error is not None:
                self._fail(output)
        if ready := [output for output in live if not output.ended and not output.queue]:
            self._sample(step, live, ready)
        self._flush(outputs)

    def _skip_what_was_drafted(self, output: _Output) -> None:
        while output.queue and (logits := output.ahead.logits) is not None:
            if self.logprobs and len(output.result.tokens) - len(output.logprobs) == len(
                output.queue
            ):
                output.logprobs.append(logits.log_softmax(-1)[output.queue[0]].item())
            if output.ahead.take(output.queue[0]):
                del output.queue[0]

    def _forward(self, outputs: list[_Output], feeder: AnyFeeder) -> None:
        for output in outputs:
            self._skip_what_was_drafted(output)
        unscored = list(map(self._unscored, outputs))
        # A span that ended its output is read only to get its log-probabilities.
        queues = [
            output.queue if not output.ended or count else []
            for output, count in zip(outputs, unscored, strict=True)
        ]
        if not any(queues):
            return
        drafts = self._drafts(outputs, feeder)
        feeder.forget([output.ahead.drop() for output in outputs])
        keep = [1 + count + len(draft) for count, draft in zip(unscored, drafts, strict=True)]
        logits, taken = feeder.feed([q + d for q, d in zip(queues, drafts, strict=True)], keep)
        for output, own, read, missing, draft in zip(
            outputs, logits, taken, unscored, drafts, strict=True
        ):
            if not read:
                continue
            output.result.forward_passes += 1
            first, count = len(output.queue) - missing, read - len(draft)
            for place in range(first, min(count + 1, len(output.queue))):
                scores = own[place - read - 1].float().log_softmax(-1)
                output.logprobs.append(scores[output.queue[place]].item())
            del output.queue[:count]
            if not output.queue:
                output.ahead.fill(draft, own[-1 - len(draft) :].float())

    def _drafts(self, outputs: list[_Output], feeder: AnyFeeder) -> list[list[int]]:
        # A wrong draft is taken back by masking it like padding.
        drafts = []
        for output in outputs:
            seq = output.seq if feeder.may_pad and not output.ended else None
            limit = min(MAX_DRAFT, self._config.max_length - output.ids.shape[1] - 1)
            drafts.append(propose(seq, output.context, output.result.tokens, limit))
        return drafts

    def _sample(self, step: Step, live: list[_Output], ready: list[_Output]) -> None:
        logits = {output.index: own for output in ready if (own := output.ahead.logits) is not None}
        filler = logits[ready[0].index]
        scores = torch.stack([logits.get(output.index, filler) for output in live]).to(
            live[0].ids.device
        )
        batch_indexes = {output.index: place for place, output in enumerate(live)}
        for output in ready:
            place = batch_indexes[output.index]
            for processor in self._before:
                scores[place] = processor(output.ids, scores[place][None])[0]
        scores = masked(step, scores)
        for output in ready:
            own_scores = scores[batch_indexes[output.index]][None]
            for processor in self._after:
                own_scores = processor(output.ids, own_scores)
            if self._config.do_sample:
                token = int(torch.multinomial(own_scores.softmax(-1), 1, generator=output.random))
            else:
                token = int(own_scores.argmax())
            try:
                if output.seq is not None:
                    output.seq.accept([token])
            except TokenRejected:
                self._fail(output)
                continue
            if self.logprobs:
                output.logprobs.append(logits[output.index].log_softmax(-1)[token].item())
            self._append(output, [token], forced=False)
            # A best-effort grammar checks its output only now.
            if output.ended and output.seq is not None and output.seq.error is not None:
                self._fail(output)

    def _append(self, output: _Output, tokens: list[int], forced: bool) -> None:
        """Appends token by token, so that a stop string or a limit can cut a span short."""
        kept = []
        for token in tokens:
            kept.append(token)
            output.ids = torch.cat([output.ids, output.ids.new_tensor([[token]])], 1)
            if is_stop := token in self.settings.stop_tokens:
                output.result.finish_reason = "stop"
            if is_stop or self._criteria(output.ids, None).any():
                output.ended = True
                break
        output.queue += kept
        output.result.tokens += kept
        output.result.forced_tokens += len(kept) * forced
        if self._columns:
            self._columns.add(output.index, kept)
        if kept and self.on_tokens:
            self.on_tokens(output.index, kept, forced)

    def _fail(self, output: _Output) -> None:
        assert output.seq is not None
        output.ended, output.result.finish_reason, output.result.error = (
            True,
            "error",
            output.seq.error,
        )

    def _flush(self, outputs: list[_Output]) -> None:
        if self._columns:
            self._columns.flush([output.ended for output in outputs])
