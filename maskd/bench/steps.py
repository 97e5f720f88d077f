"""What a decode step costs the engine's process: CPU time, and the waits around its forward pass.

Applying masks to logits is left out on every side.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from maskd.bench import replay
from maskd_client import _metrics

FORWARD_SECONDS = 0.005

_ROUNDS = 5


def measure(workload: replay.Workload, batch: int, steps: int) -> dict[str, Any]:
    """Rounds alternate between the sides, so that noise falls on all.

    A peer's CPU time is taken without a thread, and its wait with one that overlaps the pass.
    """
    before = _metrics.counts.copy()
    with ThreadPoolExecutor(1) as thread:
        jumping = workload.maskd(batch, jump=True)
        ours: dict[str, replay.Engine] = {"maskd": workload.maskd(batch), "maskd_jump": jumping}
        in_line = ours | {name: workload.peer(name, batch) for name in workload.peers}
        overlapped = ours | {name: workload.peer(name, batch, thread) for name in workload.peers}
        per_round = max(1, steps // _ROUNDS)
        for engine in {*in_line.values(), *overlapped.values()}:
            replay.run(engine, per_round)
        cpu: dict[str, list[float]] = {name: [] for name in in_line}
        waits: dict[str, list[float]] = {name: [] for name in [*overlapped, "spans"]}
        for _ in range(_ROUNDS):
            for name in workload.peers:
                cpu[name].append(statistics.mean(_step(in_line[name])[0] for _ in range(per_round)))
            for name, engine in overlapped.items():
                spent = 0.0
                for _ in range(per_round):
                    seconds, waited = _step(engine)
                    spent += seconds
                    waits[name].append(waited)
                    if engine is jumping:
                        waits["spans"].append(jumping.waited_for_spans)
                if name in ours:
                    cpu[name].append(spent / per_round)
    cpu_ms = {name: 1000 * statistics.median(times) for name, times in cpu.items()}
    fastest = min(workload.peers, key=cpu_ms.__getitem__)
    counts = _metrics.counts - before
    hits, misses = counts["state_cache_hits"], counts["state_cache_misses"]
    return {
        "batch": batch,
        "hit_share": hits / (hits + misses),
        "cpu_ms": cpu_ms,
        "fastest_peer": fastest,
        "cpu_ratio": cpu_ms["maskd"] / cpu_ms[fastest],
        "wait_ms": {
            name: {"median": 1000 * np.median(times), "p99": 1000 * np.percentile(times, 99)}
            for name, times in waits.items()
        },
    }


def _step(engine: replay.Engine) -> tuple[float, float]:
    """CPU time, and the wait after the forward pass."""
    # Process time covers every thread, gRPC's included.
    cpu, own = time.process_time(), time.thread_time
    wait = engine.begin()
    asleep = own()
    time.sleep(FORWARD_SECONDS)
    cpu += own() - asleep
    began = time.perf_counter()
    wait()
    waited = time.perf_counter() - began
    engine.sample()
    return time.process_time() - cpu, waited
