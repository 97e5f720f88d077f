"""The client's metrics. The engine exports them, since a dead daemon reports nothing.

A count is only an addition to a dict. A background thread passes the counts to Prometheus.
"""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

FLUSH_SECONDS = 1.0


class _Metric(NamedTuple):
    help: str
    label: str = ""
    is_gauge: bool = False


METRICS = {
    "steps": _Metric("Steps sent to the daemon."),
    "state_cache_hits": _Metric("Per-sequence steps that the state cache answered."),
    "state_cache_misses": _Metric("Per-sequence steps that were sent to the daemon."),
    "state_cache_bytes": _Metric("Memory that the state cache takes.", is_gauge=True),
    "wait_seconds": _Metric("Time spent waiting for the daemon.", "for"),
    "span_tokens": _Metric("Forced tokens appended without a forward pass."),
    "draft_tokens_proposed": _Metric("Draft tokens proposed to sequences that then advanced."),
    "draft_tokens_accepted": _Metric("Proposed draft tokens that were accepted."),
    "failures": _Metric("Sequences that failed.", "cause"),
    "refusals": _Metric("Grammars that were refused."),
    "disconnects": _Metric("Connections lost to a dead or frozen daemon."),
    "replays": _Metric("Sequences sent again from their logs."),
    "slow_requests": _Metric("Requests that left the batch because their grammar is slow."),
    "unavailable": _Metric("Requests turned away while no daemon answered."),
    "fallbacks": _Metric("Requests left to the engine's own backend while no daemon answered."),
    "unconstrained": _Metric("Requests whose calls or format maskd could not enforce.", "cause"),
    "shadowed": _Metric("Requests checked in shadow mode.", "verdict"),
}

# Keyed by "name" or "name:label value". Unlocked for speed, so concurrent threads occasionally lose
# an increment.
counts: Counter[str] = Counter()
Sink = Callable[[Mapping[str, float]], None]

_sinks: list[Sink] = []
_starting = threading.Lock()


def count(key: str, amount: float = 1) -> None:
    counts[key] += amount  # type: ignore[assignment]


def publish(sink: Sink) -> None:
    """Calls `sink` each second with the increments. Only a process's first sink is used."""
    with _starting:
        if not _sinks:
            _sinks.append(sink)
            threading.Thread(target=_flush, name="maskd-metrics", daemon=True).start()


def to_prometheus(added: Mapping[str, float]) -> None:
    for key, amount in added.items():
        name, _, value = key.partition(":")
        counter = _counters()[name]
        (counter.labels(value) if value else counter).inc(amount)


@cache
def _counters() -> dict[str, Any]:
    import prometheus_client

    def make(name: str, metric: _Metric) -> Any:
        name, labels = f"maskd_client_{name}", [metric.label] if metric.label else []
        if metric.is_gauge:
            return prometheus_client.Gauge(name, metric.help, labels, multiprocess_mode="livesum")
        return prometheus_client.Counter(name, metric.help, labels)

    return {name: make(name, metric) for name, metric in METRICS.items()}


def _flush() -> None:
    sent: dict[str, int] = {}
    _sinks[0]({name: 0 for name, metric in METRICS.items() if not metric.label})
    while True:
        time.sleep(FLUSH_SECONDS)
        now = dict(counts)
        if added := {k: now[k] - sent.get(k, 0) for k in now if now[k] != sent.get(k, 0)}:
            _sinks[0](added)
        sent = now


def _reset_after_fork() -> None:
    """A forked child has no flush thread, and must not report its parent's counts again."""
    counts.clear()
    _sinks.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
