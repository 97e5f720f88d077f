"""The five-bit coin: 00000, or 1 and any four bits. Each of the 17 is equally likely."""

import math

import numpy as np
import pytest
import torch

import maskd_client as mc

COIN = mc.Vocabulary([b"0", b"1", b"<stop>"], [2], [2])
ZEROS = [0, 0, 0, 0, 0, 2]


def fair(tokens):
    return np.array([0, 0, -np.inf] if len(tokens) < 5 else [-np.inf, -np.inf, 0])


@pytest.fixture(scope="module")
def coin(daemon):
    with mc.connect(daemon.target, COIN) as client:
        yield client, client.compile(mc.Regex("00000|1[01]{4}"))


def share(draws):
    draws = list(draws)
    return draws.count(ZEROS) / len(draws)


def test_plain_masks_give_one_output_half_of_the_time(coin):
    client, grammar = coin
    seqs, rng = [client.open(grammar) for _ in range(400)], np.random.default_rng(0)
    for length in range(6):
        logits = fair([0] * length) + rng.gumbel(size=(len(seqs), 3))
        client.step(seqs).apply(logits)
        for seq, token in zip(seqs, logits.argmax(1), strict=True):
            seq.accept([token])
    assert share(seq.tokens for seq in seqs) == pytest.approx(1 / 2, abs=0.07)


@pytest.mark.parametrize("max_nodes", [1, 100])
def test_cars_is_exact_from_the_first_draw(coin, max_nodes):
    samplers = (mc.AlignedSampler(*coin, seed=n, max_nodes=max_nodes) for n in range(250))
    assert share(sampler.draw(fair) for sampler in samplers) == pytest.approx(1 / 17, abs=0.035)


def test_asap_starts_as_plain_masks_and_converges(coin):
    samplers = [mc.AlignedSampler(*coin, "asap", seed=seed) for seed in range(100)]
    assert share(sampler.draw(fair) for sampler in samplers) == pytest.approx(1 / 2, abs=0.13)
    for sampler in samplers[:20]:
        sampler.draw(fair), sampler.draw(fair)
    later = share(sampler.draw(fair) for sampler in samplers[:20] for _ in range(15))
    assert later == pytest.approx(1 / 17, abs=0.04)
    assert sum(sampler.restarts for sampler in samplers) == 0


def test_a_full_trie_learns_no_more(coin):
    sampler = mc.AlignedSampler(*coin, "asap", seed=0, max_nodes=1)
    assert share(sampler.draw(fair) for _ in range(60)) > 0.3


def test_restarts_are_capped_and_what_was_learned_is_kept(coin):
    client, _ = coin
    asked = []

    def unwilling(tokens):
        asked.append(tokens)
        return torch.tensor([-200.0, 0, -200])

    sampler = mc.AlignedSampler(client, client.compile(mc.Regex("00000")), max_restarts=3)
    with pytest.raises(mc.TooManyRestarts):
        sampler.draw(unwilling)
    assert sampler.draw(unwilling) == ZEROS
    assert (sampler.restarts, len(asked)) == (5, 6)


def test_temperature_and_a_budget_shape_the_target(coin):
    client, _ = coin
    grammar, leaning = client.compile(mc.Regex("[01]+")), lambda _: np.array([1.0, 0, 0])
    sampler = mc.AlignedSampler(client, grammar, temperature=0.05, max_tokens=2, seed=0)
    assert [sampler.draw(leaning) for _ in range(20)] == [[0, 2]] * 20


def test_a_sampler_takes_reasoning_and_stop_tokens(coin):
    client, _ = coin
    options = {"reasoning": mc.Reasoning("00", budget=0), "stop_tokens": [1]}
    sampler = mc.AlignedSampler(client, client.compile(mc.Regex("0")), "asap", **options)
    assert sampler.draw(lambda _: np.zeros(3)) == [0, 0, 0, 1]


def test_pressure_is_the_mass_that_the_mask_removes(coin):
    client, grammar = coin
    start, forced = client.open(grammar), client.open(grammar)
    forced.accept([0])
    logits = np.log([[0.2, 0.7, 0.1]] * 4)
    first, second, free = client.step([start, forced, None]).pressure(logits, rows=[3, 1, 0])
    assert first == (pytest.approx(0.1), pytest.approx(math.log(0.9)), None)
    assert second == (pytest.approx(0.8), pytest.approx(math.log(0.2)), 1)
    assert free == (0, 0, None)


@pytest.mark.parametrize("logits", [np.zeros(4), np.full(3, np.nan)])
def test_bad_logits_are_an_error(coin, logits):
    with pytest.raises(mc.UsageError, match="logits"):
        mc.AlignedSampler(*coin).draw(lambda _: logits)
