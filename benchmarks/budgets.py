"""Takes random walks under token budgets, with the Llama 3 vocabulary.

Each walk must end within its budget, and pass `jsonschema`. Exits with 1 if one does not.

    python -m benchmarks.budgets MASKBENCH_DIR
"""

import argparse
import json
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np

import maskd
import maskd_client as mc
from benchmarks import judge
from maskd._walks import walk_within
from maskd.bench import corpus, llama3

BUDGETS = (64, 256)


def check(client: mc.Client, case: corpus.Case, grammar: mc.Grammar, budget: int) -> str | None:
    """What went wrong with one walk, if anything. Raises CannotJudge."""
    seq = walk_within(client, grammar, budget, seed=budget)
    if seq.error is not None or len(seq.tokens) > budget or not seq.finished:
        return f"{len(seq.tokens)} tokens: {seq.error}"
    return judge.violation(case.schema, json.loads(client.vocabulary.decode(seq.tokens[:-1])))


def main() -> None:
    parser = argparse.ArgumentParser(description="Walk a corpus under token budgets.")
    parser.add_argument("corpus", type=Path, help="a folder in MaskBench's format")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth schema")
    args = parser.parse_args()
    counts: Counter[str] = Counter()
    walk_ms: dict[str, list[float]] = {}
    with maskd.private_daemon() as target, mc.connect(target, llama3.load()) as client:
        for case in corpus.read_folder(args.corpus)[:: args.every]:
            try:
                grammar = client.compile(mc.JsonSchema(case.schema), steerable=True)
            except mc.GrammarError:
                counts["compiled"] += not client.compile_async(
                    mc.JsonSchema(case.schema)
                ).exception()
                continue
            counts["compiled"] += 1
            least = grammar.min_tokens or 0
            budgets = {"least": least, "least + 8": least + 8} | {str(n): n for n in BUDGETS}
            for name, budget in budgets.items():
                if budget < least:
                    continue
                counts[f"not refused at {name}"] += 1
                began = time.perf_counter()
                try:
                    if fault := check(client, case, grammar, budget):
                        counts["faults"] += 1
                        print(f"{case.name} at {budget}: {fault}", file=sys.stderr)
                except judge.CannotJudge:
                    counts["not judged"] += 1
                walk_ms.setdefault(name, []).append(1000 * (time.perf_counter() - began))
    shares = {f"share at {n}": counts[f"not refused at {n}"] / counts["compiled"] for n in BUDGETS}
    times = {name: np.percentile(ms, [50, 99]).round().tolist() for name, ms in walk_ms.items()}
    print(
        json.dumps({"faults": 0, **counts, **shares, "ms per walk, p50 and p99": times}, indent=2)
    )
    sys.exit(bool(counts["faults"]))


if __name__ == "__main__":
    main()
