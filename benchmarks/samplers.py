"""Measures how far each sampler is from the exact distribution, on a real model.

The grammar is small enough to list every token sequence that its masks allow. The model's logits
for each prefix are computed once, and the samplers draw from them through the daemon.

    python benchmarks/samplers.py
"""

import argparse
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import maskd
import maskd_client as mc
from maskd.bench.extraction import MODEL
from maskd.cli import models

PROMPT = "Name one large city. Reply with its name only."
CHOICES = ["New York", "New Delhi", "Newcastle", "London", "Los Gatos", "San Remo", "Paris"]

Logits = Callable[[tuple[int, ...]], Any]


def outputs(
    client: mc.Client, seq: mc.Sequence, logits: Logits
) -> Iterator[tuple[bytes, float, float]]:
    """Each continuation's text, its probability, and its probability under plain masks."""
    if seq.finished:
        yield client.vocabulary.decode(seq.tokens[:-1]), 1, 1
        return
    own = logits(tuple(seq.tokens)).double().softmax(-1)
    masked = logits(tuple(seq.tokens)).double()
    client.step([seq]).apply(masked)
    for token in masked.isfinite().nonzero()[:, 0].tolist():
        with seq.fork() as branch:
            branch.accept([token])
            for text, exact, plain in outputs(client, branch, logits):
                yield text, exact * own[token].item(), plain * masked.softmax(-1)[token].item()


def distance(a: dict[bytes, float], b: dict[bytes, float]) -> float:
    """Total variation, after scaling each to 1."""
    total_a, total_b = math.fsum(a.values()), math.fsum(b.values())
    return sum(abs(a.get(k, 0) / total_a - b.get(k, 0) / total_b) for k in a | b) / 2


def coin(target: str, runs: int) -> None:
    """Five fair bits, where the grammar wants 00000, or 1 and any four."""

    def fair(tokens: list[int]) -> Any:
        return np.array([0, 0, -np.inf] if len(tokens) < 5 else [-np.inf, -np.inf, 0])

    with mc.connect(target, mc.Vocabulary([b"0", b"1", b"$"], [2], [2])) as client:
        grammar = client.compile(mc.Regex("00000|1[01]{4}"))
        for method in ("asap", "cars"):
            samplers = [mc.AlignedSampler(client, grammar, method, seed=n) for n in range(runs)]
            shares = [np.mean([s.draw(fair)[0] == 0 for s in samplers]) for _ in range(10)]
            print(f"coin, {method}, share of 00000 by draw: {np.round(shares, 3).tolist()}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare samplers with the exact distribution.")
    parser.add_argument("--runs", type=int, default=300, help="independent samplers of each kind")
    runs = parser.parse_args().runs
    tokenizer, model = models.load_tokenizer(MODEL), models.load_model(MODEL)
    prompt = models.encode_prompt(tokenizer, PROMPT)

    @functools.cache
    @torch.no_grad()
    def logits(tokens: tuple[int, ...]) -> Any:
        return model(torch.tensor([[*prompt, *tokens]]), logits_to_keep=1).logits[0, -1]

    with maskd.private_daemon() as target, mc.connect(target, tokenizer) as client:
        coin(target, 4 * runs)
        grammar = client.compile(mc.Choice(CHOICES))
        exact, plain = dict.fromkeys(map(str.encode, CHOICES), 0.0), Counter[bytes]()
        for text, own, masked in outputs(client, client.open(grammar), logits):
            exact[text] += own
            plain[text] += masked  # type: ignore[assignment]
        shares = np.array(list(exact.values())) / sum(exact.values())
        draws = np.random.default_rng(0).multinomial(runs, shares, 1000) / runs
        print(f"the model gives the grammar {sum(exact.values()):.2g} of its probability")
        print(f"{runs} exact draws are off by {np.abs(draws - shares).sum(1).mean() / 2:.3f}")
        print(f"plain masks, computed: {distance(dict(plain), exact):.3f}")
        for method in ("asap", "cars"):
            counts = {draw: Counter[bytes]() for draw in (1, 3, 10)}
            restarts = Counter[int]()
            for seed in range(runs):
                sampler = mc.AlignedSampler(client, grammar, method, seed=seed)
                for draw in range(1, max(counts) + 1):
                    before = sampler.restarts
                    tokens = sampler.draw(lambda prefix: logits(tuple(prefix)))
                    restarts[draw] += sampler.restarts - before
                    if draw in counts:
                        counts[draw][client.vocabulary.decode(tokens[:-1])] += 1
            for draw, seen in counts.items():
                figures = f"{distance(dict(seen), exact):.3f}, {restarts[draw] / runs:.1f} restarts"
                print(f"{method}, draw {draw}: {figures}")


if __name__ == "__main__":
    main()
