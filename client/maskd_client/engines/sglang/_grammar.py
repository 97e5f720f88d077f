"""One request's grammar object."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.constrained.base_grammar_backend import BaseGrammarObject, GrammarStats
from sglang.srt.managers.req import FINISH_MATCHED_TOKEN

import maskd_client as mc
from maskd_client._masks.mask import Mask, stop_only
from maskd_client._wire.layout import mask_bytes
from maskd_client.engines._serving import sampling, steering
from maskd_client.engines._serving.ending import Ending, is_due
from maskd_client.engines._serving.senders import Sender
from maskd_client.engines._serving.service import Service
from maskd_client.engines.sglang import _plan, _requests
from maskd_client.engines.sglang._endings import Endings
from maskd_client.engines.sglang._plan import Plan, Planning
from maskd_client.engines.sglang._ranks import Ranks
from maskd_client.engines.sglang._slow import OwnStep

_NO_REQUEST = mc.DaemonError("SGLang used a grammar without telling maskd of its request")


class Shared(NamedTuple):
    """What all of a backend's grammar objects have in common."""

    service: Service
    stop_tokens: frozenset[int]
    ranks: Ranks
    allocate_vocab_mask: Callable[..., Plan]


class Steered(FINISH_MATCHED_TOKEN):  # type: ignore[misc]
    """Reports "length", but keeps `matched`, which makes SGLang drop the stop token's text."""

    def __init__(self, matched: int, length: int) -> None:
        super().__init__(matched)
        self.length = length

    def to_json(self) -> dict[str, Any]:
        return {"type": "length", "length": self.length, "matched": self.matched}


class _Object(Planning, BaseGrammarObject):  # type: ignore[misc]
    def __init__(self, shared: Shared) -> None:
        super().__init__()
        self.shared = shared
        self.allocate_vocab_mask = shared.allocate_vocab_mask
        self.grammar_stats = GrammarStats()


