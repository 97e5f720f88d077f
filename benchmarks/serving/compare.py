"""The part that runs in vLLM's environment. The sides take turns, with the same requests."""

import argparse
import itertools
import math
import os
import pickle
import random
import statistics
import types
from collections.abc import Iterator
from pathlib import Path

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "CRITICAL",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
}
import triton.backends

# With an active Triton, vLLM takes the runner and the scheduler paths that it has for GPUs.
_driver = types.SimpleNamespace(is_active=lambda: True)
triton.backends.backends["cpu"] = types.SimpleNamespace(driver=_driver, compiler=None)

from benchmarks.serving.engine import Engine, Figures, Request, save_model  # noqa: E402

_WARM_DOCUMENTS = 10
_STOCK = ("xgrammar", "llguidance")

Sides = dict[str, tuple[Engine, str | None]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.serving")
    add = parser.add_argument
    add("folder", type=Path)
    add("--loads", type=int, nargs="+", default=[1, 16, 64, 256], help="requests in flight")
    add("--seconds", type=float, default=3, help="for each side, load and round")
    add("--rounds", type=int, default=3, help="with regular schemas")
    args = parser.parse_args()
    traffic = pickle.loads((args.folder / "traffic.pickle").read_bytes())
    save_model(model := str(args.folder))
    stock, ours = Engine(model), Engine(model, "maskd_client.engines.vllm.Scheduler")
    sides: Sides = {
        "unconstrained": (stock, None),
        "xgrammar": (stock, "xgrammar"),
        "llguidance": (stock, "guidance"),
        "maskd": (ours, "xgrammar"),
    }
    regular, new = traffic["regular"], traffic["new"]
    warm = [Request(s, documents[n]) for n in range(_WARM_DOCUMENTS) for s, documents in regular]
    for engine, backend in sides.values():
        engine.serve(iter(warm), backend, 16, math.inf)
    unseen = [Request(s, each) for s, documents in regular for each in documents[_WARM_DOCUMENTS:]]
    random.Random(0).shuffle(unseen)
    print(f"\n{len(regular)} schemas, after {_WARM_DOCUMENTS} documents of each")
    speeds = _compare(sides, unseen, args.loads, args.rounds, args.seconds)
    (args.folder / "speeds.pickle").write_bytes(pickle.dumps(speeds))
    print("\nEvery schema new")
    _compare(sides, [Request(s, document) for s, [document] in new], args.loads, 1, args.seconds)
    failed = (f"{name} {engine.failures[backend]}" for name, (engine, backend) in sides.items())
    print("\nRequests that failed:", ", ".join(failed), flush=True)
    # Two engines cannot both take down the process group that they share.
    os._exit(bool(ours.failures))


def _compare(
    sides: Sides, requests: list[Request], loads: list[int], rounds: int, seconds: float
) -> dict[int, dict[str, float]]:
    """Returns each side's tokens per second, by load. No side gets a request twice."""
    columns = ["requests", *sides, "/ stock", "/ unconstrained", "tokens a pass", "device busy"]
    print("Output tokens per second, and maskd's ratios", "  ".join(columns), sep="\n")
    used, by_load = 0, {}
    for load in loads:
        runs: dict[str, list[Figures]] = {name: [] for name in sides}
        for _ in range(rounds):
            ends = []
            for name, (engine, backend) in sides.items():
                positions = itertools.count(used)
                runs[name].append(engine.serve(_at(requests, positions), backend, load, seconds))
                if backend is not None:
                    ends.append(next(positions))
            used = max(ends)
        means = {
            name: Figures(*map(statistics.mean, zip(*figures, strict=True)))
            for name, figures in runs.items()
        }
        speeds = by_load[load] = {
            name: figures.tokens_per_second for name, figures in means.items()
        }
        cells = [
            str(load),
            *(f"{speed:.0f}" for speed in speeds.values()),
            f"{speeds['maskd'] / max(speeds[name] for name in _STOCK):.2f}",
            f"{speeds['maskd'] / speeds['unconstrained']:.2f}",
            f"{means['maskd'].tokens_per_pass:.2f}",
            f"{means['maskd'].device_busy:.0%}",
        ]
        print("  ".join(map(str.rjust, cells, map(len, columns))), flush=True)
    return by_load


def _at(requests: list[Request], positions: Iterator[int]) -> Iterator[Request]:
    for position in positions:
        if position >= len(requests):
            return
        yield requests[position]


main()
