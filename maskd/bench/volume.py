"""How many masks a worker makes, and how many bytes they take on the wire."""

import math
import statistics
import time
from typing import Any

from maskd.bench import replay
from maskd_client._wire.proto import maskd_pb2 as pb

_BATCH = 64
_IN_FLIGHT = 3
_ROUNDS = 5


def masks_per_second(workload: replay.Workload, steps: int, workers: int) -> dict[str, Any]:
    """For a client with no state cache. Several batches are in flight, so no worker waits."""
    backends = [document.grammar.backend for document in workload.documents]
    backend = statistics.mode(backends)
    documents = [d for d in workload.documents if d.grammar.backend == backend]
    workload = workload.narrowed(workload.client, documents)
    batches = [workload.maskd(_BATCH) for _ in range(_IN_FLIGHT)]
    loops = [workload.peer(backend, _BATCH) for _ in range(_IN_FLIGHT)]
    per_round, ours, bare = max(1, steps // _ROUNDS), [], []
    for _ in range(1 + _ROUNDS):
        began, waits = time.perf_counter(), [engine.begin() for engine in batches]
        for left in reversed(range(per_round)):
            for index, engine in enumerate(batches):
                waits[index]()
                engine.sample()
                if left:
                    waits[index] = engine.begin()
        ours.append((time.perf_counter() - began) / per_round)
        bare.append(sum(replay.run(loop, per_round) for loop in loops))
    per_worker = _BATCH * _IN_FLIGHT / statistics.median(ours[1:]) / workers
    in_a_loop = _BATCH * _IN_FLIGHT / statistics.median(bare[1:])
    return {
        "backend": backend,
        "per_worker": per_worker,
        "bare_loop": in_a_loop,
        "ratio": per_worker / in_a_loop,
    }


def inline_bytes(workload: replay.Workload) -> dict[str, Any]:
    """Replies as a share of whole masks: on a new connection, then for as many more steps."""
    connection = workload.client._session.dispatcher.wait_for_connection(math.inf)
    link, sizes = connection.link, list[int]()
    receive = link.receive

    def counted(timeout: float) -> list[pb.SessionResponse]:
        responses = receive(timeout)
        sizes.extend(response.ByteSize() for response in responses)
        return responses

    link.receive = counted  # type: ignore[method-assign]
    engine = workload.maskd(_BATCH)
    steps = 1 + sum(len(document.tokens) for document in workload.warm_up[0]) // _BATCH
    whole = _BATCH * (workload.client.vocab_size + 31) // 32 * 4
    result: dict[str, Any] = {"whole_bytes": whole}
    for name in ("cold", "warm"):
        sizes.clear()
        replay.run(engine, steps)
        result[f"{name}_bytes"] = sum(sizes) / steps
        result[f"{name}_share"] = sum(sizes) / steps / whole
    return result
