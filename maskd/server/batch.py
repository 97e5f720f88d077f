"""One step in the server: split among the workers, then put together again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from maskd.server.worker import LOST, WorkerHandle
from maskd.worker.messages import NOTHING, Edit, Failure, Job, Masks, Open


class Reply(NamedTuple):
    spans: list[Sequence[int]] | None
    # Flat, one per position: a mask, or the code of one. None until the last reply.
    masks: list[bytes | int] | None
    valid: list[int]
    failures: dict[int, Failure]


class Batch:
    """Calls `answer` with the last reply, and before that with the spans if it jumps."""

    def __init__(self, edits: list[Edit], jump: bool, answer: Callable[[Reply], None]) -> None:
        self.done = False
        self._edits, self._jump, self._answer = edits, jump, answer
        self._parts: dict[WorkerHandle, _Part] = {}
        self._spans: list[Sequence[int]] = [()] * len(edits)
        self._masks: list[list[bytes | int] | None] = [None] * len(edits)
        self._valid = [0] * len(edits)
        self._failed: set[int] = set()
        self._unreported: dict[int, Failure] = {}
        self._spans_sent = False

    def add(self, row: int, worker: WorkerHandle, key: int, opened: Open | None) -> None:
        part = self._parts.get(worker)
        if part is None:
            part = self._parts[worker] = _Part(self, Job({}, [], self._jump))
        part.rows.append(row)
        part.job.edits.append((key, *self._edits[row][1:]))
        if opened is not None:
            part.job.opens[key] = opened

    def fail(self, row: int, failure: Failure) -> None:
        if row not in self._failed and self._masks[row] is None:
            self._failed.add(row)
            self._unreported[row] = failure

    def dispatch(self) -> None:
        for worker, part in self._parts.items():
            worker.submit(part.job, part)
        self._advance()

    def expire(self, failure: Failure) -> None:
        """Answers now. Only the sequences without masks fail."""
        for row in range(len(self._edits)):
            self.fail(row, failure)
        self._parts = {}
        self._advance()

    def _advance(self) -> None:
        if self.done:
            return
        parts = self._parts.values()
        if self._jump and not self._spans_sent and all(part.has_spans for part in parts):
            self._spans_sent = True
            self._answer(Reply(self._spans, None, [], self._take_failures()))
        if all(part.has_masks for part in parts):
            self.done = True
            self._parts = {}
            flat: list[bytes | int] = []
            for masks, (_, _, _, _, draft) in zip(self._masks, self._edits, strict=True):
                flat += masks or [NOTHING] * (1 + len(draft[0]) if draft else 1)
            valid = self._valid if self._edits and self._edits[0][4] is not None else []
            spans = None if self._jump else self._spans
            self._answer(Reply(spans, flat, valid, self._take_failures()))

    def _take_failures(self) -> dict[int, Failure]:
        failures, self._unreported = self._unreported, {}
        return failures


class _Part:
    """The rows of a batch that one worker holds."""

    def __init__(self, batch: Batch, job: Job) -> None:
        self.job = job
        self.rows: list[int] = []
        self.has_spans = self.has_masks = False
        self._batch = batch

    def on_spans(self, spans: list[Sequence[int]], failures: dict[int, Failure]) -> None:
        self._record(spans, failures)
        self._batch._advance()

    def on_masks(self, reply: Masks, numbered: list[bytes]) -> None:
        self._record(reply.spans, reply.failures)
        batch = self._batch
        for row, positions, valid in zip(self.rows, reply.positions, reply.valid, strict=True):
            if positions:
                batch._masks[row] = [p if p < 0 else numbered[p] for p in positions]
                batch._valid[row] = valid
        self.has_masks = True
        batch._advance()

    def on_lost(self, culprit: int, failure: Failure) -> None:
        for row, edit in zip(self.rows, self.job.edits, strict=True):
            self._batch.fail(row, failure if edit[0] == culprit else LOST)
        self.has_spans = self.has_masks = True
        self._batch._advance()

    def _record(self, spans: list[Sequence[int]] | None, failures: dict[int, Failure]) -> None:
        if spans is not None:
            for row, span in zip(self.rows, spans, strict=True):
                self._batch._spans[row] = span
        for index, failure in failures.items():
            self._batch.fail(self.rows[index], failure)
        self.has_spans = True
