"""What the client counts. A dead daemon reports nothing, so the engine has to.

Counting is an addition to a dict. A thread passes the counts on to Prometheus.
"""

from __future__ import annotations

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


METRICS = {
    "steps": _Metric("Steps sent."),
    "wait_seconds": _Metric("Time spent waiting for the daemon.", "for"),
    "span_tokens": _Metric("Forced tokens appended without a forward pass."),
    "failures": _Metric("Sequences that failed.", "cause"),
    "refusals": _Metric("Grammars that were refused."),
    "disconnects": _Metric("Connections lost to a dead or frozen daemon."),
    "replays": _Metric("Sequences sent again from their logs."),
    "unavailable": _Metric("Requests turned away while no daemon answered."),
    "fallbacks": _Metric("Requests left to the engine's own backend while no daemon answered."),
    "shadowed": _Metric("Requests checked in shadow.", "verdict"),
}

# By "name" or "name:label value". Threads may rarely lose an increment, which a lock would cost.
counts: Counter[str] = Counter()
Sink = Callable[[Mapping[str, float]], None]

_sinks: list[Sink] = []
_starting = threading.Lock()


def count(key: str, amount: float = 1) -> None:
    counts[key] += amount  # type: ignore[assignment]


def publish(sink: Sink) -> None:
    """From now on, `sink` gets what was added each second. The first one given stays."""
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

    return {
        name: prometheus_client.Counter(f"maskd_client_{name}", text, [label] if label else [])
        for name, (text, label) in METRICS.items()
    }


def _flush() -> None:
    sent: Counter[str] = Counter()
    _sinks[0]({name: 0 for name, metric in METRICS.items() if not metric.label})
    while True:
        time.sleep(FLUSH_SECONDS)
        now = Counter(dict(counts))
        if added := now - sent:
            _sinks[0](added)
            sent += added
