"""One step in the server: its batch is split among the workers, and their replies are joined."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from maskd.server.processes.worker_handle import GrammarUse, WorkerHandle
from maskd.server.step.sequences import HeldSequence
from maskd.worker.messages import LOST, NO_TOKENS, Ahead, Edits, Failure, Job, Masks, Open

_job_ids = itertools.count(1)


class Reply(NamedTuple):
    spans: Ahead | None
    # One per position: the mask, or its mask code if it needs no bytes. None in a reply that has
    # only the spans.
    masks: list[bytes | int] | None
    valid: list[int]
    # The positions whose mask a token budget narrowed, as indexes into `masks`.
    steered: list[int]
    # By batch index.
    failures: dict[int, Failure]


class Batch:
    """Calls `answer` with the masks. With jump-forward, it first calls it with the spans."""

    def __init__(self, edits: Edits, jump: bool, answer: Callable[[Reply], None]) -> None:
        self.done, self.began = False, time.monotonic()
        self.edits, self.jump, self._answer = edits, jump, answer
        self.held: list[HeldSequence | None] = []
        self._parts: list[_Part] = []
        self._spans = Ahead([()] * len(edits.sequences), {})
        self._masks: list[bytes | int] = [NO_TOKENS] * len(edits.sequences)
        self._drafts: list[list[bytes | int]] = [[NO_TOKENS] * len(d[0]) for d in edits.drafts]
        self._valid = [0] * len(edits.drafts)
        self._steered: list[tuple[int, int]] = []
        self._failed: set[int] = set()
        self._unreported: dict[int, Failure] = {}
        self._spans_sent = False

    def fail(self, index: int, failure: Failure) -> None:
        if index not in self._failed:
            self._failed.add(index)
            self._unreported[index] = failure

    def dispatch(
        self,
        held: list[HeldSequence | None],
        opens: dict[int, Open],
        session: int,
        stall_timeout: float,
    ) -> None:
        """Sends each worker its job.

        `held` is by batch index, with None for a sequence that has already failed. `opens` is keyed
        by the client's sequence numbers.
        """
        self.held = held
        indexes_of: dict[WorkerHandle, list[int]] = defaultdict(list)
        keys = [0] * len(held)
        for index, sequence in enumerate(held):
            if sequence is not None:
                indexes_of[sequence.worker].append(index)
                keys[index] = sequence.key
        edits, jobs = self.edits._replace(sequences=keys), []
        for worker, indexes in indexes_of.items():
            share = edits
            if len(indexes) < len(held):
                share = Edits._make(
                    column and [column[index] for index in indexes] for column in edits
                )
            numbers = self.edits.sequences
            opened = opens and {keys[i]: opens[numbers[i]] for i in indexes if numbers[i] in opens}
            first = held[indexes[0]]
            assert first is not None
            owner = session, first.use.tenant
            now = time.monotonic()
            jobs.append(Job(next(_job_ids), owner, opened, share, self.jump, now, stall_timeout))
            self._parts.append(_Part(self, indexes, worker, jobs[-1], stall_timeout))
        for job, part in zip(jobs, self._parts.copy(), strict=True):
            part.worker.submit(job, part)
        self._advance()

    def expire(self, failure: Failure) -> None:
        """Answers at the deadline. Only the sequences that have no masks yet fail."""
        answered = {index for part in self._parts if part.has_masks for index in part.indexes}
        for index in range(len(self._masks)):
            if index not in answered:
                self.fail(index, failure)
        self._drop_jobs()
        self._advance()

    def abandon(self) -> None:
        self.done = True
        self._drop_jobs()

    def _drop_jobs(self) -> None:
        parts, self._parts = self._parts, []
        for part in parts:
            part.worker.drop(part.job)

    def _advance(self) -> None:
        if self.done:
            return
        if self.jump and not self._spans_sent and all(part.has_spans for part in self._parts):
            self._spans_sent = True
            self._answer(Reply(self._spans, None, [], [], self._take_failures()))
        if all(part.has_masks for part in self._parts):
            self.done, self._parts, masks = True, [], self._masks
            if self._drafts:
                pairs = zip(masks, self._drafts, strict=True)
                masks = [mask for first, drafted in pairs for mask in (first, *drafted)]
            spans = None if self.jump else self._spans
            self._answer(
                Reply(spans, masks, self._valid, self._steered_positions(), self._take_failures())
            )

    def _steered_positions(self) -> list[int]:
        if not self._steered or not self._drafts:
            return [index for index, _ in self._steered]
        starts = [0, *itertools.accumulate(1 + len(drafted) for drafted in self._drafts)]
        return [starts[index] + nth for index, nth in self._steered]

    def _take_failures(self) -> dict[int, Failure]:
        failures, self._unreported = self._unreported, {}
        return failures


class _Part:
    """One worker's share of a batch. `indexes` maps the job's local indexes to batch indexes."""

    def __init__(
        self, batch: Batch, indexes: list[int], worker: WorkerHandle, job: Job, stall_timeout: float
    ) -> None:
        self.indexes, self.worker, self.job, self.stall_timeout = (
            indexes,
            worker,
            job.id,
            stall_timeout,
        )
        self.has_spans = self.has_masks = False
        self._batch, self._keys = batch, job.edits.sequences

    def use_of(self, key: int) -> GrammarUse | None:
        sequence = key in self._keys and self._batch.held[self.indexes[self._keys.index(key)]]
        return sequence.use if sequence else None

    def on_spans(self, spans: Ahead, failures: dict[int, Failure]) -> None:
        self._record(spans, failures)
        self._batch._advance()

    def on_masks(self, reply: Masks, numbered: list[bytes]) -> None:
        self._record(reply.spans, reply.failures)
        batch = self._batch
        for index, code in zip(self.indexes, reply.codes, strict=True):
            batch._masks[index] = code if code < 0 else numbered[code]
        for index, (codes, valid) in zip(self.indexes, reply.drafts, strict=False):
            batch._drafts[index] = [code if code < 0 else numbered[code] for code in codes]
            batch._valid[index] = valid
        batch._steered += [(self.indexes[local], nth) for local, nth in reply.steered]
        self.has_masks = True
        batch._advance()

    def on_lost(self, culprit: int, failure: Failure) -> None:
        for index, key in zip(self.indexes, self._keys, strict=True):
            self._batch.fail(index, failure if key == culprit else LOST)
        self.has_spans = self.has_masks = True
        self._batch._advance()

    def _record(self, spans: Ahead | None, failures: dict[int, Failure]) -> None:
        if spans is not None:
            for index, span in zip(self.indexes, spans.spans, strict=True):
                self._batch._spans.spans[index] = span
            for local, guess in spans.guesses.items():
                self._batch._spans.guesses[self.indexes[local]] = guess
        for local, failure in failures.items():
            self._batch.fail(self.indexes[local], failure)
        self.has_spans = True
