"""Refusing a grammar that crashed or stalled a worker, only for the tenant that sent it."""

import logging
import math
import time
from typing import NamedTuple

from maskd.server import metrics, senders
from maskd.server.processes.worker_handle import GrammarUse

logger = logging.getLogger(__name__)


class Record(NamedTuple):
    offences: int
    until: float


class Quarantine:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._records: dict[GrammarUse, Record] = {}

    def add(self, use: GrammarUse) -> None:
        self._records = self.current()
        offences = self._records.get(use, Record(0, 0)).offences
        self._records[use] = Record(offences + 1, time.monotonic() + self._seconds)
        metrics.quarantines.inc()
        logger.warning("quarantined for %g s", self._seconds, extra=senders.about(*use))

    def current(self) -> dict[GrammarUse, Record]:
        now = time.monotonic()
        return {key: record for key, record in self._records.copy().items() if record.until > now}

    def refusal(self, use: GrammarUse, is_running: bool = False) -> str | None:
        """Why the grammar is refused, or None if it is not.

        Running sequences may continue until a second one crashes or stalls a worker.
        """
        record = self._records.get(use)
        left = record.until - time.monotonic() if record else 0
        if record is None or left <= 0 or (is_running and record.offences == 1):
            return None
        return (
            f"the grammar is quarantined for another {math.ceil(left)} s, "
            "because one of its sequences crashed or stalled a worker (--quarantine)"
        )
