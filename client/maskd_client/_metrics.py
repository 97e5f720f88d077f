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

from maskd_client._wire.labels import MAX_SCHEMAS, MAX_TENANTS, Labels

FLUSH_SECONDS = 1.0


class _Metric(NamedTuple):
    help: str
    # Separated by spaces.
    labels: str = ""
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
    "requests": _Metric("Constrained requests that the engine took.", "tenant schema"),
    "request_errors": _Metric("Requests that maskd refused or failed.", "tenant schema status"),
    "output_tokens": _Metric("Output tokens of constrained requests that have ended.", "schema"),
    "passes_saved": _Metric("Those tokens that took no forward pass of their own.", "schema"),
    "sampled_steps": _Metric("Steps whose first choice was compared with the mask.", "schema mask"),
    "overruled_steps": _Metric("Sampled steps whose first choice was masked.", "schema mask"),
    "shadowed": _Metric("Requests judged in shadow mode.", "verdict reason schema"),
    "shadow_tokens": _Metric("Output tokens that shadow mode found allowed.", "schema"),
    "shadow_passes_saved": _Metric("Those tokens that would have taken no pass.", "schema"),
}
# In shadow mode the others would report what happened to no request, such as a refusal.
_IN_SHADOW = ("shadow", "state_cache", "disconnects", "unconstrained")
_BETWEEN = "\n"

# Keyed by "name", or by "name:" and its labels' values. Unlocked for speed, so concurrent threads
# occasionally lose an increment.
counts: Counter[str] = Counter()
Sink = Callable[[Mapping[str, float]], None]

_sinks: list[Sink] = []
_starting = threading.Lock()
_names = {"tenant": Labels(MAX_TENANTS), "schema": Labels(MAX_SCHEMAS)}
is_shadow = False


def count(key: str, amount: float = 1) -> None:
    counts[key] += amount  # type: ignore[assignment]


def key(name: str, **labels: str) -> str:
    """The key of one series. A tenant and a schema are users' text, and are made fit for it."""
    values = (
        _names[label].of(labels[label]) if label in _names else labels[label]
        for label in METRICS[name].labels.split()
    )
    return f"{name}:{_BETWEEN.join(values)}"


def publish(sink: Sink) -> None:
    """Calls `sink` each second with the increments. Only a process's first sink is used."""
    with _starting:
        if not _sinks:
            _sinks.append(sink)
            threading.Thread(target=_flush, name="maskd-metrics", daemon=True).start()


def to_prometheus(added: Mapping[str, float]) -> None:
    for series, amount in added.items():
        name, has_labels, values = series.partition(":")
        counter = _counters()[name]
        (counter.labels(*values.split(_BETWEEN)) if has_labels else counter).inc(amount)


@cache
def _counters() -> dict[str, Any]:
    import prometheus_client

    def make(name: str, metric: _Metric) -> Any:
        name, labels = f"maskd_client_{name}", metric.labels.split()
        if metric.is_gauge:
            return prometheus_client.Gauge(name, metric.help, labels, multiprocess_mode="livesum")
        return prometheus_client.Counter(name, metric.help, labels)

    return {name: make(name, metric) for name, metric in METRICS.items()}


def _flush() -> None:
    sent: dict[str, int] = {}
    _sinks[0]({name: 0 for name, metric in METRICS.items() if not metric.labels})
    while True:
        time.sleep(FLUSH_SECONDS)
        now = {k: n for k, n in dict(counts).items() if not is_shadow or k.startswith(_IN_SHADOW)}
        if added := {k: now[k] - sent.get(k, 0) for k in now if now[k] != sent.get(k)}:
            _sinks[0](added)
        sent |= now


def _reset_after_fork() -> None:
    """A forked child has no flush thread, and must not report its parent's counts again."""
    counts.clear()
    _sinks.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
