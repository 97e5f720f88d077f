"""Awaiting steps."""

import asyncio
import threading

import pytest
from daemons import Daemon
from support import BYTES, NON_ASCII, tokens_of

import maskd_client as mc


@pytest.fixture(scope="module")
def own():
    with Daemon() as running:
        yield running


@pytest.fixture(params=["shared_memory", "inline"])
def client(own, request):
    options = {"transport": request.param, "state_cache_bytes": 0, "step_timeout": 0.5}
    with mc.connect(own.target, BYTES, **options) as connected:
        yield connected


async def generate(client, grammar, choice):
    seq = client.open(grammar)
    while not seq.finished:
        step = await client.step([seq], jump=True)
        assert step.ready()
        tokens = tokens_of(step.bitmask()[0])
        seq.accept([tokens[choice % len(tokens)]])
    assert seq.error is None
    return seq.tokens


def test_many_tasks_get_what_each_would_alone_and_need_no_thread(client):
    grammar = client.compile(mc.JsonSchema(NON_ASCII, "spaced"))

    async def together():
        threads = set(threading.enumerate())
        results = await asyncio.gather(*(generate(client, grammar, n) for n in range(20)))
        assert set(threading.enumerate()) <= threads
        return results

    alone = [asyncio.run(generate(client, grammar, n)) for n in range(20)]
    assert asyncio.run(together()) == alone
    assert len(set(map(tuple, alone))) > 1


def test_the_loop_runs_meanwhile_and_a_cancelled_wait_can_be_repeated(own, client):
    seq = client.open(client.compile(mc.Regex("[ab]")))

    async def main():
        with own.frozen():
            step = client.step([seq])
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(step, 0.05)
        return bytes(tokens_of((await step).bitmask()[0]).tolist())

    assert len(asyncio.run(main())) == 2


def test_an_awaited_step_lives_through_a_restart_and_ends_at_its_deadline(own):
    async def step(seq):
        return tokens_of((await client.step([seq])).bitmask()[0]).tolist()

    with mc.connect(own.target, BYTES, state_cache_bytes=0) as client:
        seq = client.open(client.compile(mc.Regex("[ab]")))
        want = asyncio.run(step(seq))
        own.kill()
        (starting := threading.Thread(target=own.start)).start()
        assert asyncio.run(step(seq)) == want
        starting.join()
    with mc.connect(own.target, BYTES, step_timeout=0.1, recovery_timeout=0) as client:
        seq = client.open(client.compile(mc.Regex("[cd]")))
        with own.frozen():
            assert asyncio.run(step(seq)) == client.stop_tokens
        assert isinstance(seq.error, mc.DeadlineExceeded)
