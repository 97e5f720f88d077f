"""One request's grammar object. It answers vLLM from masks that were fetched for the batch."""

from __future__ import annotations

from enum import Enum, auto
from itertools import repeat
from typing import Any

from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

import maskd_client as mc
from maskd_client._cache.visited import common_prefix
from maskd_client._masks.mask import Mask, Only, stop_only
from maskd_client._step import path
from maskd_client.engines._serving import sampling, steering
from maskd_client.engines._serving.ending import Ending, is_due
from maskd_client.engines._serving.service import Service
from maskd_client.engines.vllm import _requests, _sampling
from maskd_client.engines.vllm._endings import Endings

_NO_DRAFT: list[int] = []


class Status(Enum):
    """A request only ever moves down this list."""

    # Nothing is masked yet, the request is still reasoning, or its input comes in a stream. vLLM is
    # asked at each pass where the grammar begins.
    WAITING = auto()
    # The grammar applies to every further token, and the request's steps go with the batch's.
    ENFORCED = auto()
    # Its steps are too slow for that. It has its own, and joins a pass when its mask has come.
    SLOW = auto()
    # The output is complete and being validated. From here on only stop tokens are allowed.
    ENDING = auto()
    # The grammar failed to compile or to open, so the first token ends the request.
    FAILED = auto()
    # vLLM has freed the request.
    CLOSED = auto()


class Fetch:
    """One maskd step for a group of constraints, which share its masks."""

    def __init__(
        self,
        constraints: list[Constraint],
        drafts: list[list[int]] | None,
        jump: bool = False,
        skip_slow: bool = True,
    ) -> None:
        """With `jump`, each log gets its forced span at once, and vLLM's request lags behind."""
        client, self._constraints = constraints[0].client, constraints
        assert client is not None
        self._step = client.step(
            [c.seq for c in constraints], jump, drafts=drafts, skip_slow=skip_slow
        )
        self._masks: list[Mask] | None = None
        self._jump, self._unlogged = jump, dict[Constraint, list[int]]()
        self._has_spans, position = not jump, 0
        for constraint, draft in zip(constraints, drafts or repeat(_NO_DRAFT), strict=False):
            constraint.fetch, constraint.position, constraint.draft = self, position, draft
            position += 1 + len(draft)

    def ready(self) -> bool:
        return self._step.ready()

    def spans(self) -> list[Constraint]:
        """Waits for the spans. The first call returns the constraints that got one."""
        if self._has_spans or not any(c.fetch is self for c in self._constraints):
            return []
        self._has_spans, jumped = True, []
        for index, span in self._step._spans().items():
            if span and (constraint := self._constraints[index]).fetch is self:
                constraint.ahead += span
                jumped.append(constraint)
        return jumped

    def unlogged_span(self, constraint: Constraint) -> list[int]:
        """Without `jump`, the span at the log's end. Call it once the masks have come."""
        return self._unlogged.get(constraint, _NO_DRAFT)

    def masks(self) -> list[Mask]:
        if self._masks is None:
            self.spans()
            self._masks = self._step._position_masks()
            for index in self._step.skipped():
                if (constraint := self._constraints[index]).fetch is self:
                    constraint.skipped[constraint] = self
            if not self._jump:
                spans = self._step._spans().items()
                self._unlogged = {self._constraints[index]: span for index, span in spans}
            self._constraints = []
        return self._masks


