"""A step: the spans and masks of one batch."""

from __future__ import annotations

import operator
from collections.abc import Generator, Iterable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from maskd_client._api.drafts import read_draft
from maskd_client._api.sequence import Sequence
from maskd_client._errors import UsageError
from maskd_client._masks.mask import (
    Mask,
    all_tokens,
    apply_on_host,
    as_matrix,
    check_width,
    is_on_host,
    read_logits_rows,
    stop_only,
    to_bitmask,
)
from maskd_client._masks.pressure import Pressure, measure
from maskd_client._step import awaiting
from maskd_client._step.exchange import NO_CAP, Exchange
from maskd_client._step.lookup import Lookup
from maskd_client._step.session import Session
from maskd_client._step.token_log import TokenLog, Tree
from maskd_client._wire.layout import INVALID_TOKEN

MaxSpan = int | Iterable[int | None] | None


class Step:
    """Made by `Client.step`. It has one position per sequence, and one per draft token.

    It lives until `release()`, or until each of its sequences has stepped again or
    closed; later use raises UsageError. Nothing here raises because a sequence failed:
    that sets the sequence's `error`, and its positions allow only stop tokens.
    """

    def __init__(
        self,
        session: Session,
        seqs: Iterable[Sequence | None],
        jump: bool,
        max_span: MaxSpan,
        drafts: Iterable[Any] | None,
        skip_slow: bool = False,
    ) -> None:
        # Holding the sequences keeps garbage collection from closing them during the step.
        self._seqs = list(seqs)
        logs = self._logs = check_sequences(self._seqs, session)
        self._session, self._width = session, session.width
        caps = _read_caps(max_span, len(logs))
        trees = self._drafts = _read_drafts(drafts, len(logs), jump, session.width)
        self._released = False
        self._masks: list[Mask] | None = None
        # Logs refer to this object instead of the step, which would make a reference cycle.
        self._identity = object()
        self._lookup = Lookup(session.cache, logs, self._identity, jump, caps, trees)
        self._exchange: Exchange | None = None
        self._skipped: list[int] = []
        if skip_slow and self._lookup.missed:
            self._skipped = self._lookup.leave_out_slow(logs)
        if missed := self._lookup.missed:
            self._exchange = Exchange(
                session.dispatcher,
                cast("list[TokenLog]", [logs[index] for index in missed]),
                jump,
                caps and [caps[index] for index in missed],
                trees and [trees[index] for index in missed],
                skip_slow,
            )

    def __await__(self) -> Generator[Any, None, Step]:
        """As `wait`, but lets the event loop run meanwhile. The result is the step itself."""
        self._check_alive()
        if self._exchange is not None:
            yield from awaiting.masks(self._session.dispatcher, self._exchange).__await__()
        self.wait()
        return self

    def ready(self) -> bool:
        """Whether the masks have arrived, so that nothing here would wait."""
        if self._exchange is None:
            return True
        if not self._exchange.has_masks:
            self._session.dispatcher.poll()
        return self._exchange.has_masks

    def skipped(self) -> list[int]:
        """The batch indexes of the sequences that `skip_slow` left out. Waits for the masks.

        Those sequences have not failed, but have no mask: their positions allow only stop tokens.
        Sample nothing for them. Give them a step of their own, and poll it with `ready`.
        """
        self.wait()
        if self._exchange is None or not self._exchange.skipped:
            return self._skipped.copy()
        return sorted(
            self._skipped
            + [self._lookup.missed[sent_index] for sent_index in self._exchange.skipped]
        )

    def forced(self) -> list[list[int]]:
        """The forced tokens of each sequence. Waits for the spans only."""
        spans: list[list[int]] = [[] for _ in self._logs]
        for index, span in self._spans().items():
            spans[index] += span
        return spans

    def wait(self) -> None:
        """Waits for the masks."""
        self._check_alive()
        self._lookup.log_spans()
        if self._exchange is not None:
            self._exchange.wait_masks()

    def valid(self) -> list[int]:
        """How many leading draft tokens of each sequence its masks allow."""
        self.wait()
        valid = [0] * len(self._logs)
        for index, (_, count) in self._drafted().items():
            valid[index] = count
        for index, draft in enumerate(self._drafts or ()):
            if self._logs[index] is None:
                valid[index] = [*draft.tokens, INVALID_TOKEN].index(INVALID_TOKEN)
        return valid

    def apply(
        self, logits: Any, rows: Iterable[int] | None = None, vocab_start: int | None = None
    ) -> None:
        """Sets the logits of disallowed tokens to -inf, in place; torch or numpy.

        `rows` gives the logits row of each position; other rows are left alone. The
        logits must be as wide as the connection's `vocab_size`, unless `vocab_start`
        says that they are a shard beginning at that token (0 for the first shard).
        On a GPU this only queues work on the current stream.
        """
        masks, logits = self._position_masks(), as_matrix(logits)
        check_width(logits.shape[1], self._width, vocab_start)
        logits_rows = read_logits_rows(rows, len(masks), len(logits))
        if is_on_host(logits):
            apply_on_host(logits, logits_rows, masks, vocab_start or 0)
        else:
            self._apply_on_device(logits, logits_rows, masks, vocab_start or 0)

    def pressure(self, logits: Any, rows: Iterable[int] | None = None) -> list[Pressure]:
        """How much probability `apply` would remove at each position. Computed on the CPU."""
        masks, logits = self._position_masks(), as_matrix(logits)
        check_width(logits.shape[1], self._width, None)
        logits_rows = read_logits_rows(rows, len(masks), len(logits))
        return [
            measure(logits[logits_row], mask.unpack())
            for logits_row, mask in zip(logits_rows, masks, strict=True)
        ]

    def bitmask(self) -> NDArray[np.int32]:
        """One row per position; token t is bit t % 32 of word t // 32, as in xgrammar."""
        return to_bitmask(self._position_masks(), self._width)

    def release(self) -> None:
        """Frees the step's masks now. Later use raises UsageError."""
        self._released = True
        self._masks = None
        if self._exchange is not None:
            self._exchange.leases = []

    def _apply_on_device(
        self, logits: Any, logits_rows: Iterable[int], masks: list[Mask], start: int
    ) -> None:
        table = self._session.dispatcher.table.on_device(logits.device, len(logits))
        with table.lock:
            table.load(logits_rows, masks, self._leases())
            table.apply(logits, start)

    def _leases(self) -> list[object]:
        return [] if self._exchange is None else self._exchange.leases

    def _check_alive(self) -> None:
        if self._released:
            raise UsageError("the step was released")
        for log in self._logs:
            if log is not None and log.last_step is self._identity:
                return
        if any(self._logs):
            raise UsageError("the step is over: each of its sequences has stepped again or closed")

    def _spans(self) -> dict[int, list[int]]:
        """The forced spans by batch index. An empty span may be left out."""
        self._check_alive()
        self._lookup.log_spans()
        if self._exchange is None:
            return self._lookup.spans
        self._exchange.wait_spans()
        sent = zip(self._lookup.missed, self._exchange.spans, strict=True)
        return {index: span for index, span in sent if span} | self._lookup.spans

    def _drafted(self) -> dict[int, tuple[list[Mask | None], int]]:
        """By batch index: the mask after each draft token, and how many tokens are valid."""
        if (exchange := self._exchange) is None:
            return self._lookup.drafted
        return self._lookup.drafted | {
            self._lookup.missed[sent_index]: (masks, exchange.valid[sent_index])
            for sent_index, masks in exchange.draft_masks.items()
        }

    def _position_masks(self) -> list[Mask]:
        self.wait()
        if self._masks is None:
            masks = self._lookup.masks
            if self._exchange is not None:
                for index, mask in zip(self._lookup.missed, self._exchange.masks, strict=True):
                    masks[index] = mask
            is_whole = not self._drafts and all(masks)
            self._masks = cast("list[Mask]", masks) if is_whole else self._every_position(masks)
        return self._masks

    def _every_position(self, first_masks: list[Mask | None]) -> list[Mask]:
        masks: list[Mask] = []
        drafted, width = self._drafted(), self._width
        for index, (log, first) in enumerate(zip(self._logs, first_masks, strict=True)):
            count = len(self._drafts[index].tokens) if self._drafts else 0
            if first is not None and not count:
                masks.append(first)
                continue
            later = drafted[index][0] if index in drafted else [None] * count
            default = stop_only(log.settings.key.stop_tokens, width) if log else all_tokens(width)
            masks += [mask or default for mask in (first, *later)]
        return masks


