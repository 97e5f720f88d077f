"""The daemon's metrics. Only `by_sender` has labels that come from clients, and few of them."""

from collections.abc import Callable

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
    start_http_server,
)
from prometheus_client.metrics import disable_created_metrics

from maskd.grammar.spec import LLGUIDANCE, XGRAMMAR, Problem
from maskd.worker.messages import Fault
from maskd_client._wire.layout import CUDA_IPC, INLINE, SHARED_MEMORY
from maskd_client._wire.proto import maskd_pb2 as pb

_STEP_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5)
_COMPILE_BUCKETS = (0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120)
_LIMITS = (
    "compile-timeout",
    "compile-memory",
    "cache-bytes",
    "max-grammar-bytes",
    "max-nesting",
    "quarantine",
)

registry = CollectorRegistry()
ProcessCollector(registry=registry)
disable_created_metrics()  # type: ignore[no-untyped-call]


def _counter(name: str, text: str) -> Counter:
    return Counter(f"maskd_{name}", text, registry=registry)


def _counters(name: str, text: str, label: str, *values: str) -> dict[str, Counter]:
    """Every series exists from the start, so that the first event shows as an increase."""
    family = Counter(f"maskd_{name}", text, [label], registry=registry)
    return {value: family.labels(value) for value in values}


def _seconds(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
    return Histogram(f"maskd_{name}_seconds", text, labels, registry=registry, buckets=buckets)


step_time = _seconds("step_duration", "Time from a step's arrival to its masks.", _STEP_BUCKETS)
step_queue_time = _seconds(
    "step_queue_duration", "Time that a step waited for a worker.", _STEP_BUCKETS
)
compile_time = _seconds(
    "compile_duration", "Time taken by successful compiles.", _COMPILE_BUCKETS, "backend"
)
compile_queue_time = _seconds(
    "compile_queue_duration", "Time that a compile waited for a compiler process.", _COMPILE_BUCKETS
)
cache = _counters(
    "cache_lookups", "Lookups in the cache of compiled grammars.", "result", "hit", "miss"
)
table = _counters(
    "table_lookups",
    "Mask table lookups, one per distinct mask in a step.",
    "result",
    "hit",
    "miss",
    "overflow",
)
tokens = _counters(
    "tokens",
    "Tokens appended by jump-forward (forced) or by a client (sampled).",
    "kind",
    "forced",
    "sampled",
)
mask_bytes = _counters(
    "mask_bytes",
    "Bytes of new masks sent to clients.",
    "transport",
    CUDA_IPC,
    SHARED_MEMORY,
    INLINE,
)
refusals = _counters(
    "refusals",
    "Grammars refused.",
    "cause",
    "invalid",
    "keyword",
    *(n.replace("-", "_") for n in _LIMITS),
)
failures = _counters(
    "sequence_failures", "Sequences failed or lost.", "cause", *(f.name.lower() for f in Fault)
)
rejections = _counters(
    "rejected_calls",
    "gRPC calls rejected, by status code.",
    "code",
    "invalid_argument",
    "resource_exhausted",
    "unauthenticated",
)
worker_restarts = _counter("worker_restarts", "Workers that ended and were replaced.")
set_aside = _counter(
    "grammars_set_aside", "Grammars moved to a separate worker because their steps were slow."
)
quarantines = _counter("quarantines", "Times that a grammar was put in quarantine.")
replays = _counter("replays", "Sequences that a client sent again from its log.")
by_sender = Counter(
    "maskd_tenant_events",
    "Compile calls, refusals and failed sequences, by tenant and by the schema's name.",
    ["tenant", "schema", "event"],
    registry=registry,
)

for _backend in (LLGUIDANCE, XGRAMMAR):
    compile_time.labels(_backend)

_GAUGES = {
    "connections": "Connected clients.",
    "open_sequences": "Sequences that workers hold.",
    "workers": "Worker processes.",
    "queued_compiles": "Compiles that wait for a compiler.",
    "cache_bytes": "Bytes of compiled grammars in the cache.",
    "cache_limit_bytes": "The limit on the cache of compiled grammars (--cache-bytes).",
}


def refusal_cause(problem: Problem) -> str:
    if problem.keyword:
        return "keyword"
    return problem.cause.replace("-", "_") if problem.cause in _LIMITS else "invalid"


def serve(host: str, port: int, status: Callable[[], pb.StatusResponse]) -> int:
    """Returns the port. `status` is called on another thread. Raises OSError."""
    for name, text in _GAUGES.items():
        gauge = Gauge(f"maskd_{name}", text, registry=registry)
        gauge.set_function(lambda name=name: getattr(status(), name))  # type: ignore[misc]
    quarantined = Gauge("maskd_quarantined_grammars", "Grammars in quarantine.", registry=registry)
    quarantined.set_function(lambda: len(status().quarantined))
    Info("maskd_build", "The daemon's version.", registry=registry).info(
        {"version": status().version}
    )
    return start_http_server(port, host, registry)[0].server_port
