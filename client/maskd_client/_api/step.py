"""A step: the spans and masks of one batch."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from maskd_client._api.drafts import read_draft
from maskd_client._api.sequence import Sequence
from maskd_client._errors import UsageError
from maskd_client._masks.mask import (
    Mask,
    anything,
    apply_on_host,
    as_matrix,
    check_width,
    is_on_host,
    stop_only,
    target_rows,
    to_bitmask,
)
from maskd_client._masks.pressure import Pressure, measure
from maskd_client._transport.dispatcher import Dispatcher
from maskd_client._transport.exchange import NO_CAP, Exchange
from maskd_client._transport.log import Tree

MaxSpan = int | Iterable[int | None] | None


class Step:
    """Made by `Client.step`. It has one position per sequence, and one per draft token.

    It lives until `release()`, or until each of its sequences has stepped again or
    closed; later use raises UsageError. Nothing here raises because a sequence failed:
    that sets the sequence's `error`, and its positions allow only stop tokens.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        seqs: Iterable[Sequence | None],
        jump: bool,
        max_span: MaxSpan,
        drafts: Iterable[Any] | None,
    ) -> None:
        self._seqs = list(seqs)
        self._dispatcher, self._width = dispatcher, dispatcher.width
        self._constrained, live = _check_sequences(self._seqs, dispatcher)
        caps = _read_caps(max_span, len(self._seqs))
        self._drafts = _read_drafts(drafts, len(self._seqs), jump, dispatcher.width)
        self._released = False
        self._masks: list[Mask] | None = None
        # Sequences point at this token and not at the step, which would be a cycle.
        life = self._life = object()
        for seq in self._constrained:
            seq._last_step = life
        self._rows: Collection[int] = range(len(live))
        if len(live) < len(self._seqs):
            is_live = set(live)
            self._rows = [row for row, seq in enumerate(self._seqs) if seq in is_live]
        self._exchange = Exchange(
            dispatcher,
            [seq._log for seq in live],
            jump,
            caps and [caps[row] for row in self._rows],
            self._drafts and [self._drafts[row] for row in self._rows],
        )

    def forced(self) -> list[list[int]]:
        """The forced tokens of each sequence. Waits for the spans only."""
        self._check_alive()
        self._exchange.wait_spans()
        spans: list[list[int]] = [[] for _ in self._seqs]
        for row, span in zip(self._rows, self._exchange.spans, strict=True):
            if span:
                spans[row] += span
        return spans

    def wait(self) -> None:
        """Waits for the masks."""
        self._check_alive()
        self._exchange.wait_masks()

    def valid(self) -> list[int]:
        """How many leading draft tokens of each sequence its masks allow."""
        self.wait()
        valid = [0] * len(self._seqs)
        for row, count in zip(self._rows, self._exchange.valid, strict=True):
            valid[row] = count
        for row, draft in enumerate(self._drafts or ()):
            if self._seqs[row] is None:
                valid[row] = [*draft.tokens, -1].index(-1)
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
        targets = target_rows(rows, len(masks), len(logits))
        if is_on_host(logits):
            apply_on_host(logits, targets, masks, vocab_start or 0)
        else:
            self._apply_on_device(logits, targets, masks, vocab_start or 0)

    def pressure(self, logits: Any, rows: Iterable[int] | None = None) -> list[Pressure]:
        """What `apply` would take from these logits, per position. It reads them on the CPU."""
        masks, logits = self._position_masks(), as_matrix(logits)
        check_width(logits.shape[1], self._width, None)
        targets = target_rows(rows, len(masks), len(logits))
        return [measure(logits[n], mask.unpack()) for n, mask in zip(targets, masks, strict=True)]

    def bitmask(self) -> NDArray[np.int32]:
        """One row per position; token t is bit t % 32 of word t // 32, as in xgrammar."""
        return to_bitmask(self._position_masks(), self._width)

    def release(self) -> None:
        """Ends the step's life now."""
        self._released = True
        self._masks = None
        self._exchange.leases = []

    def _apply_on_device(
        self, logits: Any, targets: Iterable[int], masks: list[Mask], start: int
    ) -> None:
        table = self._dispatcher.table.on_device(logits.device, len(logits))
        with table.lock:
            table.load(targets, masks, self._leases())
            table.apply(logits, start)

    def _leases(self) -> list[object]:
        return self._exchange.leases

    def _check_alive(self) -> None:
        if self._released:
            raise UsageError("the step was released")
        for seq in self._constrained:
            if seq._last_step is self._life:
                return
        if self._constrained:
            raise UsageError("the step is over: each of its sequences has stepped again or closed")

    def _position_masks(self) -> list[Mask]:
        self.wait()
        exchange = self._exchange
        plain = not self._drafts and len(self._rows) == len(self._seqs)
        if self._masks is None and plain and None not in exchange.masks:
            self._masks = cast("list[Mask]", exchange.masks)
        if self._masks is None:
            places = {row: place for place, row in enumerate(self._rows)}
            masks: list[Mask] = []
            for row, seq in enumerate(self._seqs):
                drafted = len(self._drafts[row].tokens) if self._drafts else 0
                answer: list[Mask | None] = [None] * (1 + drafted)
                if (place := places.get(row)) is not None:
                    answer = [exchange.masks[place], *exchange.draft_masks.get(place, answer[1:])]
                otherwise = (
                    stop_only(seq._log.terms.stop_tokens, self._width)
                    if seq
                    else anything(self._width)
                )
                masks += [mask or otherwise for mask in answer]
            self._masks = masks
        return self._masks


def _check_sequences(
    batch: list[Sequence | None], dispatcher: Dispatcher
) -> tuple[list[Sequence], list[Sequence]]:
    """The constrained ones, and of those the unfinished ones, which alone concern the daemon."""
    seqs: list[Sequence] = []
    live: list[Sequence] = []
    for seq in batch:
        if type(seq) is not Sequence:
            if seq is None:
                continue
            raise UsageError(f"step takes sequences or None, not {type(seq).__name__}")
        if seq._log.dispatcher is not dispatcher:
            raise UsageError("unknown sequence: it belongs to another client")
        if seq._log.closed:
            raise UsageError("unknown sequence: it is closed")
        if seq._log.pending is not None:
            seq._log.pending()
        seqs.append(seq)
        if not seq._log.stopped and seq._log.error is None:
            live.append(seq)
    if len(set(seqs)) != len(seqs):
        raise UsageError("a sequence appears twice in the step")
    return seqs, live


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
