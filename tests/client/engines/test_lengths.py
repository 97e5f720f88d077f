"""The number of draft positions in vLLM, and the look-up of the engines that draft on the host."""

import pytest

from maskd_client._drafts.context import Context
from maskd_client.engines.vllm._lengths import LENGTHS, MAX_TOKENS, Lengths


def chosen(lengths, requests, rate, passes=400):
    """The lengths of the last 96 passes, if each draft token is right at this rate."""
    found, error = [], [0.0] * 9
    for _ in range(passes):
        length, counts = lengths.choose(requests, 1000 * requests), []
        for _ in range(requests):
            count = 1
            while count <= length:
                error[count] += rate
                if error[count] < 1:
                    break
                error[count] -= 1
                count += 1
            counts.append(count)
        lengths.observe(length, counts if length else [])
        found.append(length)
    return found[-96:]


@pytest.mark.parametrize(("requests", "length"), [(1, 8), (16, 8), (64, 3), (256, 1), (300, 0)])
def test_a_larger_batch_gets_shorter_drafts_and_keeps_its_graph(requests, length):
    assert set(chosen(Lengths(LENGTHS), requests, 0.7, 100)) == {length}
    assert requests * (1 + length) <= MAX_TOKENS


@pytest.mark.parametrize("requests", [1, 64])
def test_drafts_stop_when_they_fail_and_return_when_they_pay(requests):
    lengths = Lengths(LENGTHS)
    chosen(lengths, requests, 0.6)
    assert chosen(lengths, requests, 0.01, 1000).count(0) == 92
    assert 0 not in chosen(lengths, requests, 0.6)


def test_each_token_costs_a_mixture_of_experts_more():
    assert max(chosen(Lengths(LENGTHS, experts_used=1 / 16), 1, 0.5)) < 5
    assert min(chosen(Lengths(LENGTHS), 1, 0.5)) >= 5


def test_the_longest_match_is_followed_and_then_the_latest():
    context = Context([1, 2, 3, 4, 5, 6, 9, 3, 7, 9, 3, 8, -5, 1 << 40])
    context.update([3])
    assert context.extend([], 1, 1) == [8]
    assert context.extend([], 1, 35) == []
    context.update([3, 1, 2, 3])
    assert context.extend([], 3, 1) == [4, 5, 6]
    assert context.extend([], 3, 35) == [4, 5]
    assert context.extend([9, 3, 7], 4, 35) == [9, 3, 7, 9]
