"""What the stall watch concludes from a worker's progress and CPU time, tick by tick."""

import types

import pytest

from maskd.server.processes import stalls

COMPUTING, FROZEN = True, False


@pytest.fixture
def watch(monkeypatch):
    """Takes (progress, CPU seconds) for each tick. Returns the ticks that ran, and the verdicts."""
    timers = []
    loop = types.SimpleNamespace(call_later=lambda _, tick: timers.append(tick) or tick)
    monkeypatch.setattr(stalls, "asyncio", types.SimpleNamespace(get_running_loop=lambda: loop))

    def run(readings, limit=0.25):
        ticks, verdicts = 0, []
        watch = stalls.StallWatch(0, lambda: readings[ticks][0], lambda: limit, verdicts.append)
        monkeypatch.setattr(watch, "_cpu_seconds", lambda: readings[ticks][1])
        watch.arm()
        watch.arm()
        assert len(timers) == 1
        while timers and ticks < len(readings):
            timers.pop()()
            ticks += 1
        timers.clear()
        return ticks, verdicts

    return run


def test_the_watch_stops_once_the_worker_is_idle(watch):
    assert watch([(1, 0), (1, 0), (None, 0), (1, 0)]) == (3, [])


def test_a_call_is_a_stall_once_it_has_used_its_cpu_time(watch):
    assert watch([(1, tick / 16) for tick in range(99)]) == (6, [COMPUTING])


def test_progress_restarts_the_count(watch):
    assert watch([(tick // 5, tick / 16) for tick in range(99)]) == (99, [])


def test_a_worker_that_gets_little_cpu_time_is_neither_stalled_nor_frozen(watch):
    assert watch([(1, tick // 10 / 100) for tick in range(200)]) == (200, [])


@pytest.mark.parametrize(("limit", "ticks"), [(0.25, 21), (2, 41)])
def test_a_worker_without_cpu_time_is_frozen_after_its_limit_or_a_second(watch, limit, ticks):
    assert watch([(1, 7)] * 99, limit) == (ticks, [FROZEN])
