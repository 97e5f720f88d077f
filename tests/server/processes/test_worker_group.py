"""Which workers load a grammar."""

import asyncio

import pytest

from maskd.server import settings
from maskd.server.processes import worker_group


class Worker:
    loads = 0

    def __init__(self, sequences, answer=True):
        self.sequences, self.answer, self.grammars = sequences, answer, set()

    def load(self, grammar, compiled):
        loaded = asyncio.get_running_loop().create_future()
        if self.answer is not None:
            loaded.set_result(self.answer)
        self.grammars |= {grammar} if self.answer else set()
        return loaded

    def kill_if_stopped(self):
        pass


def holders(*workers, opened=0):
    async def load():
        group = worker_group.WorkerGroup(len(workers), None)
        group.workers += workers
        await group.load(7, None)
        for count in range(opened):
            assert group.pick_worker(7, None, recurs=count > 0) is not None

    asyncio.run(load())
    return [bool(worker.grammars) for worker in workers]


def test_busy_workers_load_a_grammar_once_until_it_recurs():
    assert holders(Worker(3), Worker(1), Worker(2), opened=1) == [False, True, False]
    assert holders(Worker(3), Worker(1), Worker(2), opened=2) == [True, True, True]


def test_every_idle_worker_loads_it():
    assert holders(Worker(0), Worker(1), Worker(0)) == [True, False, True]


@pytest.mark.parametrize("answer", [False, None], ids=["fails", "hangs"])
def test_the_others_load_it_if_the_first_does_not(monkeypatch, answer):
    monkeypatch.setattr(worker_group, "_STOPPED_SECONDS", 0.01)
    assert holders(Worker(1, answer), Worker(2)) == [False, True]


@pytest.mark.parametrize(("cores", "workers"), [(1, 1), (2, 2), (6, 3), (64, 4)])
def test_the_default_number_of_workers(monkeypatch, cores, workers):
    monkeypatch.setattr(settings.cpus, "available", lambda: cores)
    assert settings.Settings().workers == workers
