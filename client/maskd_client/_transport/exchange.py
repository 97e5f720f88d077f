"""One step on the wire: its request, its replies, and the replay of what the daemon lost."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Collection

from maskd_client import _errors, _metrics
from maskd_client._errors import DaemonUnavailable, GrammarError, MaskdError
from maskd_client._masks.mask import Mask
from maskd_client._transport.capabilities import for_daemon
from maskd_client._transport.dispatcher import Dispatcher
from maskd_client._transport.log import MAX_UINT32, Drafted, TokenLog, Tree
from maskd_client._wire.layout import SECONDS_PER_TOKEN
from maskd_client._wire.proto import maskd_pb2 as pb

NO_CAP = MAX_UINT32

_LOST = (pb.FAILURE_CODE_UNKNOWN_SEQUENCE, pb.FAILURE_CODE_UNKNOWN_GRAMMAR)
# Each sequence that crashes a worker costs the others of its batch two.
_MAX_REPLAYS = 32
# The daemon answers at the deadline with what it has; this lets that answer arrive.
_GRACE = 1.0
# A longer replay goes in parts, since the daemon serves nobody while it reads a message.
_REPLAY_TOKENS = 200_000


class Exchange:
    """Holds one result per sequence, in `spans`, `masks`, `draft_masks` and `valid`.

    Any thread may deliver a reply, but sequences change only in the wait methods, so a log
    never moves behind its owner's back.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        seqs: list[TokenLog],
        jump: bool = False,
        caps: list[int] | None = None,
        drafts: list[Tree] | None = None,
        skip_slow: bool = False,
    ) -> None:
        count = len(seqs)
        self.spans: list[list[int] | tuple[()] | None] = [None] * count
        self.masks: list[Mask | None] = [None] * count
        self.draft_masks: dict[int, list[Mask | None]] = {}
        self.valid = [0] * count
        self.leases: list[object] = []
        self.deadline = math.inf
        # The rows that the daemon left out as slow.
        self.skipped: list[int] = []
        # Called with the dispatcher's lock held, once the masks are there.
        self.on_masks: list[Callable[[], None]] = []
        self._dispatcher, self._seqs, self._skip_slow = dispatcher, seqs, skip_slow
        self._jump, self._caps, self._drafts = jump, caps, drafts
        # By row, where a budget narrowed the mask: after which draft tokens, and -1 for the log.
        self._steered: dict[int, set[int]] = {}
        self._errors: dict[int, MaskdError] = {}
        # The rows of the request in flight, and those of them that need a replay.
        self._asked: Collection[int] = range(count)
        self._lost: set[int] = set()
        # Those whose replay waits for that of others.
        self._queued: list[int] = []
        self._replays = 0
        self._first_resent: float | None = None
        # Where each span goes, so that an interrupted wait can be repeated.
        self._starts = [len(seq.tokens) for seq in seqs] if jump else []
        self._unread_spans: pb.Spans | None = None
        self._has_spans = self._has_masks = self._spans_logged = self._settled = not seqs
        if seqs:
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
            for row in self.skipped:
                self.draft_masks.pop(row, None)
            for row, masks in self.draft_masks.items():
                assert self._drafts is not None
                steered = self._steered.get(row, set())
                self._seqs[row].draft = Drafted(self._drafts[row], masks, steered)
            for row, nodes in self._steered.items():
                if -1 in nodes:
                    self._seqs[row].note_steering(self._seqs[row].synced)
            for row, (seq, mask) in enumerate(zip(self._seqs, self.masks, strict=True)):
                if seq.is_slow and row in self.skipped:
                    # Nothing was checked, so not even a stop token is settled.
                    seq.pending = None
                else:
                    seq.settle(mask)
            self._settled = True

    def on_reply(self, reply: pb.StepReply, masks: list[Mask | None] | None) -> None:
        if self._has_masks:
            return
        if reply.HasField("spans"):
            self._unread_spans = reply.spans
        elif reply.failures:
            # These spans were given before the failures, and stand.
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
            self.abort(DaemonUnavailable("the connection was lost again and again during a step"))
            return
        # Spans that have arrived stand, so they are read before their rows count as lost.
        self._read_spans()
        self._lost = {row for row in self._asked if row not in self._errors}
        self._lost.difference_update(self.skipped)
        self._replay()

    def abort(self, error: MaskdError) -> None:
        if not self._has_masks:
            for row in (*self._asked, *self._queued):
                self._errors.setdefault(row, error)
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
            for seq, span, start in zip(self._seqs, self.spans, self._starts, strict=True):
                if span and not seq.closed:
                    seq.put_span(start, span)
        self._spans_logged = True
        for row, error in self._errors.items():
            self._seqs[row].fail(error)

    def _first_request(self) -> pb.SessionRequest:
        request = pb.SessionRequest()
        step = request.step
        ids, keep, counts = [], [], []
        append: list[int] = []
        for seq in self._seqs:
            seq.pending = self.wait_masks
            log, kept = seq.tokens, seq.take_edit(step)
            length = len(log)
            ids.append(seq.id)
            keep.append(kept)
            counts.append(length - kept)
            if length - kept == 1:
                append.append(log[kept])
            else:
                append += log[kept:]
        step.sequences.extend(ids)
        step.keep.extend(keep)
        step.append_counts.extend(counts)
        step.append.extend(append)
        self._add_options(step, self._caps)
        return request

    def _replay(self) -> None:
        self._read_spans()
        self._replays += bool(self._lost)
        sources = self._sources(self._next_to_replay())
        self._asked = list(sources)
        _metrics.count("replays", len(self._asked))
        request = pb.SessionRequest()
        step = request.step
        caps = []
        sent_with: dict[str, int] = {}
        for row in self._asked:
            seq, span = self._seqs[row], self.spans[row]
            log, cap = seq.tokens, self._caps[row] if self._caps else NO_CAP
            if self._jump and span is not None:
                # The engine may have used this span already, so it stands.
                log, cap = log if self._spans_logged else [*log, *span], 0
            opened = seq.add_open(step)
            if (first := sent_with.setdefault(seq.terms.key.grammar_id, seq.id)) == seq.id:
                opened.source.CopyFrom(sources[row])
            else:
                opened.source_of = first
            step.sequences.append(seq.id)
            step.keep.append(0)
            step.append_counts.append(len(log))
            step.append.extend(log)
            caps.append(cap)
        self._add_options(step, caps)
        self._dispatcher.send(request, self)
        for row in self._asked:
            # Its close may have gone out before the Open above.
            if self._seqs[row].closed:
                self._dispatcher.close_sequence(self._seqs[row].id)

    def _next_to_replay(self) -> list[int]:
        rows, self._lost = sorted(self._lost) + self._queued, set()
        totals = itertools.accumulate(len(self._seqs[row].tokens) for row in rows)
        count = max(1, sum(total <= _REPLAY_TOKENS for total in totals))
        self._queued = rows[count:]
        return rows[:count]

    def _sources(self, rows: list[int]) -> dict[int, pb.Grammar]:
        """An option that an older daemon lacks fails its sequence here, and not the session."""
        sources, connection = {}, self._dispatcher.connection
        for row in rows:
            source = self._seqs[row].terms.source
            try:
                sources[row] = (
                    for_daemon(source, connection.daemon.capabilities) if connection else source
                )
            except GrammarError as error:
                self._errors[row] = error
        return sources

    def _add_options(self, step: pb.Step, caps: list[int] | None) -> None:
        """Starts the deadline too."""
        allowed = self._dispatcher.options.step_timeout + SECONDS_PER_TOKEN * len(step.append)
        self.deadline = time.monotonic() + allowed + _GRACE
        step.jump = self._jump
        if self._skip_slow:
            step.skip_slow = True
        if caps:
            step.max_spans.extend(caps)
        if self._drafts:
            drafts = [self._drafts[row] for row in self._asked]
            step.draft_counts.extend([len(draft.tokens) for draft in drafts])
            step.draft_tokens.extend([token for draft in drafts for token in draft.tokens])
            step.draft_parents.extend([parent for draft in drafts for parent in draft.parents])

    def _read_failures(self, reply: pb.StepReply) -> None:
        row_of = {self._seqs[row].id: row for row in self._asked}
        for failure in reply.failures:
            row = row_of[failure.sequence]
            if failure.code in _LOST and self._replays < _MAX_REPLAYS:
                self._lost.add(row)
            elif failure.code == pb.FAILURE_CODE_SLOW:
                self._seqs[row].is_slow = True
                self.skipped.append(row)
            else:
                self._errors[row] = _errors.from_failure(failure)

    def _read_spans(self) -> None:
        """Put off until they are needed, since most steps that do not jump never ask."""
        if self._unread_spans is None:
            return
        message, self._unread_spans = self._unread_spans, None
        tokens, start, spans = message.tokens[:], 0, self.spans
        for row, count in zip(self._asked, message.counts[:], strict=True):
            if spans[row] is None and row not in self._lost:
                spans[row] = tokens[start : start + count] if count else ()
            start += count

    def _read_masks(self, masks: list[Mask | None], reply: pb.Masks) -> None:
        if not self._drafts and not self._replays and not reply.steered:
            self.masks = masks
            return
        start, steered = 0, set(reply.steered)
        for place, row in enumerate(self._asked):
            self.masks[row] = masks[start]
            start = first = start + 1
            if self._drafts:
                end = start + len(self._drafts[row].tokens)
                self.draft_masks[row], self.valid[row] = masks[start:end], reply.valid[place]
                start = end
            if steered:
                self._steered[row] = {n - first for n in range(first - 1, start) if n in steered}