class Constraint(_Object):
    def __init__(self, shared: Shared, grammar: mc.Grammar | mc.MaskdError, sender: Sender) -> None:
        """The sequence is opened only for a request, since SGLang also makes spare copies."""
        super().__init__(shared)
        self._grammar, self.sender = grammar, sender
        self._is_counted = not shared.ranks.is_first
        self.failure: mc.MaskdError | None = (
            grammar if isinstance(grammar, mc.MaskdError) else _NO_REQUEST
        )
        self.seq: mc.Sequence | None = None
        self.stop_tokens = shared.stop_tokens
        self.when_failed = stop_only(shared.stop_tokens, shared.service.width)
        # The tokens from a draft tree's root to the current node, while the tree is walked.
        self._path: list[int] = []
        # A weak reference, once the grammar belongs to a request.
        self.request: Any = lambda: None
        self.own_step: OwnStep | None = None
        self._is_steered = self._can_ban = False
        self._endings: Endings | None = None
        # It has taken `seq` over, while the response is held for the daemon's verdict.
        self._ending: Ending | None = None

    def serve_with_maskd(self, request: Any) -> None:
        self.request = weakref.ref(request)
        client, grammar = self.shared.service.client, self._grammar
        if client is None or not isinstance(grammar, mc.Grammar):
            return
        params, self.failure = request.sampling_params, None
        self.stop_tokens, self._can_ban = _requests.sampling_of(request, self.stop_tokens, client)
        if not self._is_counted:
            self.sender.count_request()
        limit = steering.limit_for(grammar, params.max_new_tokens)
        try:
            self.seq = client.open(
                grammar, self.stop_tokens, limit, request_id=request.rid, spans=not self._can_ban
            )
            self._is_steered = limit is not None
        except mc.GrammarError as error:
            request.set_finish_with_abort(str(error))

    @property
    def error(self) -> mc.MaskdError | None:
        if self._ending is not None and self._ending.ready():
            return self.failure or self._ending.error()
        return self.failure or (self.seq.error if self.seq else None)

    @property
    def finished(self) -> bool:
        return bool(self._finished)

    @finished.setter
    def finished(self, finished: bool) -> None:
        """SGLang's only signal that a request has ended. SGLang may later reset it."""
        self._finished, request = finished, self.request()
        if not finished or request is None:
            return
        if not self._is_counted:
            self._is_counted, tokens = True, len(request.output_ids_through_stop)
            # Without speculation each token takes a pass, and with it the first still does.
            self.sender.count_output(tokens, (request.spec_verify_ct or tokens) + 1)
        if request.to_finish and self.error is not None:
            # If the first token is a stop token, SGLang ends the request before the grammar sees
            # it. A failed request would then look like a normal stop with an empty answer.
            request.finished_reason, request.to_finish = request.to_finish, None
        seq = self._ending.seq if self._ending else self.seq
        was_steered = self._is_steered and seq is not None and seq.steered and self.is_terminated()
        if was_steered and type(request.finished_reason) is FINISH_MATCHED_TOKEN:
            matched = request.finished_reason.matched
            request.finished_reason = Steered(matched, len(request.output_ids))
        if self.seq is not None:
            # Free the daemon's matcher, but keep a fork in case the request goes on.
            closing, self.seq = self.seq, self.seq.fork()
            closing.close()

    def accept_token(self, token: int) -> None:
        if _plan.walking:
            self._path.append(token)
            return
        self.current_token = token
        if self.seq is not None and self.error is None:
            with contextlib.suppress(mc.TokenRejected):
                self.seq.accept([token])
            if is_due(self.seq) and self._hold_response(self.seq):
                return
        if self.error is not None:
            # SGLang catches only ValueError here.
            raise ValueError(str(sampling.explained(self.error, self._can_ban)))

    def _hold_response(self, seq: mc.Sequence) -> bool:
        client, request = self.shared.service.client, self.request()
        if client is None or self._endings is None or not self._endings.can_hold(request):
            return False
        self.seq, self._ending = None, Ending(client, seq)
        self._endings.hold(request, self._ending)
        return True

    def try_accept_tokens(self, tokens: list[int]) -> bool:
        client, draft = self.shared.service.client, [*self._path, *tokens]
        if client is not None and self.seq is not None and self.error is None:
            with self.seq.fork() as probe:
                is_valid = client.step([probe], drafts=[draft]).valid() == [len(draft)]
                if not is_valid and probe.error is None:
                    return False
                self.failure = probe.error
        # Return True even after a failure, since on False SGLang would leave the rest
        # unconstrained. The next mask shows the failure.
        if _plan.walking or self.error is None:
            for token in tokens:
                self.accept_token(token)
        return True

    def rollback(self, k: int) -> None:
        if _plan.walking:
            del self._path[len(self._path) - k :]
        elif self.seq is not None:
            self.seq.rollback(min(k, len(self.seq._log.tokens)))

    def is_terminated(self) -> bool:
        if self._path:
            return self._path[-1] in self.stop_tokens
        if self.seq is None:
            return self._ending is not None
        return self.seq.finished and self.error is None

    def fill_vocab_mask(self, vocab_mask: Plan, idx: int) -> None:
        self._endings = vocab_mask.endings
        self.seq_with_budget()
        vocab_mask.want(idx, self, tuple(self._path))

    def seq_with_budget(self) -> mc.Sequence | None:
        """The sequence, with the token budget that is left after the request's reasoning."""
        client, request = self.shared.service.client, self.request()
        if self._is_steered and client is not None and self.seq is not None:
            # The reasoning parser also counts the draft tokens in `_path`.
            used = getattr(request.grammar, "_num_accepted", len(self._path)) - len(self._path)
            limit, used = request.sampling_params.max_new_tokens, max(used, len(request.output_ids))
            self.seq = steering.update_budget(client, self.seq, limit, used)
        return self.seq

    def copy(self) -> Constraint:
        twin = Constraint(self.shared, self._grammar, self.sender)
        twin.seq, twin.failure = self.seq and self.seq.fork(), self.failure
        twin.stop_tokens, twin._path = self.stop_tokens, self._path.copy()
        return twin


class Stock(_Object):
    """SGLang's own grammar object, in a batch with maskd's."""

    def __init__(self, shared: Shared, stock: Any) -> None:
        super().__init__(shared)
        self._stock = stock
        self.try_accept_tokens, self.rollback = stock.try_accept_tokens, stock.rollback
        self.is_terminated = stock.is_terminated

    def accept_token(self, token: int) -> None:
        self._stock.accept_token(token)
        self.current_token = token

    def fill_vocab_mask(self, vocab_mask: Plan, idx: int) -> None:
        width = self.shared.service.width
        words = torch.full((1, mask_bytes(width) // 4), -1, dtype=torch.int32)
        self._stock.fill_vocab_mask(words, 0)
        vocab_mask.set(idx, Mask(words.numpy().tobytes(), width))

    def copy(self) -> Stock:
        return Stock(self.shared, self._stock.copy())
