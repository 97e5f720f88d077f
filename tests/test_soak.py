"""`make soak`: bounded load on loopback. Times are printed, never asserted."""

import contextlib
import itertools
import multiprocessing
import random
import resource
import statistics
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import fuzzing
import numpy as np
import psutil
import pytest
from daemons import Daemon, eventually
from support import BYTES, closed, slow_grammar, tokens_of

import maskd_client as mc
from maskd.bench import corpus
from maskd.worker.memory import resident_bytes

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1500)]

CLIENTS, BATCH, KILLS = 4, 50, 20


def documents(tokenizer):
    return [(c.schema, corpus.encode(tokenizer, d)) for c in corpus.built_in() for d in c.documents]


def replay(client, rows, on_step=lambda seconds: None):
    """Generates each row's document, and returns a checksum of every span and mask."""
    seqs, sums = [client.open(grammar) for grammar, _ in rows], [0] * len(rows)
    while live := [row for row, seq in enumerate(seqs) if not seq.finished]:
        began = time.perf_counter()
        step = client.step([seqs[row] for row in live], jump=True)
        spans, masks = step.forced(), step.bitmask()
        on_step(time.perf_counter() - began)
        for row, span, mask in zip(live, spans, masks, strict=True):
            assert seqs[row].error is None
            sums[row] = zlib.crc32(mask.tobytes() + str(span).encode(), sums[row])
            seqs[row].accept([rows[row][1][len(seqs[row].tokens)]])
    return sums


def batch_of(client, tokenizer, size):
    compiled = [(client.compile(mc.JsonSchema(s)), tokens) for s, tokens in documents(tokenizer)]
    return list(itertools.islice(itertools.cycle(compiled), size))


def test_generations_live_through_kills_and_a_rolling_restart(tokenizer, vocabulary):
    with contextlib.ExitStack() as stack:
        daemons = [stack.enter_context(Daemon("--workers=2")) for _ in range(2)]
        target = ",".join(daemon.target for daemon in daemons)
        # Every other client has no state cache, so that each fault meets steps in flight.
        caches = [{"state_cache_bytes": 0} if n % 2 else {} for n in range(CLIENTS)]
        clients = [stack.enter_context(mc.connect(target, vocabulary, **cache)) for cache in caches]
        rows = batch_of(clients[0], tokenizer, BATCH)
        want, stop, times = replay(clients[0], rows), threading.Event(), []

        def generate(client):
            finished = 0
            while not stop.is_set():
                assert replay(client, rows, times.append) == want
                finished += BATCH
            return finished

        def worst_step_after(action):
            seen = len(times)
            action()
            settled = len(times) + 40 * CLIENTS
            eventually(lambda: len(times) > settled or any(run.done() for run in runs), 120)
            return max(times[seen:])

        def restart(daemon, end):
            end()
            daemon.process.wait(40)
            daemon.start()
            mc.connect(daemon.target, vocabulary).close()

        rng, worst = random.Random(0), {"worker": [], "daemon": [], "drain": []}
        with ThreadPoolExecutor(CLIENTS) as threads:
            runs = [threads.submit(generate, client) for client in clients]
            try:
                for kill in range(KILLS):
                    address = rng.choice([client.address for client in clients])
                    daemon = next(d for d in daemons if d.target == address)
                    if kill % 2:
                        worst["daemon"].append(
                            worst_step_after(lambda d=daemon: restart(d, d.kill))
                        )
                    else:
                        worst["worker"].append(worst_step_after(rng.choice(daemon.workers()).kill))
                for d in daemons:
                    worst["drain"].append(
                        worst_step_after(lambda d=d: restart(d, d.process.terminate))
                    )
            finally:
                stop.set()
            finished = sum(run.result() for run in runs)
        assert "Traceback" not in daemons[0].log() + daemons[1].log()
    print(f"\n{finished} generations, {CLIENTS * BATCH} at once: none lost, every mask the same")
    print(f"a usual step: {1000 * statistics.median(times):.1f} ms")
    for kind, steps in worst.items():
        print(
            f"slowest step per {kind} loss: median {statistics.median(steps):.2f} s, "
            f"most {max(steps):.2f} s"
        )


def harass(target, vocabulary, on, refusals):
    """In a process of its own, so that it does not take the healthy client's interpreter."""
    client, seeds = mc.connect(target, vocabulary), itertools.count()

    def send(make):
        while on.wait():
            refusals.put(type(client.compile_async(make(next(seeds))).exception()))
            time.sleep(0.05)

    for make in (slow_grammar, slow_grammar, lambda n: mc.JsonSchema({"$ref": f"#/{n}"})):
        threading.Thread(target=send, args=[make]).start()
    refusals.put(None)
    # The queue stops sending once this thread returns.
    threading.Event().wait()