class Constraint(StructuredOutputGrammar):  # type: ignore[misc]
    """It has a `seq` unless its `status` is ENDING or FAILED."""

    def __init__(
        self,
        request: Any,
        max_model_len: int,
        service: Service,
        grammar: mc.Grammar | BaseException,
        skipped: dict[Constraint, Fetch],
        endings: Endings,
        has_custom_processors: bool,
    ) -> None:
        client = self.client = service.client
        self._width, self._options = service.width, service.options
        self.request: Any = request
        self.stop_tokens = frozenset(request.sampling_params.all_stop_token_ids)
        self.limit = min(request.max_tokens, max_model_len - request.num_prompt_tokens)
        self.is_seeded = _sampling.is_seeded(request.sampling_params)
        self._can_ban = has_custom_processors or _sampling.can_ban(request.sampling_params)
        self.seq: mc.Sequence | None = None
        self._endings = endings
        self._ending: Ending | None = None
        self._failure = grammar if isinstance(grammar, BaseException) else None
        if client is not None and isinstance(grammar, mc.Grammar):
            try:
                limit, request_id = steering.limit_for(grammar, self.limit), request.request_id
                self.seq = client.open(
                    grammar, self.stop_tokens, limit, request_id=request_id, spans=not self._can_ban
                )
            except mc.MaskdError as error:
                self._failure = error
        self.status = Status.FAILED if self.seq is None else Status.WAITING
        # The cached states along the draft that is being verified, if that needed no step.
        self._path: path.Path | None = None
        self._last_path: path.Path | None = None
        # The step that holds this log's current masks, the log's first position in that step, and
        # the draft that was sent with it.
        self.fetch: Fetch | None = None
        self.position, self.draft = 0, _NO_DRAFT
        # Shared with the scheduler: the constraints that a step has skipped as slow.
        self.skipped = skipped
        # Tokens that are in the log but that vLLM has not yet passed to `accept_tokens`: those just
        # sampled, and then the forced span by which the log is ahead of the request.
        self.sampled: list[int] | None = None
        self.ahead: list[int] = []
        # The next tokens as the device was last told them, if its table lacked the log's state.
        self.hint = _NO_DRAFT

    def update_budget(self, drafted_reasoning: int) -> None:
        if self.seq is not None and self.client is not None:
            used = self.request.num_output_tokens + len(self.ahead) + drafted_reasoning
            seq, self.seq = (
                self.seq,
                steering.update_budget(self.client, self.seq, self.limit, used),
            )
            if seq is not self.seq:
                self.fetch = self._path = self._last_path = None

    def is_cached(self) -> bool:
        return self.seq is not None and self.seq._log.is_cached()

    def span(self) -> list[int]:
        """The forced tokens that come next in vLLM's request."""
        if self.ahead:
            return self.ahead
        if self.fetch is not None:
            return self.fetch.unlogged_span(self)
        state = self.seq._log.state if self.seq is not None else None
        return state.span[state.taken :] if state and state.span else []

    def outlook(self, limit: int) -> tuple[list[int], list[int]]:
        """The span, and the tokens that are likely to follow it. At most so many in all."""
        assert self.seq is not None
        span = self.span()[:limit]
        return span, (self.ahead + self.seq._log.likely(limit))[len(span) : limit]

    def foretold(self, sampled: list[int]) -> list[int]:
        """What the device drafts from its hint, once it has sampled these tokens."""
        hint, self.hint = self.hint, _NO_DRAFT
        return self._until_stop(hint[len(sampled) :]) if hint[: len(sampled)] == sampled else []

    def cached_masks(self, draft: list[int]) -> list[Mask] | None:
        """As `masks`, if no step has been made and none is needed."""
        if self.fetch is not None or self.ahead or self.seq is None:
            return None
        self._path = self._last_path = path.find(self.seq._log, draft, self._last_path)
        return self._path and self._path.masks

    def unfetched(self, draft: list[int]) -> list[int] | None:
        """The draft's tokens after the forced span if they need a new step, and else None."""
        if self.seq is None:
            return None
        if (draft := self._until_stop(draft)) and self.fetch is not None:
            self.fetch.spans()
        if ahead := self.ahead:
            draft = draft[len(ahead) :] if draft[: len(ahead)] == ahead else _NO_DRAFT
        if self.fetch is None:
            return draft
        if (known := common_prefix(self.draft, draft)) == len(draft):
            return None
        return draft if self.fetch.masks()[self.position + known].allows(draft[known]) else None

    def next_mask(self) -> Mask:
        if self.fetch is None:
            return self.masks(_NO_DRAFT)[0]
        mask = self.fetch.masks()[self.position]
        return Only(self.ahead[0], self._width) if self.ahead else mask

    def masks(self, draft: list[int]) -> list[Mask]:
        """One for the next position, and one after each draft token."""
        fetch([(self, draft)])
        masks, count, draft = list[Mask](), 1 + len(draft), self._until_stop(draft)
        if self.fetch is not None:
            fetched, followed = self.fetch.masks(), common_prefix(self.ahead, draft)
            masks = [Only(token, self._width) for token in self.ahead[: followed + 1]]
            if followed == len(self.ahead):
                known = common_prefix(self.draft, draft[followed:])
                masks += fetched[self.position : self.position + 1 + known]
        if missing := count - len(masks):
            masks += [stop_only(self.stop_tokens, self._width)] * missing
        return masks

    def take(self, tokens: list[int]) -> None:
        """Advances by tokens that vLLM has accepted, skipping those already logged as a span."""
        found, self._path = self._path, None
        if found is not None and self.fetch is None and self.seq is not None:
            tokens = path.accept(self.seq._log, found, tokens)
        elif ahead := self.ahead:
            if tokens == ahead[: len(tokens)]:
                del ahead[: len(tokens)]
                return
            if tokens[: len(ahead)] == ahead:
                tokens, self.ahead = tokens[len(ahead) :], []
            else:
                self._roll_back_span()
        self.fetch = None
        if self.seq is not None:
            try:  # noqa: SIM105 (a context manager is slow for every token)
                self.seq.accept(tokens)
            except mc.TokenRejected:
                pass
            if tokens and tokens[-1] in self.stop_tokens and is_due(self.seq):
                self._begin_ending(self.seq)
        elif self._ending is not None and not self.stop_tokens.issuperset(tokens):
            self._failure = mc.TokenRejected("a token comes after the end of the sequence")

    def close(self) -> None:
        # Break the cycle with the request: one per request would cause long garbage collections.
        self.fetch = self.request = self._path = self._last_path = None
        self.status = Status.CLOSED
        if self.seq is not None:
            self.seq.close()

    def _begin_ending(self, seq: mc.Sequence) -> None:
        assert self.client is not None
        self.seq, self._ending, self.status = None, Ending(self.client, seq), Status.ENDING
        self._endings.begin(self.request, self._ending)

    def _until_stop(self, draft: list[int]) -> list[int]:
        if self.stop_tokens.isdisjoint(draft):
            return draft
        return draft[: min(map(draft.index, self.stop_tokens.intersection(draft)))]

    def _roll_back_span(self) -> None:
        """Removes from the log the part of the span that vLLM's request does not have."""
        if self.fetch is not None:
            self.fetch.spans()
        if self.ahead and self.seq is not None:
            self.seq.rollback(len(self.ahead))
            self.ahead, self.fetch = [], None

    # What vLLM calls.

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        sampled, self.sampled = self.sampled, None
        if sampled is None:
            if self.fetch is not None:
                self.fetch.spans()
            if tokens:
                self.take(tokens)
        elif tokens != sampled[: len(tokens)]:
            self._failure = mc.DaemonError("vLLM's tokens differ from those that the grammar saw")
        error, seq = self._failure, self.seq
        if seq is not None:
            error = error or seq.error
        elif (ending := self._ending) is not None:
            error, seq = error or (ending.error() if ending.ready() else None), ending.seq
        if error is not None:
            error = sampling.explained(error, self._can_ban)
            self.request.stop_reason = _requests.stop_reason(error, self._options)
        elif seq is not None and seq.steered and self.is_terminated():
            self.request.stop_reason = _requests.STEERED
        return error is None

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        if self.is_terminated():
            return []
        valid = []
        for token, mask in zip(tokens, self.masks(tokens), strict=False):
            if not mask.allows(token):
                break
            valid.append(token)
            if token in self.stop_tokens:
                break
        return valid

    def is_terminated(self) -> bool:
        if self.seq is None:
            return self._ending is not None
        return self.seq.finished and self.seq.error is None

    def _unused(self, *_: object) -> None:
        raise mc.UsageError("vLLM called a part of a grammar that maskd's scheduler replaces")

    rollback = fill_bitmask = reset = _unused


def fetch(wanted: list[tuple[Constraint, list[int]]]) -> None:
    """Sends one step for all the constraints that lack the masks for their drafts."""
    lacking = [(c, rest) for c, draft in wanted if (rest := c.unfetched(draft)) is not None]
    if lacking:
        drafts = [rest for _, rest in lacking]
        Fetch([constraint for constraint, _ in lacking], drafts if any(drafts) else None)
