"""When a grammar's calls count as too slow, on clocks that the test moves."""

import pytest
from in_process import VOCAB

from maskd.worker import meter
from maskd.worker.messages import AsWorker, Progress
from maskd.worker.worker import Worker


class Clocked:
    def __init__(self):
        self.wall = self.cpu = 0.0
        self.meter = meter.Meter()

    def monotonic(self):
        return self.wall

    def thread_time(self):
        return self.cpu

    def call(self, seconds, account="a", computing=True):
        self.meter.start()
        self.wall += seconds
        self.cpu += seconds * computing
        return self.meter.is_over(account, seconds)


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.setattr(meter, "time", clocked := Clocked())
    return clocked


def test_short_calls_are_free_however_many(worker):
    assert not any(worker.call(0.0019) for _ in range(10_000))


def test_a_burst_of_slow_calls_is_charged_to_its_own_account(worker):
    assert [worker.call(0.06) for _ in range(4)] == [False, False, False, True]
    assert not worker.call(0.06, account="b")


@pytest.mark.parametrize(("pause", "is_over"), [(1.2, False), (0.6, True)])
def test_slow_calls_may_take_a_twentieth_of_the_time(worker, pause, is_over):
    verdicts = []
    for _ in range(100):
        verdicts.append(worker.call(0.06))
        worker.wall += pause
    assert any(verdicts) == is_over


def test_a_paused_worker_is_no_grammars_fault(worker):
    assert not worker.call(10, computing=False)
    assert worker.call(10)


def test_a_full_garbage_collection_is_charged_to_no_sequence(worker, monkeypatch):
    monkeypatch.setattr("maskd.worker.worker.time", worker)
    progress = Progress(sequence=7)
    real = Worker(VOCAB, None, progress, AsWorker(0, False, *[1 << 30] * 3))
    real._meter.start()
    real.on_collection("start", {"generation": 2})
    assert progress.sequence == 0
    worker.cpu = worker.wall = 10
    real.on_collection("stop", {"generation": 2})
    assert (progress.sequence, real._meter.is_over("a", 10)) == (7, False)
