"""The part that runs in vLLM's environment. The sides take turns, with the same requests."""

import gc
import itertools
import json
import math
import os
import statistics
import tempfile
import types
from collections.abc import Iterator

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

from benchmarks.serving import drafters, options  # noqa: E402
from benchmarks.serving.device import Recorded  # noqa: E402
from benchmarks.serving.engine import Engine, Figures, save_model  # noqa: E402
from maskd_client._drafts import kernel as draft_kernel  # noqa: E402

_WARM_UP_LOAD = 16


def main() -> None:
    args, draft_kernel.improve = options.parse(), drafters.kernel
    traffic = json.loads(args.traffic.read_text())
    constraints = traffic["constraints"]
    warm_up, timed = (
        [Recorded(each, constraints) for each in traffic[part]] for part in ("warm_up", "timed")
    )
    # vLLM's llguidance backend cannot read a tool-call tag.
    has_tags = any("structural_tag" in constraint for constraint in constraints)
    names = args.sides or ["unconstrained", "xgrammar", *["llguidance"] * (not has_tags), "maskd"]
    engines, sides = dict[tuple[str, bool], Engine](), {}
    with tempfile.TemporaryDirectory() as model:
        save_model(args.tokenizer, model)
        for name in names:
            backend, drafter = options.SIDES[name]
            kind = args.drafter if drafter == "none" else drafter, name == "maskd"
            engines[kind] = engines.get(kind) or Engine(model, *kind)
            sides[name] = engines[kind], backend
    for engine, backend in sides.values():
        engine.device.prepare(warm_up + timed)
        engine.serve(iter(warm_up), backend, _WARM_UP_LOAD, math.inf)
        if not traffic.get("once"):
            engine.settle()
    # As a server does once it has started. The compiled kernels alone take 0.1 s to walk.
    gc.collect()
    gc.freeze()

    loads = [load for load in args.loads for _ in range(args.rounds)]
    once, found = bool(traffic.get("once")), dict[tuple[int, str], list[Figures]]()
    for load, (start, end) in zip(loads, _shares(len(timed), loads, once), strict=True):
        for name, (engine, backend) in sides.items():
            requests = timed[start:end] if once else itertools.cycle(timed[start:] + timed[:start])
            figures = engine.serve(iter(requests), backend, load, args.seconds)
            found.setdefault((load, name), []).append(figures)

    print("requests  side              tokens/s  tokens/pass  positions  device busy")
    speeds: dict[int, dict[str, int]] = {}
    for (load, name), rounds in found.items():
        mean = Figures(*map(statistics.mean, zip(*rounds, strict=True)))
        speeds.setdefault(load, {})[name] = speed = round(mean.tokens_per_second)
        print(
            f"{load:8}  {name:16}  {speed:8}  {mean.tokens_per_pass:11.2f}"
            f"  {mean.draft_positions:9.1f}  {mean.device_busy:11.0%}"
        )
    print(json.dumps(speeds), flush=True)
    # Several engines cannot all take down the process group that they share.
    os._exit(0)


def _shares(count: int, loads: list[int], once: bool) -> Iterator[tuple[int, int]]:
    """Each run's part of the requests. If none may come twice, it grows with the throughput."""
    weights = [round(9 * load**0.65) if once else load + 8 for load in loads]
    bounds = itertools.accumulate(weights, initial=0)
    return itertools.pairwise(count * bound // sum(weights) for bound in bounds)


main()
