"""Whose job a worker runs next, on a clock that moves a millisecond with each slice."""

import types

import pytest

from maskd.worker import scheduler
from maskd.worker.messages import Drop, Forget, Job, Masks


class SlicedWorker:
    """A job's `edits` is the number of slices that it takes."""

    def __init__(self):
        self.now, self.events = 0.0, []

    def run(self, job):
        for left in reversed(range(job.edits)):
            self.now += 0.001
            self.events.append(job.id)
            yield None if left else Masks._make([job.id] + [None] * (len(Masks._fields) - 1))

    def forget(self, message):
        self.events.append(message)


@pytest.fixture
def worker(monkeypatch):
    worker = SlicedWorker()
    monkeypatch.setattr(scheduler, "time", types.SimpleNamespace(monotonic=lambda: worker.now))
    return worker


def job(number, owner, slices):
    return Job(number, owner, {}, slices, False, 0.0)


def finish(queue):
    while not queue.idle:
        queue.work()


def test_owners_get_equal_time_however_many_jobs_they_send(worker):
    queue = scheduler.Scheduler(worker)
    for number in range(1, 11):
        queue.take(job(number, "many", 10))
    queue.take(job(11, "one", 20))
    finish(queue)
    assert 18 <= worker.events[:40].count(11) <= 20
    assert (own := [number for number in worker.events if number != 11]) == sorted(own)


def test_a_short_job_passes_a_long_one_at_once(worker):
    queue = scheduler.Scheduler(worker)
    queue.take(job(1, "long", 100))
    for _ in range(50):
        queue.work()
    queue.take(job(2, "short", 2))
    finish(queue)
    assert worker.events[50:53] == [2, 2, 1]


def test_a_dropped_job_stops_and_a_forget_waits_for_earlier_jobs(worker):
    queue, forget = scheduler.Scheduler(worker), Forget([7])
    queue.take(job(1, "a", 100))
    queue.take(job(2, "a", 2))
    queue.take(forget)
    queue.work()
    assert queue.take(Drop(1)) == Drop(1)
    finish(queue)
    assert worker.events == [1, 2, 2, forget]
    assert queue.take(Drop(2)) is None
