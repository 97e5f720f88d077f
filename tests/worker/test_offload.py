import gc
import os
import time

from maskd.worker.offload import Offload


def spin(seconds):
    until = time.process_time() + seconds
    while time.process_time() < until:
        sum(range(10_000))


def test_a_slow_call_leaves_the_worker_even_if_it_makes_garbage():
    def slow():
        kept = [[] for _ in range(2 * gc.get_threshold()[0])]
        spin(0.1)
        return os.getpid(), len(kept)

    def on_collection(*_):
        spin(0.02)

    def job():
        results.append((yield from Offload().run(slow, "owner", 30, lambda: iter([None]))))

    results = []
    gc.callbacks.append(on_collection)
    try:
        for _ in job():
            time.sleep(0.01)
    finally:
        gc.callbacks.remove(on_collection)
    [(pid, _)] = results
    assert (pid != os.getpid(), gc.isenabled()) == (True, True)
    os.waitpid(pid, 0)
