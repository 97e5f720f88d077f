"""One step on the wire: its request, its replies, and the replay of what the daemon lost."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Sequence

from maskd_client import _errors, _metrics
from maskd_client._errors import DaemonUnavailable, MaskdError
from maskd_client._masks.mask import Mask
from maskd_client._step.token_log import MAX_UINT32, Drafted, TokenLog, Tree
from maskd_client._transport.dispatcher import Dispatcher
from maskd_client._wire.layout import ROOT, SECONDS_PER_TOKEN
from maskd_client._wire.proto import maskd_pb2 as pb

NO_CAP = MAX_UINT32

_LOST = (pb.FAILURE_CODE_UNKNOWN_SEQUENCE, pb.FAILURE_CODE_UNKNOWN_GRAMMAR)
# A crashing sequence kills a worker twice, so the others of its batch are replayed twice for it.
_MAX_REPLAYS = 32
# The daemon sends a partial reply at the deadline. The client waits this much longer for it.
_GRACE = 1.0
# A longer replay is split into parts, since the daemon serves nobody while it parses a message.
_REPLAY_TOKENS = 200_000


class Exchange:
    """The sequences of a step that go to the daemon. An index here counts only those.

    The results are in `spans`, `masks`, `draft_masks` and `valid`. Any thread may deliver a reply,
    but logs change only in the wait methods, which their owning thread calls.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        logs: list[TokenLog],
        jump: bool = False,
        caps: list[int] | None = None,
        drafts: list[Tree] | None = None,
        skip_slow: bool = False,
    ) -> None:
        count = len(logs)
        self.spans: list[list[int] | tuple[()] | None] = [None] * count
        self.masks: list[Mask | None] = [None] * count
        self.draft_masks: dict[int, list[Mask | None]] = {}
        self.valid = [0] * count
        self.leases: list[object] = []
        self.deadline = math.inf
        # The indexes of the sequences that the daemon skipped as slow.
        self.skipped: list[int] = []
        # Called with the dispatcher's lock held, once the masks are there.
        self.on_masks: list[Callable[[], None]] = []
        self._dispatcher, self._logs, self._skip_slow = dispatcher, logs, skip_slow
        self._jump, self._caps, self._drafts = jump, caps, drafts
        # By index, the draft nodes after which a token budget narrowed the mask. ROOT is the
        # position right after the log.
        self._steered: dict[int, set[int]] = {}
        self._errors: dict[int, MaskdError] = {}
        # The indexes in the request in flight, and those of them that need a replay.
        self._asked: Sequence[int] = range(count)
        self._lost: set[int] = set()
        # The indexes that wait for a later part of a split replay.
        self._queued: list[int] = []
        self._replays = 0
        self._first_resent: float | None = None
        # The offset of each span in its log, so that repeating an interrupted wait is harmless.
        self._starts = [len(log.tokens) for log in logs] if jump else []
        self._guesses: dict[int, list[int]] = {}
        self._unread_spans: pb.Spans | None = None
        self._has_spans = self._has_masks = self._spans_logged = self._settled = not logs
        if logs:
            _metrics.count("steps")
            request = self._first_request()
            with dispatcher.lock:
                dispatcher.send(request, self)

    @property
    def has_masks(self) -> bool:
        return self._has_masks

    def wait_spans(self) -> None:
        self._wait("wait_seconds:spans", lambda: self._has_spans)
        with self._dispatcher.lock:
            self._read_spans()
            self._log_spans()

    def wait_masks(self) -> None:
        if self._settled:
            return
        self._wait("wait_seconds:masks", lambda: self._has_masks)
        with self._dispatcher.lock:
            if self._settled:
                return
            self._log_spans()
            for index in self.skipped:
                self.draft_masks.pop(index, None)
            for index, masks in self.draft_masks.items():
                assert self._drafts is not None
                steered = self._steered.get(index, set())
                self._logs[index].draft = Drafted(self._drafts[index], masks, steered)
            for index, nodes in self._steered.items():
                if ROOT in nodes:
                    self._logs[index].note_steering(self._logs[index].synced)
            for index, (log, mask) in enumerate(zip(self._logs, self.masks, strict=True)):
                if log.is_slow and index in self.skipped:
                    # The daemon checked nothing, so even a stop token stays unchecked.
                    log.pending = None
                else:
                    log.settle(mask)
            self._settled = True

    def on_reply(self, reply: pb.StepReply, masks: list[Mask | None] | None) -> None:
        if self._has_masks:
            return
        if reply.HasField("spans"):
            self._unread_spans = reply.spans
            for guess in reply.spans.guesses:
                self._guesses[self._asked[guess.index]] = guess.tokens[:]
        elif reply.failures:
            # Spans that arrived before these failures remain valid.
            self._read_spans()
        if reply.failures:
            self._read_failures(reply)
            self._read_spans()
        if masks is not None:
            self._read_masks(masks, reply.masks)
            self._first_resent = None
            if self._lost or self._queued:
                self._replay()
            else:
                self._end()
        elif not self._lost and not self._queued:
            self._has_spans = True

    def resend(self) -> None:
        if self._has_masks:
            return
        now, self._first_resent = time.monotonic(), self._first_resent or time.monotonic()
        if now > self._first_resent + self._dispatcher.options.recovery_timeout + _GRACE:
            self.abort(DaemonUnavailable("the connection was lost repeatedly during one step"))
            return
        # Spans that have arrived remain valid, so read them before marking their sequences as lost.
        self._read_spans()
        self._lost = {index for index in self._asked if index not in self._errors}
        self._lost.difference_update(self.skipped)
        if self._lost or self._queued:
            self._replay()
        else:
            self._end()

    def abort(self, error: MaskdError) -> None:
        if not self._has_masks:
            for index in (*self._asked, *self._queued):
                self._errors.setdefault(index, error)
            self._end()

    def _end(self) -> None:
        self._has_spans = self._has_masks = True
        for callback in self.on_masks:
            callback()

    def _wait(self, metric: str, done: Callable[[], bool]) -> None:
        began = time.monotonic()
        self._dispatcher.wait(self, done)
        _metrics.count(metric, time.monotonic() - began)

    def _log_spans(self) -> None:
        if self._jump and not self._spans_logged:
            self._read_spans()
            for log, span, start in zip(self._logs, self.spans, self._starts, strict=True):
                if span and not log.closed:
                    log.put_span(start, span)
        self._spans_logged = True
        while self._guesses:
            index, guess = self._guesses.popitem()
            self._logs[index].guess = len(self._logs[index].tokens), guess
        for index, error in self._errors.items():
            self._logs[index].fail(error)

    def _first_request(self) -> pb.SessionRequest:
        request = pb.SessionRequest()
        step = request.step
        ids, keep, counts = [], [], []
        append: list[int] = []
        for log in self._logs:
            log.pending = self.wait_masks
            tokens, kept = log.tokens, log.take_edit(step)
            length = len(tokens)
            ids.append(log.id)
            keep.append(kept)
            counts.append(length - kept)
            if length - kept == 1:
                append.append(tokens[kept])
            else:
                append += tokens[kept:]
        step.sequences.extend(ids)
        step.keep.extend(keep)
        step.append_counts.extend(counts)
        step.append.extend(append)
        self._add_options(step, self._caps)
        return request

    def _replay(self) -> None:
        self._read_spans()
        self._replays += bool(self._lost)
        self._asked = self._next_to_replay()
        _metrics.count("replays", len(self._asked))
        request = pb.SessionRequest()
        step = request.step
        caps = []
        sent_with: dict[str, int] = {}
        for index in self._asked:
            log, span = self._logs[index], self.spans[index]
            tokens, cap = log.tokens, self._caps[index] if self._caps else NO_CAP
            if self._jump and span is not None:
                # The engine may have used this span: replay it, and ask for no further one.
                tokens, cap = tokens if self._spans_logged else [*tokens, *span], 0
            opened = log.add_open(step)
            if (first := sent_with.setdefault(log.settings.key.grammar_id, log.id)) == log.id:
                opened.source.CopyFrom(log.settings.source)
            else:
                opened.source_of = first
            step.sequences.append(log.id)
            step.keep.append(0)
            step.append_counts.append(len(tokens))
            step.append.extend(tokens)
            caps.append(cap)
        self._add_options(step, caps)
        self._dispatcher.send(request, self)
        for index in self._asked:
            # Close it again, since its first close may have been sent before this Open.
            if self._logs[index].closed:
                self._dispatcher.close_sequence(self._logs[index].id)

    def _next_to_replay(self) -> list[int]:
        indexes, self._lost = sorted(self._lost) + self._queued, set()
        totals = itertools.accumulate(len(self._logs[index].tokens) for index in indexes)
        count = max(1, sum(total <= _REPLAY_TOKENS for total in totals))
        self._queued = indexes[count:]
        return indexes[:count]

    def _add_options(self, step: pb.Step, caps: list[int] | None) -> None:
        """Adds the step's options and drafts, and starts its deadline."""
        allowed = self._dispatcher.options.step_timeout + SECONDS_PER_TOKEN * len(step.append)
        self.deadline = time.monotonic() + allowed + _GRACE
        step.jump = self._jump
        if self._skip_slow:
            step.skip_slow = True
        if caps:
            step.max_spans.extend(caps)
        if self._drafts:
            drafts = [self._drafts[index] for index in self._asked]
            step.draft_counts.extend([len(draft.tokens) for draft in drafts])
            step.draft_tokens.extend([token for draft in drafts for token in draft.tokens])
            step.draft_parents.extend([parent for draft in drafts for parent in draft.parents])

    def _read_failures(self, reply: pb.StepReply) -> None:
        index_of = {self._logs[index].id: index for index in self._asked}
        for failure in reply.failures:
            index = index_of[failure.sequence]
            if failure.code in _LOST and self._replays < _MAX_REPLAYS:
                self._lost.add(index)
            elif failure.code == pb.FAILURE_CODE_SLOW:
                self._logs[index].is_slow = True
                self.skipped.append(index)
            else:
                self._errors[index] = _errors.from_failure(failure)

    def _read_spans(self) -> None:
        """Decodes the spans lazily, since most steps without jump-forward never ask for them."""
        if self._unread_spans is None:
            return
        message, self._unread_spans = self._unread_spans, None
        tokens, start, spans = message.tokens[:], 0, self.spans
        for index, count in zip(self._asked, message.counts[:], strict=True):
            if spans[index] is None and index not in self._lost:
                spans[index] = tokens[start : start + count] if count else ()
            start += count

    def _read_masks(self, masks: list[Mask | None], reply: pb.Masks) -> None:
        if not self._drafts and not self._replays and not reply.steered:
            self.masks = masks
            return
        start, steered = 0, set(reply.steered)
        for asked_index, index in enumerate(self._asked):
            self.masks[index] = masks[start]
            start = first = start + 1
            if self._drafts:
                end = start + len(self._drafts[index].tokens)
                self.draft_masks[index], self.valid[index] = (
                    masks[start:end],
                    reply.valid[asked_index],
                )
                start = end
            if steered:
                self._steered[index] = {n - first for n in range(first - 1, start) if n in steered}
