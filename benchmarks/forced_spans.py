"""Replays a corpus's valid documents through the daemon, with the Llama 3 vocabulary.

Reports the share of tokens that are forced, and of spans that differ from the tokenizer's
own split of the whole document.

    python benchmarks/forced_spans.py MASKBENCH_DIR
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

import maskd
import maskd_client as mc
from maskd.bench import corpus, llama3


def replay(client: mc.Client, grammar: mc.Grammar, tokens: list[int]) -> Counter[str]:
    counts = Counter(tokens=len(tokens) - 1)
    seq, done = client.open(grammar), 0
    while done < len(tokens):
        [span] = client.step([seq], jump=True).forced()
        counts["spans"] += bool(span)
        if span == tokens[done : done + len(span)]:
            counts["forced"] += len(span)
            done += len(span)
            seq.accept([tokens[done]])
        else:
            counts["differing spans"] += 1
            # A new sequence knows no mask, so it may leave the span and follow the document.
            seq = client.open(grammar)
            seq.accept(tokens[: done + 1])
        done += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure forced spans on a corpus.")
    parser.add_argument("corpus", type=Path, help="a folder in MaskBench's format")
    parser.add_argument("--first", type=int, default=0, metavar="N", help="skip N schemas")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth schema")
    parser.add_argument("--key-order", choices=["auto", "schema", "any"], default="auto")
    parser.add_argument("--whitespace", choices=["auto", "spaced"], default="auto")
    args = parser.parse_args()
    tokenizer = llama3.load()
    counts: Counter[str] = Counter()
    with maskd.private_daemon() as target, mc.connect(target, tokenizer) as client:
        for case in corpus.read_folder(args.corpus)[args.first :: args.every]:
            counts["documents"] += len(case.documents)
            try:
                spec = mc.JsonSchema(case.schema, args.whitespace, key_order=args.key_order)
                grammar = client.compile(spec)
            except mc.GrammarError as error:
                print(f"{case.name}: {error}", file=sys.stderr)
                continue
            for document in case.documents:
                tokens = corpus.encode(tokenizer, document)
                if corpus.accepts(client, grammar, tokens):
                    counts["accepted"] += 1
                    counts += replay(client, grammar, tokens)
    shares = {
        "accepted share": counts["accepted"] / counts["documents"],
        "forced share": counts["forced"] / max(1, counts["tokens"]),
        "differing share": counts["differing spans"] / max(1, counts["spans"]),
    }
    print(json.dumps({**counts, **shares}, indent=2))


if __name__ == "__main__":
    main()
