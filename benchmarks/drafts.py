"""Tokens per forward pass, and steps from the state cache, in each of JSON's usual layouts."""

import argparse
import math
import random
import time
from collections import Counter
from pathlib import Path
from typing import Any

import maskd_client as mc
from maskd import private_daemon
from maskd.bench import corpus, llama3, variants
from maskd_client import _metrics

LEARNED, TIMED = 10, 10
PASS_SECONDS = 0.006
LAYOUTS: dict[str, dict[str, Any]] = {
    "spaced": {},
    "compact": {"separators": (",", ":")},
    "indented": {"indent": 2},
}


def replay(
    client: mc.Client, grammar: mc.Grammar, document: list[int], is_first: bool = False
) -> Counter[str]:
    """As an engine that verifies drafts would. Its model writes the document."""
    counts = Counter[str](tokens=len(document))
    with client.open(grammar) as seq:
        while left := document[len(seq.tokens) :]:
            if is_first:
                # With no cached state, a draft comes from the daemon's answer to a step.
                client.step([seq]).wait()
            [draft] = client.propose([seq])
            before = _metrics.counts["state_cache_misses"]
            client.step([seq], drafts=[draft]).wait()
            if not is_first and _metrics.counts["state_cache_misses"] > before:
                # The missing states are fetched during the forward pass. Nothing else needs it.
                time.sleep(PASS_SECONDS)
                counts["misses"] += 1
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


def recurring(
    target: str, tokenizer: Any, cases: list[corpus.Case], schemas: int, layout: str
) -> str:
    total, first = Counter[str](), Counter[str]()
    with (
        mc.connect(target, tokenizer) as client,
        mc.connect(target, tokenizer, state_cache_bytes=0) as uncached,
    ):
        for case in cases:
            try:
                grammar = client.compile(mc.JsonSchema(case.schema), tenant="benchmark")
            except mc.GrammarError:
                continue
            varied = variants.vary(case, LEARNED + TIMED)
            encoded = (corpus.encode(tokenizer, d, **LAYOUTS[layout]) for d in varied)
            usable = [(d, n) for d in encoded if (n := passes_with_spans(uncached, grammar, d))]
            if len(usable) <= LEARNED:
                continue
            first += replay(uncached, grammar, usable[0][0], is_first=True)
            for document, _ in usable[:LEARNED]:
                replay(client, grammar, document)
            client._session.fetcher.settle(math.inf)
            for document, passes in usable[LEARNED:]:
                total += replay(client, grammar, document) + Counter(with_spans=passes)
                client._session.fetcher.settle(math.inf)
            total["schemas"] += 1
            if total["schemas"] == schemas:
                break
    return (
        f"{total['schemas']} schemas, {total['tokens']} tokens. Tokens per pass: "
        f"{total['tokens'] / total['with_spans']:.2f} with spans, "
        f"{first['tokens'] / first['passes']:.2f} with a first request's drafts, "
        f"{total['tokens'] / total['passes']:.2f} with learned drafts, of whose tokens "
        f"{total['accepted'] / total['proposed']:.0%} were accepted. {cached_share(total)}"
    )


def any_object(
    target: str, tokenizer: Any, cases: list[corpus.Case], schemas: int, layout: str
) -> str:
    """One document of each schema under `json_object`, so that no list of keys comes twice."""
    objects = [c.documents[0] for c in cases if c.documents and isinstance(c.documents[0], dict)]
    total = Counter[str]()
    with mc.connect(target, tokenizer) as client:
        grammar = client.compile(mc.JsonSchema({"type": "object"}), tenant="benchmark")
        for number, document in enumerate(objects[: LEARNED + schemas]):
            tokens = corpus.encode(tokenizer, document, **LAYOUTS[layout])
            counts = replay(client, grammar, tokens)
            total += counts if number >= LEARNED else Counter()
            client._session.fetcher.settle(math.inf)
    return f"{total['tokens'] / total['passes']:.2f} tokens per pass. {cached_share(total)}"


def cached_share(counts: Counter[str]) -> str:
    return f"The state cache answered {1 - counts['misses'] / counts['passes']:.1%} of the steps."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="schemas in MaskBench's format")
    parser.add_argument("--schemas", type=int, default=100)
    parser.add_argument("--layout", choices=LAYOUTS, action="append")
    args, tokenizer = parser.parse_args(), llama3.load()
    cases = corpus.read_folder(args.corpus)
    cases = random.Random(0).sample(cases, len(cases))
    for layout in args.layout or LAYOUTS:
        with private_daemon() as target:
            for measure in (recurring, any_object):
                result = measure(target, tokenizer, cases, args.schemas, layout)
                print(f"{layout}, {measure.__name__}: {result}", flush=True)


if __name__ == "__main__":
    main()
