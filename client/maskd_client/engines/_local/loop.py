"""The decoding loop for one output: spans are appended, and drafts are verified, in one pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from maskd_client import Client, Grammar, Reasoning, Sequence, Spec, Step, TokenRejected
from maskd_client._drafts.context import Context
from maskd_client.engines._local.lookahead import Lookahead, propose
from maskd_client.engines._local.result import Result, complete

MAX_DRAFT = 8


class Model(Protocol):
    """An engine's model and sampler. Each engine chooses how it represents a position's logits."""

    # Whether it can forget tokens, as a model with recurrent state cannot.
    can_forget: bool

    def read(self, forget: int, tokens: list[int], draft: list[int]) -> Iterable[Any]:
        """One pass. Returns the logits after `tokens`, and after each draft token that it read."""

    def note_forced(self, tokens: list[int]) -> None:
        """Tells the sampler of forced tokens, so that its penalties count them."""

    def sample(self, logits: Any, step: Step) -> int: ...

    def as_array(self, logits: Any) -> Any: ...


@dataclass
class Loop:
    client: Client
    model: Model
    limit: int
    jump: bool
    pressure: bool
    on_tokens: Callable[[list[int], bool], None] | None

    def run(
        self, prompt: list[int], grammar: Grammar | Spec, reasoning: Reasoning | None, steer: bool
    ) -> Result:
        """Raises GrammarError. A later failure is in the result."""
        client, result = self.client, Result(pressure=[] if self.pressure else None)
        if not isinstance(grammar, Grammar):
            grammar = client.compile(grammar, steerable=steer)
        budget = self.limit if steer else None
        with client.open(grammar, max_tokens=budget, reasoning=reasoning) as seq:
            self._decode(seq, list(prompt), result)
            result.error, result.steered = seq.error, seq.steered
            result.finish_reason = "error" if seq.error else "stop" if seq.finished else "length"
        if result.error is not None:
            result.pressure = None
        return complete(result, client, client.stop_tokens, reasoning)

    def _decode(self, seq: Sequence, unread: list[int], result: Result) -> None:
        # Pressure is measured on the logits of forced tokens too.
        jump, model, ahead = self.jump and not self.pressure, self.model, Lookahead[Any]()
        context = Context(unread)
        while not seq.finished and (room := self.limit - len(result.tokens)):
            step = self.client.step([seq], jump=jump, max_span=room)
            span = step.forced()[0] if jump else []
            self._emit(result, span, forced=True)
            if not (room := room - len(span)):
                break
            model.note_forced(span)
            unread = [token for token in unread + span if not ahead.take(token)]
            if unread:
                most = min(MAX_DRAFT, room - 1) if jump and model.can_forget else 0
                draft = propose(seq, context, result.tokens, most)
                ahead.fill(draft, model.read(ahead.drop(), unread, draft))
                result.forward_passes += 1
            if result.pressure is not None:
                result.pressure += step.pressure(model.as_array(ahead.logits))
            unread = [model.sample(ahead.logits, step)]
            with contextlib.suppress(TokenRejected):
                seq.accept(unread)
            if seq.error is None:
                self._emit(result, unread, forced=False)

    def _emit(self, result: Result, tokens: list[int], forced: bool) -> None:
        result.tokens += tokens
        result.forced_tokens += forced * len(tokens)
        if self.on_tokens is not None and tokens:
            self.on_tokens(tokens, forced)
