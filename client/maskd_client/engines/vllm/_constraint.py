"""One request's grammar object. It answers vLLM from masks that were fetched for the batch."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence as Tokens
from typing import Any

import maskd_client as mc
from maskd_client._masks.mask import Mask, stop_only
from maskd_client.engines._serving import steering
from maskd_client.engines.vllm import _requests


class Fetch:
    """One step, for some constraints."""

    def __init__(
        self, constraints: list[Constraint], drafts: list[list[int]], **options: Any
    ) -> None:
        client, row = constraints[0].client, 0
        assert client is not None
        seqs = [constraint.seq for constraint in constraints]
        self.step = client.step(seqs, drafts=drafts if any(drafts) else None, **options)
        self._masks: list[Mask] | None = None
        for constraint, draft in zip(constraints, drafts, strict=True):
            constraint.fetched = self, row, draft
            row += 1 + len(draft)

    def masks(self) -> list[Mask]:
        if self._masks is None:
            self._masks = self.step._position_masks()
        return self._masks


class Constraint:
    """With no `seq`, it has failed from the start, and ends its request at the first token."""

    def __init__(
        self,
        request: Any,
        width: int,
        context: int,
        client: mc.Client | None,
        grammar: mc.Grammar | BaseException,
    ) -> None:
        self.client, self._request, self._width = client, request, width
        self._stop_tokens = frozenset(request.sampling_params.all_stop_token_ids)
        self._limit = min(request.max_tokens, context - request.num_prompt_tokens)
        self.seq: mc.Sequence | None = None
        self._failure = grammar if isinstance(grammar, BaseException) else None
        if client is not None and isinstance(grammar, mc.Grammar):
            try:
                limit, key = steering.limit_for(grammar, self._limit), request.request_id
                self.seq = client.open(grammar, self._stop_tokens, limit, request_id=key)
            except mc.MaskdError as error:
                self._failure = error
        # The step with the masks for the log as it stands, this one's first row, and its draft.
        self.fetched: tuple[Fetch, int, list[int]] | None = None
        # Tokens that the log got ahead of vLLM, which has yet to hand them over.
        self.ahead: list[int] = []

    def refit(self, drafted_reasoning: int) -> None:
        if self.seq is not None and self.client is not None:
            used = self._request.num_output_tokens + drafted_reasoning
            seq, self.seq = self.seq, steering.refit(self.client, self.seq, self._limit, used)
            if seq is not self.seq:
                self.fetched = None

    def lacks(self, draft: list[int]) -> bool:
        if self.seq is None:
            return False
        return self.fetched is None or self.fetched[2][: len(draft)] != draft

    def masks(self, draft: list[int]) -> list[Mask]:
        """One for the next position, and one after each draft token."""
        if self.lacks(draft):
            Fetch([self], [draft])
        if self.fetched is None:
            return [stop_only(self._stop_tokens, self._width)] * (1 + len(draft))
        fetch, row, _ = self.fetched
        return fetch.masks()[row : row + 1 + len(draft)]

    def take(self, tokens: Tokens[int]) -> None:
        self.fetched = None
        if self.seq is not None and tokens:
            with contextlib.suppress(mc.TokenRejected):
                self.seq.accept(list(tokens))

    def close(self) -> None:
        self.fetched = None
        if self.seq is not None:
            self.seq.close()

    # What vLLM calls.

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        ahead, self.ahead = self.ahead, []
        if not ahead:
            self.take(tokens)
        elif tokens != ahead[: len(tokens)]:
            self._failure = mc.DaemonError("the request's tokens parted from its grammar's")
        error = self._failure or (self.seq.error if self.seq else None)
        if error is not None:
            self._request.stop_reason = _requests.stop_reason(error)
        elif self.seq is not None and self.seq.steered and self.seq.finished:
            self._request.stop_reason = _requests.STEERED
        return error is None

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        if self.is_terminated():
            return []
        valid = []
        for token, mask in zip(tokens, self.masks(tokens), strict=False):
            if not mask.allows(token):
                break
            valid.append(token)
            if token in self._stop_tokens:
                break
        return valid

    def is_terminated(self) -> bool:
        return self.seq is not None and self.seq.finished and self.seq.error is None


def fetch(wanted: list[tuple[Constraint, list[int]]]) -> None:
    """One step for all that lack the masks for their drafts."""
    if lacking := [pair for pair in wanted if pair[0].lacks(pair[1])]:
        constraints, drafts = map(list, zip(*lacking, strict=True))
        Fetch(constraints, drafts)
