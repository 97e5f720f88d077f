"""The parts of `maskd bench` that need no model, in an order in which none spoils another."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import maskd_client as mc
from maskd import private_daemon
from maskd.bench import corpus, first_mask, memory, peers, replay, steps, volume
from maskd.server.settings import Settings
from maskd_client._api.vocabulary import read_vocabulary

_MAX_APPLY_STEPS = 100
# Each side runs twice, and one side jumps. With this many tokens, no document is repeated.
_TOKENS_PER_ROW_AND_STEP = 4


def measure(
    parts: Collection[str],
    tokenizer: Any,
    cases: list[corpus.Case],
    batches: Sequence[int],
    count: int,
    device: str,
    grammars: Path | None,
) -> dict[str, Any]:
    """Raises ValueError if no document suits every side, or a grammar file is at fault."""
    vocabulary, results = read_vocabulary(tokenizer), dict[str, Any]()
    if "scaling" in parts:
        from maskd.bench import growth, scaling

        results["scaling"] = scaling.measure(tokenizer, vocabulary)
        results["growth"] = list(growth.measure(growth.Rig(tokenizer, vocabulary)))
    if "grammar-files" in parts:
        from maskd.bench import grammar_files, growth

        vocab = growth.vocab_of(vocabulary)
        files = grammar_files.read_folder(grammars) if grammars else grammar_files.BUILT_IN
        results["grammar_files"] = list(grammar_files.measure(tokenizer, vocab, files))
        results["substring"] = grammar_files.measure_substring(vocab)
    if set(parts) <= {"scaling", "grammar-files"}:
        return results
    flags = ["--cuda"] if device == "cuda" else []
    with (
        private_daemon(*flags) as target,
        mc.connect(target, vocabulary) as client,
        mc.connect(target, vocabulary, state_cache_bytes=0) as uncached,
    ):
        others = peers.load(tokenizer, vocabulary)
        if "first-mask" in parts:
            results["first_mask"] = first_mask.of_schemas(client, others["llguidance"], cases)
            results["tools"] = first_mask.of_tools(client, tokenizer)
        if not {"steps", "volume", "apply"}.intersection(parts):
            return results
        size = _TOKENS_PER_ROW_AND_STEP * count * sum(batches) if "steps" in parts else 0
        others = others if set(parts) != {"apply"} else {}
        workload = replay.prepare(uncached, tokenizer, others, cases, size)
        if not workload.documents:
            raise ValueError("no schema of the corpus has enough documents that every side accepts")
        results["workload"] = {
            "schemas": len({document.grammar.id for document in workload.documents}),
            "documents": len(workload.documents),
            "vocab_size": client.vocab_size,
            "transport": client.transport,
        }
        replay.warm_peers(workload)
        if "steps" in parts:
            cached = workload._replace(client=client)
            results["memory"] = memory.of_warming(cached)
            results["steps"] = {
                "forward_ms": 1000 * steps.FORWARD_SECONDS,
                "batches": [steps.measure(cached, batch, count) for batch in batches],
            }
        if "volume" in parts:
            replay.warm_client(workload)
            results["throughput"] = volume.masks_per_second(workload, count, Settings().workers)
            with mc.connect(target, vocabulary, transport="inline", state_cache_bytes=0) as remote:
                results["inline"] = volume.inline_bytes(workload._replace(client=remote))
        # Last, since torch's idle threads would add to the CPU times above.
        if "apply" in parts:
            results["apply"] = _apply(workload, target, min(count, _MAX_APPLY_STEPS), device)
    return results


def _apply(workload: replay.Workload, target: str, count: int, device: str) -> list[dict[str, Any]]:
    from maskd.bench import applying

    if device == "cpu":
        return [applying.measure(workload, 64, count, device)]
    vocabulary = workload.client.vocabulary
    with mc.connect(target, vocabulary, transport="cuda_ipc", state_cache_bytes=0) as direct:
        return [
            applying.measure(workload._replace(client=client), batch, count, device)
            for client in (workload.client, direct)
            for batch in (64, 256)
        ]