def test_a_healthy_client_beside_bad_grammars(tokenizer, vocabulary):
    context = multiprocessing.get_context("spawn")
    on, refusals, times = context.Event(), context.Queue(), {"quiet": [], "noisy": []}
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon("--compile-timeout=2", "--log-level=info"))
        healthy = stack.enter_context(mc.connect(daemon.target, vocabulary, state_cache_bytes=0))
        noisy = context.Process(target=harass, args=(daemon.target, vocabulary, on, refusals))
        noisy.start()
        stack.callback(noisy.kill)
        refusals.get(timeout=60)
        rows = batch_of(healthy, tokenizer, 16)
        want = replay(healthy, rows)
        for name in ["quiet", "noisy"] * 3:
            if name == "noisy":
                on.set()
            until = time.monotonic() + 5
            while time.monotonic() < until:
                assert replay(healthy, rows, times[name].append) == want
            on.clear()
            time.sleep(4 if name == "noisy" else 0)
        refused = [refusals.get(timeout=5) for _ in range(refusals.qsize())]
    assert set(refused) == {mc.GrammarError}
    quiet, loud = (1000 * np.percentile(times[name], 99) for name in times)
    print(
        f"\np99 step: {quiet:.1f} ms quiet, {loud:.1f} ms "
        f"beside {len(refused)} bad compiles ({loud / quiet:.2f} times)"
    )


def is_level(sizes):
    """The caches have filled by the third of five readings. Then it may grow by 1% in each."""
    return sizes[4] <= 1.02 * sizes[2]


def test_resources_are_level(tokenizer, vocabulary):
    def usage(daemon):
        processes = [psutil.Process(daemon.process.pid), *daemon.children()]
        # Compilers and the deriver are replaced when they have grown, so theirs goes up and down.
        lasting = [p for p in processes if p.nice() == processes[0].nice()]
        # Workers give freed memory back once they are idle.
        time.sleep(2)
        memory = sum(resident_bytes(p.pid) for p in lasting)
        maps = [m for m in processes[0].memory_maps(False) if ".table" in m.path]
        return memory >> 20, sum(p.num_fds() for p in processes), sum(m.size for m in maps) >> 20

    readings = []
    # Each compiler has caches of its own, and those of a second would fill too slowly.
    with Daemon("--cache-bytes=16M", "--compilers=1", "--log-level=info") as daemon:
        for fifth in range(5):
            with mc.connect(daemon.target, vocabulary) as client:
                for n in range(2500 * fifth, 2500 * fifth + 2500):
                    # Every schema is new, and their sizes are alike in each fifth.
                    schema = closed(
                        **{
                            f"k{n}": {"enum": [f"a{n}", f"b{n}"]},
                            "n": {"type": "integer", "maximum": 1000 + 37 * n % 9000},
                        }
                    )
                    # xgrammar would take 0.1 s over a free layout.
                    how = ("spaced", "xgrammar") if n % 4 == 1 else ("auto", "auto")
                    grammar = client.compile(mc.JsonSchema(schema, how[0]), how[1])
                    seqs = [client.open(grammar) for _ in range(5)]
                    for _ in range(3):
                        choices = tokens_of(client.step(seqs, jump=True).bitmask()[0])
                        for seq in seqs:
                            seq.accept(choices[:1])
                    assert not any(seq.error for seq in seqs)
                readings.append(usage(daemon))
                print(
                    f"\n{12_500 * (fifth + 1)} sequences: %d MB, %d descriptors, %d MB shared"
                    % readings[-1],
                    end="",
                )
    memory, descriptors, shared = zip(*readings, strict=True)
    assert is_level(memory)
    assert not is_level([size * 1.02**fifth for fifth, size in enumerate(memory)])
    assert max(descriptors) - min(descriptors) <= 4
    assert len(set(shared)) == 1


def test_damaged_input_under_a_memory_cap():
    flags = ["--compile-memory=512M", "--compile-timeout=10", "--log-level=info"]
    with Daemon(*flags) as daemon, mc.connect(daemon.target, BYTES) as client:
        for process in [psutil.Process(daemon.process.pid), *daemon.workers()]:
            process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + (1 << 30),) * 2)
        print("\ngrammars:", dict(fuzzing.grammars(client, range(6000))))
        grammar = client.compile(mc.Regex("[ab]+"))
        print("messages:", dict(fuzzing.messages(daemon.target, grammar, range(6000))))
        assert "Traceback" not in daemon.log()
        assert "a worker ended" not in daemon.log()