def check_sequences(
    batch: list[Sequence | None], session: Session, waits: bool = True
) -> list[TokenLog | None]:
    """Returns the sequences' logs. With `waits`, first waits for their pending steps."""
    logs: list[TokenLog | None] = []
    for seq in batch:
        if type(seq) is not Sequence:
            if seq is not None:
                raise UsageError(f"step takes sequences or None, not {type(seq).__name__}")
            logs.append(None)
            continue
        log = seq._log
        if log.session is not session:
            raise UsageError("unknown sequence: it belongs to another client")
        if log.state is None:
            if log.closed:
                raise UsageError("unknown sequence: it is closed")
            if log.pending is not None and waits:
                log.pending()
        logs.append(log)
    distinct = set(logs)
    if len(distinct) < len(logs) and len(distinct - {None}) < len(logs) - logs.count(None):
        raise UsageError("a sequence appears twice in the step")
    return logs


def _read_caps(max_span: MaxSpan, count: int) -> list[int] | None:
    if max_span is None:
        return None
    given = list(max_span) if isinstance(max_span, Iterable) else [max_span] * count
    caps = [NO_CAP if cap is None else min(operator.index(cap), NO_CAP) for cap in given]
    if len(caps) != count:
        raise UsageError(f"max_span has {len(caps)} entries for {count} sequences")
    if any(cap < 0 for cap in caps):
        raise UsageError("max_span cannot be negative")
    return caps


def _read_drafts(
    drafts: Iterable[Any] | None, count: int, jump: bool, width: int
) -> list[Tree] | None:
    if drafts is None:
        return None
    if jump:
        raise UsageError("drafts cannot be combined with jump")
    trees = [read_draft(draft, width) for draft in drafts]
    if len(trees) != count:
        raise UsageError(f"drafts has {len(trees)} entries for {count} sequences")
    return trees
