"""How time and memory grow with ten times the sequences, and ten times the tokens."""

import gc
import time
from typing import Any

import psutil

import maskd_client as mc
from maskd import private_daemon
from maskd.bench import corpus
from maskd.worker.memory import resident_bytes

SEQUENCES = (256, 2560)
TOKENS = (1000, 10_000)

_SHORT, _FEW = 40, 32
_ITEM = {"type": "object", "properties": {"id": {"type": "integer"}, "note": {"type": "string"}}}
_SCHEMA = {"type": "array", "items": _ITEM}


def measure(tokenizer: Any, vocabulary: mc.Vocabulary) -> dict[str, Any]:
    items = [{"id": n, "note": f"entry number {n} of the list"} for n in range(TOKENS[-1] // 5)]
    tokens = corpus.encode(tokenizer, items)
    sizes = {
        "sequences": [(count, count, _SHORT) for count in SEQUENCES],
        "tokens": [(length, _FEW, length) for length in TOKENS],
    }
    result: dict[str, Any] = {}
    for name, runs in sizes.items():
        # A new daemon, whose memory no earlier run has grown. Nothing is closed between runs.
        with (
            private_daemon() as target,
            mc.connect(target, vocabulary, state_cache_bytes=0) as client,
        ):
            grammar, kept = client.compile(mc.JsonSchema(_SCHEMA)), list[mc.Sequence]()
            _generate(client, grammar, _FEW, tokens[:_SHORT], kept)
            result[name] = [
                {"size": size, **_generate(client, grammar, count, tokens[:length], kept)}
                for size, count, length in runs
            ]
    return result


def _generate(
    client: mc.Client, grammar: mc.Grammar, count: int, tokens: list[int], kept: list[mc.Sequence]
) -> dict[str, float]:
    memory, began = _resident_bytes(), time.perf_counter()
    seqs = [client.open(grammar) for _ in range(count)]
    for token in tokens:
        step = client.step(seqs)
        step.wait()
        for seq in seqs:
            seq.accept([token])
    kept += seqs
    return {"seconds": time.perf_counter() - began, "megabytes": (_resident_bytes() - memory) / 1e6}


def _resident_bytes() -> int:
    """Of this process and the daemon's, without the mapped files that the kernel may drop."""
    gc.collect()
    me = psutil.Process()
    return sum(resident_bytes(process.pid) for process in [me, *me.children(recursive=True)])
