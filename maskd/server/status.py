"""A running daemon at a glance."""

from __future__ import annotations

import heapq
import time
from typing import TYPE_CHECKING

from maskd_client._version import __version__
from maskd_client._wire.proto import maskd_pb2 as pb

if TYPE_CHECKING:
    from maskd.server.service import MaskService

_COSTLIEST = 10


def of(service: MaskService, costliest: bool = False) -> pb.StatusResponse:
    """Only reads, and from copies, since the metrics page calls it from its own thread."""
    now, cache = time.monotonic(), service.cache
    pools, sessions = list(service.tokenizers.pools.values()), list(service.sessions)
    status = pb.StatusResponse(
        version=__version__,
        uptime_seconds=now - service.started,
        draining=service.draining,
        connections=len(sessions),
        open_sequences=sum(len(session.sequences.held) for session in sessions),
        tokenizers=len(pools),
        workers=sum(len(pool.workers) for pool in pools),
        queued_compiles=sum(pool.compilers.turns.queued for pool in pools),
        grammars=len(cache.entries),
        cache_bytes=cache.size,
        cache_limit_bytes=service.settings.cache_bytes,
    )
    for grammar_id, record in cache.quarantine.current().items():
        status.quarantined.add(id=grammar_id, seconds_left=record.until - now)
    entries = list(cache.entries.values()) if costliest else []
    for entry in heapq.nlargest(
        _COSTLIEST, entries, key=lambda e: e.compile_seconds + e.step_seconds
    ):
        status.costliest.add(
            id=entry.id,
            backend=entry.compiled.backend,
            bytes=entry.size,
            compile_seconds=entry.compile_seconds,
            step_seconds=entry.step_seconds,
        )
    return status
