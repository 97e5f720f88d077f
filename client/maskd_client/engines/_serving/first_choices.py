"""How often a mask overrules the model's first choice, measured on a sample of passes.

The comparison runs on the logits' device. Its result is copied back without a wait, and is read
at a later pass, once it has arrived.
"""

from __future__ import annotations

import contextlib
import math
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from maskd_client import _metrics
from maskd_client._transport.connection import logger
from maskd_client._wire.layout import ROOT

_Request = TypeVar("_Request")

_REQUESTS = 4
_GAP_SECONDS = 0.05
# Sampling takes at most this share of the host's time.
_SHARE = 0.01


class Position(NamedTuple):
    schema: str
    logits_row: int
    # After a draft token: the index of the position before it, and that token if the host knows it.
    parent: int = ROOT
    token: int | None = None


class Chooser:
    """Picks a few requests from some passes, and none from the rest."""

    def __init__(self) -> None:
        # An engine may seed the global generator.
        self._random, self._due = random.Random(), 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def among(self, requests: Sequence[_Request]) -> list[_Request]:
        self._due = time.monotonic() + _GAP_SECONDS
        return self._random.sample(requests, min(_REQUESTS, len(requests)))


class _Sample(NamedTuple):
    positions: list[Position]
    # A row for each position, as `_count` reads it.
    table: Any
    arrived: Any


class Watcher:
    def __init__(self) -> None:
        self._in_flight: _Sample | None = None
        self._due = 0.0

    def is_due(self) -> bool:
        """Call it at each pass, since it also counts the last sample."""
        sample = self._in_flight
        if sample is not None and (sample.arrived is None or sample.arrived.query()):
            self._in_flight = None
            _count(sample)
        return self._in_flight is None and time.monotonic() >= self._due

    @contextlib.contextmanager
    def watch(self, logits: Any, positions: list[Position], inputs: Any = None) -> Iterator[None]:
        """Mask the logits inside the block. `inputs` holds the token before each logits row."""
        before, spent = None, -time.monotonic()
        with self._never_failing():
            before = _choices(logits, positions)
        spent += time.monotonic()
        yield
        if before is not None:
            with self._never_failing():
                spent -= time.monotonic()
                self._send(positions, [*before, *_choices(logits, positions)], inputs)
                now = time.monotonic()
                # The first sample also loads its kernels.
                self._due = now + min(1.0, (spent + now) / _SHARE)
                self.is_due()

    def _send(self, positions: list[Position], columns: list[Any], inputs: Any) -> None:
        import torch

        if inputs is not None:
            columns.append(torch.stack([inputs[each.logits_row] for each in positions]).long())
        table, arrived = torch.stack(columns, 1), None
        if not table.is_cpu:
            table, arrived = table.to("cpu", non_blocking=True), torch.Event(device=table.device)
            arrived.record()
        self._in_flight = _Sample(positions, table, arrived)

    @contextlib.contextmanager
    def _never_failing(self) -> Iterator[None]:
        """A metric must not end the engine, on a device that lacks one of these operations."""
        try:
            yield
        except Exception as error:
            self._due = math.inf
            logger.warning("maskd stops counting overruled steps: %r", error)


def _choices(logits: Any, positions: list[Position]) -> list[Any]:
    """The best token of each position, and how many tokens it allows."""
    import torch

    # Indexing by a list would copy it to the device, and wait for that.
    rows = torch.stack([logits[each.logits_row] for each in positions])
    return [rows.argmax(1), (rows > -math.inf).sum(1)]


def _count(sample: _Sample) -> None:
    # By position: the token that follows it, if the model would have come there.
    taken: list[int | None] = []
    for position, row in zip(sample.positions, sample.table.tolist(), strict=True):
        first, possible, kept, allowed, *given = row
        token = given[0] if given else position.token
        is_reached = position.parent == ROOT or taken[position.parent] == token
        taken.append(kept if is_reached else None)
        # A position with no mask, as in reasoning, says nothing about the constraint.
        if is_reached and allowed < possible:
            labels = {"schema": position.schema, "mask": "forced" if allowed == 1 else "open"}
            _metrics.count(_metrics.key("sampled_steps", **labels))
            _metrics.count(_metrics.key("overruled_steps", **labels), first != kept)
