"""`make soak`: a slow neighbour, a long replay and a restart. Times are printed, never asserted."""

import contextlib
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from daemons import Daemon
from support import AMBIGUOUS, STALL, allowed, closed, encode, stalling
from test_soak import batch_of, replay

import maskd_client as mc

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1500)]

ENGINE = {"step_timeout": 2, "recovery_timeout": 2, "state_cache_bytes": 0}
# Each load's grammar and backend, its sequences, its first text, and the token that it repeats.
LOADS = {
    "an ambiguous grammar": (AMBIGUOUS, 20, " a", " a"),
    "a grammar that stalls": (stalling("q"), 4, STALL, " a"),
    "1,000 ordinary sequences": ((mc.Regex("[a-z ]{0,100000}"), "auto"), 1000, " a", " a"),
}


def load(target, vocabulary, spec, count, first, token, running):
    """In a process of its own, so that it does not take the neighbour's interpreter."""
    client = mc.connect(target, vocabulary, state_cache_bytes=0)
    for tenant in range(sys.maxsize):
        # A new tenant escapes the quarantine.
        grammar = client.compile(*spec, tenant=f"{os.getpid()}-{tenant}")
        seqs = [client.open(grammar) for _ in range(count)]
        running.set()
        for position in range(1000):
            if not (seqs := [seq for seq in seqs if seq.error is None]):
                break
            for seq in seqs:
                seq.accept(token if position else first)
            client.step(seqs).wait()


@pytest.mark.parametrize("name", LOADS)
def test_a_neighbour_never_fails(tokenizer, vocabulary, name):
    spec, count, *texts = LOADS[name]
    context, times = multiprocessing.get_context("spawn"), {"quiet": [], "loaded": []}
    with (
        Daemon("--log-level=info") as daemon,
        mc.connect(daemon.target, vocabulary, **ENGINE) as client,
    ):
        rows, running = batch_of(client, tokenizer, 16), context.Event()
        want, tokens = replay(client, rows), [encode(tokenizer, text) for text in texts]
        for phase in ["quiet", "loaded"] * 2:
            with contextlib.ExitStack() as stack:
                if phase == "loaded":
                    arguments = daemon.target, vocabulary, spec, count, *tokens, running
                    (process := context.Process(target=load, args=arguments)).start()
                    stack.callback(process.kill)
                    assert running.wait(120)
                    running.clear()
                until = time.monotonic() + 8
                while time.monotonic() < until:
                    assert replay(client, rows, times[phase].append) == want
                assert phase == "quiet" or process.is_alive()
            for worker in daemon.workers(aside=True):
                worker.kill()
        assert "Traceback" not in daemon.log()
    quiet, loaded = (1000 * np.percentile(times[phase], 99) for phase in times)
    print(
        f"\np99 step: {quiet:.1f} ms quiet, {loaded:.1f} ms beside {name} "
        f"({loaded / quiet:.2f} times); slowest {1000 * max(times['loaded']):.0f} ms"
    )


def test_long_sequences_live_through_a_restart(tokenizer, vocabulary):
    words = encode(tokenizer, " the quick brown fox jumps" * 10_000)[:50_000]
    with (
        Daemon("--log-level=info") as daemon,
        mc.connect(daemon.target, vocabulary, **ENGINE) as client,
    ):
        grammar = client.compile(mc.JsonSchema({"type": "string"}))
        (first := client.open(grammar)).accept([*encode(tokenizer, '"'), *words])
        want = client.step([first]).bitmask()
        seqs = [first.fork() for _ in range(128)]
        daemon.kill()
        began = time.monotonic()
        daemon.start()
        masks = client.step(seqs).bitmask()
        assert [seq.error for seq in seqs] == [None] * 128
        assert (masks == want).all()
        seconds = time.monotonic() - began
        processes = [psutil.Process(daemon.process.pid), *daemon.children()]
        memory = sum(process.memory_full_info().pss for process in processes) >> 20
    print(f"\n128 sequences of {len(words)} tokens replayed in {seconds:.1f} s, {memory} MB")


def test_a_restart_beside_the_import_of_xgrammar(vocabulary):
    times = {"import xgrammar": [], "listening": [], "next mask": []}
    with (
        Daemon("--log-level=info") as daemon,
        mc.connect(daemon.target, vocabulary, **ENGINE) as client,
    ):
        seq = client.open(client.compile(mc.Json()))
        want = allowed(client, seq)
        for _ in range(7):
            began = time.monotonic()
            subprocess.run([sys.executable, "-c", "import xgrammar"], check=True)
            times["import xgrammar"].append(time.monotonic() - began)
            daemon.kill()
            began = time.monotonic()
            daemon.start()
            times["listening"].append(time.monotonic() - began)
            assert allowed(client, seq) == want
            times["next mask"].append(time.monotonic() - began)
    peer = statistics.median(times["import xgrammar"])
    for name, seconds in times.items():
        print(
            f"\n{name}: {(median := statistics.median(seconds)):.2f} s ({median / peer:.2f})",
            end="",
        )


def test_long_outputs_on_a_busy_machine_set_nothing_aside(tokenizer, vocabulary):
    """Their states make each full garbage collection long, and other processes take the cores."""
    rows = {"type": "array", "items": {"type": "object"}}
    tools = mc.Tools(
        [{"name": "save", "parameters": closed(rows=rows)}], "required", format="hermes"
    )

    def call(n):
        saved = [{f"name{n}": f"row {i}", f"k{i}": i, "ok": True} for i in range(110)]
        text = json.dumps({"name": "save", "arguments": {"rows": saved}})
        return [*encode(tokenizer, f"<tool_call>\n{text}\n</tool_call>"), tokenizer.eos_token_id]

    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon("--workers=1", "--log-level=info"))
        client = stack.enter_context(mc.connect(daemon.target, vocabulary, **ENGINE))
        for _ in range(2):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(busy.kill)
        grammar, outputs = client.compile(tools), list(map(call, range(64)))
        seqs = [client.open(grammar, spans=False) for _ in outputs]
        for position in range(max(map(len, outputs))):
            live = [pair for pair in zip(seqs, outputs, strict=True) if not pair[0].finished]
            client.step([seq for seq, _ in live]).wait()
            for seq, tokens in live:
                assert seq.error is None
                seq.accept([tokens[position]])
        assert [(seq.finished, seq.error) for seq in seqs] == [(True, None)] * 64
        assert "set aside" not in daemon.log()
    print(f"\n64 outputs of {len(outputs[0])} tokens beside two busy processes: none failed")
