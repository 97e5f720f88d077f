"""Tokens per forward pass with spans alone and with `propose`, on documents not learned from."""

import argparse
import random
import time
from collections import Counter
from pathlib import Path

import maskd_client as mc
from maskd import private_daemon
from maskd.bench import corpus, llama3, variants

SCHEMAS, LEARNED, TIMED = 100, 10, 10


def replay(client: mc.Client, grammar: mc.Grammar, document: list[int]) -> Counter[str]:
    """As an engine that verifies drafts would. Its model writes the document."""
    counts = Counter[str](tokens=len(document))
    with client.open(grammar) as seq:
        while left := document[len(seq.tokens) :]:
            [draft] = client.propose([seq])
            client.step([seq], drafts=[draft]).wait()
            right = [*(a == b for a, b in zip(draft, left, strict=False)), False].index(False)
            seq.accept(left[: right + 1])
            counts.update(passes=1, proposed=len(draft), accepted=right)
    return counts


def passes_with_spans(client: mc.Client, grammar: mc.Grammar, document: list[int]) -> int | None:
    """None if the masks or the spans rule the document out."""
    passes = 0
    with client.open(grammar) as seq:
        while not seq.finished:
            client.step([seq], jump=True).wait()
            if (log := seq.tokens) != document[: len(log)]:
                return None
            try:
                seq.accept([document[len(log)]])
            except mc.TokenRejected:
                return None
            passes += 1
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="schemas in MaskBench's format")
    cases = corpus.read_folder(parser.parse_args().corpus)
    tokenizer, total = llama3.load(), Counter[str]()
    with (
        private_daemon() as target,
        mc.connect(target, tokenizer) as client,
        mc.connect(target, tokenizer, state_cache_bytes=0) as uncached,
    ):
        for case in random.Random(0).sample(cases, len(cases)):
            try:
                grammar = client.compile(mc.JsonSchema(case.schema))
            except mc.GrammarError:
                continue
            varied = (corpus.encode(tokenizer, d) for d in variants.vary(case, LEARNED + TIMED))
            usable = [(d, n) for d in varied if (n := passes_with_spans(uncached, grammar, d))]
            if len(usable) <= LEARNED:
                continue
            for document, _ in usable[:LEARNED]:
                replay(client, grammar, document)
            while not client._dispatcher.fetcher.idle:
                time.sleep(0.01)
            for document, passes in usable[LEARNED:]:
                total += replay(client, grammar, document) + Counter(with_spans=passes)
            total["schemas"] += 1
            if total["schemas"] == SCHEMAS:
                break
    print(
        f"{total['schemas']} schemas, {total['tokens']} tokens. Tokens per pass: "
        f"{total['tokens'] / total['with_spans']:.2f} with spans, "
        f"{total['tokens'] / total['passes']:.2f} with drafts, of whose tokens "
        f"{total['accepted'] / total['proposed']:.0%} were accepted"
    )


if __name__ == "__main__":
    main()
