"""The parts of `maskd bench` that need no model, in an order in which none spoils another."""

from collections.abc import Collection, Sequence
from typing import Any

import maskd_client as mc
from maskd import private_daemon
from maskd.bench import corpus, first_mask, peers, replay, steps, volume
from maskd.server.settings import Settings
from maskd_client._api.vocabulary import read_vocabulary

_MAX_APPLY_STEPS = 100


def measure(
    parts: Collection[str],
    tokenizer: Any,
    cases: list[corpus.Case],
    batches: Sequence[int],
    count: int,
    device: str,
) -> dict[str, Any]:
    """Raises ValueError if no document suits every side."""
    vocabulary, results = read_vocabulary(tokenizer), dict[str, Any]()
    if "scaling" in parts:
        from maskd.bench import scaling

        results["scaling"] = scaling.measure(tokenizer, vocabulary)
        if len(parts) == 1:
            return results
    flags = ["--cuda"] if device == "cuda" else []
    with private_daemon(*flags) as target, mc.connect(target, vocabulary) as client:
        others = peers.load(tokenizer, vocabulary)
        if "first-mask" in parts:
            results["first_mask"] = first_mask.of_schemas(client, others["llguidance"], cases)
            results["tools"] = first_mask.of_tools(client)
        if not {"steps", "volume", "apply"}.intersection(parts):
            return results
        workload = replay.prepare(
            client, tokenizer, others if set(parts) != {"apply"} else {}, cases
        )
        if not workload.documents:
            raise ValueError("no document of the corpus is accepted by every side")
        results["workload"] = {
            "schemas": len({document.grammar.id for document in workload.documents}),
            "documents": len(workload.documents),
            "vocab_size": client.vocab_size,
            "transport": client.transport,
        }
        # The libraries build tables as they meet new states, so every side gets a first pass.
        warm_up: list[replay.Engine] = [workload.peer(name, 64) for name in workload.peers]
        for engine in [workload.maskd(64), *warm_up]:
            replay.run(engine, workload.steps_for_a_pass(64))
        if "steps" in parts:
            results["steps"] = {
                "forward_ms": 1000 * steps.FORWARD_SECONDS,
                "batches": [steps.measure(workload, batch, count) for batch in batches],
            }
        if "volume" in parts:
            results["throughput"] = volume.masks_per_second(workload, count, Settings().workers)
            with mc.connect(target, vocabulary, transport="inline") as remote:
                results["inline"] = volume.inline_bytes(workload._replace(client=remote))
        # Last, since torch's idle threads would add to the CPU times above.
        if "apply" in parts:
            results["apply"] = _apply(workload, target, min(count, _MAX_APPLY_STEPS), device)
    return results


def _apply(workload: replay.Workload, target: str, count: int, device: str) -> list[dict[str, Any]]:
    from maskd.bench import applying

    if device == "cpu":
        return [applying.measure(workload, 64, count, device)]
    with mc.connect(target, workload.client.vocabulary, transport="cuda_ipc") as direct:
        return [
            applying.measure(workload._replace(client=client), batch, count, device)
            for client in (workload.client, direct)
            for batch in (64, 256)
        ]
