"""When a grammar's calls count as too slow, on clocks that the test moves."""

import itertools

import pytest
from in_process import STOP, VOCAB, Loaded

from maskd.worker import meter
from maskd.worker.messages import AsWorker, Edits, Job, Open, Progress, only_token
from maskd.worker.worker import Worker


class Clocked:
    def __init__(self):
        self.wall = self.cpu = 0.0
        self.meter = meter.Meter()

    def monotonic(self):
        return self.wall

    def thread_time(self):
        return self.cpu

    def call(self, seconds, use="a", computing=True):
        self.meter.start()
        self.wall += seconds
        self.cpu += seconds * computing
        return self.meter.is_over(use, seconds)


@pytest.fixture
def worker(monkeypatch):
    monkeypatch.setattr(meter, "time", clocked := Clocked())
    return clocked


def test_short_calls_are_free_however_many(worker):
    assert not any(worker.call(0.0019) for _ in range(10_000))


def test_a_burst_of_slow_calls_is_charged_to_its_own_use(worker):
    assert [worker.call(0.06) for _ in range(4)] == [False, False, False, True]
    assert not worker.call(0.06, use="b")


@pytest.mark.parametrize(("pause", "is_over"), [(1.2, False), (0.6, True)])
def test_slow_calls_may_take_a_twentieth_of_the_time(worker, pause, is_over):
    verdicts = []
    for _ in range(100):
        verdicts.append(worker.call(0.06))
        worker.wall += pause
    assert any(verdicts) == is_over


@pytest.mark.parametrize(
    ("has_files", "masks", "is_over"),
    [
        (True, [0.005, 0.005, 0.019], False),
        (True, [0.015], True),
        (False, [0.005], True),
    ],
)
@pytest.mark.parametrize("sequences", [1, 3])
def test_a_step_may_have_one_mask_of_a_programming_language(
    worker, monkeypatch, has_files, masks, is_over, sequences
):
    monkeypatch.setattr("maskd.worker.worker.time", worker)
    real = Worker(VOCAB, None, Progress(), AsWorker(0, False, *[1 << 30] * 3, has_files))
    real._grammars[0], durations = Loaded("a+").grammar, itertools.cycle(masks)

    def slow_mask(cursor):
        worker.wall = worker.cpu = worker.cpu + next(durations)
        return only_token(0)

    real._outbox.mask = slow_mask
    keys, costly = list(range(1, sequences + 1)), []
    opens = dict.fromkeys(keys, Open(frozenset([STOP])))
    for _ in range(300):
        job = Job(1, 0, opens, Edits(keys, [0] * sequences, [[]] * sequences, [], []), False, 0)
        costly += list(real.run(job))[-1].costly
    assert bool(costly) == (is_over or sequences > 1)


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
