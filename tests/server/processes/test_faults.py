"""Real processes, killed and frozen."""

import asyncio
import contextlib
import dataclasses
import os
import re
import threading
import time

import psutil
import pytest
from daemons import Daemon, eventually
from in_process import VOCAB
from support import NON_ASCII, STALL, allowed, sample, stalling, tokens_of

import maskd_client as mc
from maskd.cli.main import main
from maskd.server.masks import shared_file
from maskd.server.processes.forker import Forker

EOS = 2


@pytest.fixture(scope="module")
def fragile():
    with Daemon("--workers=2", "--stall-timeout=1.5", "--quarantine=4") as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture
def client(fragile, tokenizer):
    with mc.connect(fragile.target, tokenizer, state_cache_bytes=0) as connected:
        eventually(lambda: len(fragile.workers()) >= 2)
        yield connected


def spread(client, spec, count):
    """Sequences on both workers, once both hold the grammar."""
    grammar = client.compile(spec)
    sample(client, grammar, seed=0)
    seqs = [client.open(grammar) for _ in range(count)]
    client.step(seqs).wait()
    return seqs


@pytest.mark.parametrize("jump", [False, True])
def test_the_sequences_of_a_killed_worker_are_replayed(fragile, client, jump):
    seqs = spread(client, mc.JsonSchema(NON_ASCII), 4)
    twins = [seq.fork() for seq in seqs]
    expected = client.step(twins, jump=jump)
    expected.wait()
    for worker in fragile.workers():
        worker.suspend()
    step = client.step(seqs, jump=jump)
    for worker in fragile.workers():
        worker.kill()
    assert step.forced() == expected.forced()
    assert (step.bitmask() == expected.bitmask()).all()
    assert [(seq.tokens, seq.error) for seq in seqs] == [(twin.tokens, None) for twin in twins]


@pytest.mark.slow
def test_a_sequence_that_stalls_its_worker_fails_alone(fragile, client, tokenizer, capsys):
    healthy = spread(client, mc.JsonSchema(NON_ASCII), 4)
    expected, grammar = allowed(client, healthy[0]), client.compile(*stalling("z"))
    culprit, siblings = client.open(grammar), [client.open(grammar) for _ in range(2)]
    client.step(siblings).wait()
    culprit.accept(tokenizer.encode(STALL))
    masks = client.step([*healthy, culprit]).bitmask()
    assert "--stall-timeout" in str(culprit.error)
    assert [set(tokens_of(row)) for row in masks] == [expected] * 4 + [{EOS}]
    assert [seq.error for seq in healthy] == [None] * 4

    with pytest.raises(mc.GrammarError, match="quarantined"):
        client.compile(*stalling("z"))
    assert main(["status", "--target", fragile.target]) == 0
    assert re.search(f"quarantined: {grammar.id[:12]}, [0-4] s left", capsys.readouterr().out)
    newcomer = client.open(grammar)
    client.step([newcomer, *siblings]).wait()
    assert "quarantined" in str(newcomer.error)
    assert [seq.error for seq in siblings] == [None] * 2
    eventually(lambda: allowed(client, client.open(grammar)) != {EOS})


def test_a_sequence_is_blamed_for_a_crash_only_if_its_replay_crashes_too(
    fragile, client, tokenizer
):
    grammar = client.compile(*stalling("w"))
    healthy, culprit = spread(client, mc.JsonSchema(NON_ASCII), 4), client.open(grammar)
    culprit.accept(tokenizer.encode(STALL))
    waiting = threading.Thread(target=client.step([*healthy, culprit]).wait)
    waiting.start()
    kills = 0
    while waiting.is_alive():
        for worker in fragile.workers(aside=True):
            with contextlib.suppress(psutil.Error):
                if is_stuck(worker):
                    worker.kill()
                    kills += 1
    assert (kills, str(culprit.error)) == (2, "the sequence crashed its worker")
    assert [seq.error for seq in healthy] == [None] * 4
    assert f'quarantined for 4 s grammar="{grammar.id[:12]}"' in fragile.log()


def is_stuck(worker):
    """By its first thread, which runs steps. Others load grammars."""
    before = worker.threads()[0].user_time
    time.sleep(0.3)
    return worker.threads()[0].user_time - before > 0.05


def test_past_the_deadline_only_the_late_sequences_fail(fragile, client):
    with mc.connect(
        fragile.target, client.vocabulary, step_timeout=0.7, state_cache_bytes=0
    ) as hurried:
        seqs = spread(hurried, mc.JsonSchema(NON_ASCII), 8)
        frozen = fragile.workers()[0]
        frozen.suspend()
        hurried.step(seqs, jump=True).wait()
        frozen.resume()
    assert {type(seq.error) for seq in seqs} == {type(None), mc.DeadlineExceeded}


def test_a_killed_compiler_is_replaced(fragile, client):
    client.compile(mc.Regex("first"))
    compilers = [child for child in fragile.children() if child.nice() > psutil.Process().nice()]
    assert compilers
    for compiler in compilers:
        compiler.kill()
    psutil.wait_procs(compilers, 10)
    assert client.compile(mc.Regex("second"))


def test_a_killed_daemon_fails_closed_and_leaves_nothing_running(vocabulary):
    with Daemon() as doomed, contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(
                mc.connect(
                    doomed.target,
                    vocabulary,
                    transport=transport,
                    recovery_timeout=0.2,
                    state_cache_bytes=0,
                )
            )
            for transport in ("shared_memory", "inline")
        ]
        grammar, children = clients[0].compile(mc.Regex("[a-z]+")), doomed.children()
        assert "xgrammar" not in str(psutil.Process(doomed.process.pid).memory_maps())
        shared_file.sweep(doomed.folder)
        assert len(list(doomed.folder.glob("*.table"))) == 1
        doomed.process.kill()
        doomed.process.wait()
        for client in clients:
            seq = client.open(grammar)
            assert allowed(client, seq) == {EOS}
            assert isinstance(seq.error, mc.DaemonUnavailable)
            with pytest.raises(mc.DaemonUnavailable):
                client.compile(mc.Json())
        eventually(lambda: not any(map(is_running, children)))
        shared_file.sweep(doomed.folder)
        assert not list(doomed.folder.glob("*.table*"))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_a_forker_that_has_ended_is_not_signalled(monkeypatch):
    """Another process may have its id by then."""

    async def main():
        forker = Forker(dataclasses.replace(VOCAB), 1)
        await forker._started()
        process = forker._running[0]
        process.kill()
        eventually(lambda: not psutil.pid_exists(process.pid))
        with monkeypatch.context() as patch:
            patch.setattr(os, "kill", lambda *signalled: pytest.fail(f"signalled {signalled}"))
            await asyncio.sleep(0.1)
            forker.close()
        assert forker._running is None

    asyncio.run(main())
