"""Daemons that are killed, frozen, replaced and drained."""

import contextlib
import signal
import socket
import time

import psutil
import pytest
from daemons import Daemon, eventually
from support import BYTES, NON_ASCII, allowed, sample

import maskd_client as mc
from maskd_client._step import exchange
from maskd_client._transport import reconnect, targets

STOP = {256}


@pytest.fixture(scope="module")
def pair():
    with Daemon("--listen=127.0.0.1:0", listen=2) as one, Daemon() as other:
        for daemon in (one, other):
            mc.connect(daemon.target, BYTES).close()
        yield one, other
        assert "Traceback" not in one.log() + other.log()


def connect(daemons, **options):
    """With no state cache, so that every step needs a daemon."""
    target = ",".join(daemon.target for daemon in daemons)
    return mc.connect(target, BYTES, state_cache_bytes=0, **options)


def in_use(client, daemons):
    return next(daemon for daemon in daemons if daemon.target == client.address)


def walk(client, seqs, steps, jump):
    """Takes the highest allowed token, and returns every span and mask."""
    seen = []
    for _ in range(steps):
        step = client.step(seqs, jump=jump)
        seen.append((step.forced(), step.bitmask().tolist()))
        for seq in seqs:
            seq.accept([max(allowed(client, seq))])
    return seen


@pytest.mark.parametrize("transport", ["shared_memory", "inline"])
@pytest.mark.slow
def test_a_frozen_daemon_is_left_for_another_with_the_same_masks(pair, transport):
    with connect(pair, step_timeout=0.5, transport=transport) as client:
        grammar = client.compile(mc.JsonSchema(NON_ASCII))
        want = walk(client, [client.open(grammar) for _ in range(3)], 8, jump=True)
        seqs, first = [client.open(grammar) for _ in range(3)], in_use(client, pair)
        got = walk(client, seqs, 3, jump=True)
        with first.frozen():
            got += walk(client, seqs, 5, jump=True)
            assert client.address != first.target
        assert got == want
        assert [seq.error for seq in seqs] == [None] * 3


def test_with_no_daemon_calls_fail_fast_until_one_answers(pair):
    daemon = pair[0]
    with connect([daemon], step_timeout=0.3, recovery_timeout=0.3) as client:
        grammar = client.compile(mc.Regex("[a-z]+"))
        stepping, idle = client.open(grammar), client.open(grammar)
        want = allowed(client, idle)
        with daemon.frozen():
            compiling = client.compile_async(mc.Json())
            assert allowed(client, stepping) == STOP
            assert isinstance(stepping.error, mc.DeadlineExceeded)
            assert isinstance(compiling.exception(30), mc.DaemonError)
            assert client.address is None
            late = client.open(grammar)
            # It has failed before anything waits.
            assert client.step([late])._exchange._has_masks
            with pytest.raises(mc.DaemonError):
                client.compile(mc.Json())
            with pytest.raises(mc.DaemonUnavailable):
                connect([daemon], timeout=0.2)
        eventually(lambda: client.address)
        assert allowed(client, idle) == want
        assert allowed(client, stepping) == STOP


def test_an_old_grammar_is_sent_once_to_a_new_daemon(pair):
    with connect(pair[:1]) as old, connect(pair[1:]) as new:
        grammar = old.compile(mc.JsonSchema({"const": "only here"}), best_effort=True)
        first, second = (new.step([new.open(grammar), new.open(grammar)]) for _ in range(2))
        first.wait()
        second.wait()
        third = new.step([new.open(grammar)])
        assert third.bitmask().any()
    assert (first._exchange._replays, third._exchange._replays) == (1, 0)


def test_a_log_that_no_longer_fits_fails_alone(pair):
    with connect(pair, step_timeout=0.3) as client:
        grammar = client.compile(mc.Regex("[ab]+"))
        seqs = [client.open(grammar), client.open(grammar)]
        for seq, text in zip(seqs, (b"aa", b"ab"), strict=True):
            seq.accept(map(BYTES.tokens.index, (text[:1], text[1:])))
        client.step(seqs).wait()
        # As a daemon of another version might read it.
        grammar._source.regex = "a+"
        with in_use(client, pair).frozen():
            client.step(seqs).wait()
    assert [type(seq.error) for seq in seqs] == [type(None), mc.TokenRejected]


def test_clients_spread_and_pick_up_a_new_address(pair, monkeypatch):
    ranks = [targets.resolve(["unix:a", "unix:b"], bytes([n]))[0].dial for n in range(200)]
    assert 70 < ranks.count("unix:a") < 130
    port = pair[0].addresses[1].rpartition(":")[2]
    records, lookup = ["127.0.0.1"], socket.getaddrinfo
    with Daemon(f"--listen=127.0.0.2:{port}", listen=2):
        monkeypatch.setattr(reconnect, "REBALANCE_SECONDS", 0)
        monkeypatch.setattr(
            socket, "getaddrinfo", lambda _, *a, **k: [lookup(ip, *a, **k)[0] for ip in records]
        )
        clients = [mc.connect(f"pool.test:{port}", BYTES) for _ in range(24)]
        grammar = clients[0].compile(mc.Regex("[a-z]+"))
        seqs = [client.open(grammar) for client in clients]
        before = list(map(allowed, clients, seqs))
        records.append("127.0.0.2")
        eventually(lambda: len({client.address for client in clients}) == 2)
        assert list(map(allowed, clients, seqs)) == before
        for client in clients:
            client.close()


def test_a_killed_daemon_is_waited_for(pair):
    daemon = pair[1]
    with connect([daemon]) as client:
        grammar = client.compile(mc.JsonSchema(NON_ASCII))
        want = sample(client, grammar, seed=0).tokens
        seq = client.open(grammar)
        seq.accept(want[:5])
        masks = client.step([seq.fork()], drafts=[want[5:]]).bitmask()
        with daemon.frozen():
            step, compiling = client.step([seq], drafts=[want[5:]]), client.compile_async(mc.Json())
            daemon.kill()
        daemon.start()
        assert (step.bitmask() == masks).all()
        assert compiling.result().exact
        assert sample(client, grammar, seed=0, jump=True).tokens == want


def test_draining_moves_those_who_can_and_lets_the_others_finish(pair):
    leaving, staying = pair
    clients = iter(lambda: connect(pair), None)
    mover = next(c for c in clients if c.address == leaving.target or c.close())
    with mover, connect([leaving]) as finisher:
        grammar = mover.compile(mc.Regex("[a-z]+"))
        moving, finishing = mover.open(grammar), finisher.open(grammar)
        want = allowed(mover, moving)
        assert allowed(finisher, finishing) == want
        leaving.process.terminate()
        eventually(lambda: mover.address == staying.target)
        assert allowed(mover, moving) == want
        with pytest.raises(mc.DaemonUnavailable, match="draining"):
            connect([leaving], timeout=1)
        assert allowed(finisher, finishing) == want
        finishing.close()
        assert leaving.process.wait(10) == 0


def test_the_grace_period_ends_a_drain():
    with Daemon("--grace-period=2") as daemon, connect([daemon], recovery_timeout=0) as client:
        seq = client.open(client.compile(mc.Regex("a+")))
        allowed(client, seq)
        for process in [*daemon.children(), daemon.process]:
            process.send_signal(signal.SIGTERM)
        time.sleep(0.1)
        assert allowed(client, seq) != STOP
        assert daemon.process.wait(15) == 0
        assert allowed(client, seq) == STOP
        assert isinstance(seq.error, mc.DaemonUnavailable)


@pytest.mark.parametrize("jump", [False, True])
def test_a_long_replay_goes_in_parts_and_changes_nothing(pair, monkeypatch, jump):
    monkeypatch.setattr(exchange, "_REPLAY_TOKENS", 250)
    with connect(pair) as client:
        grammar = client.compile(mc.Regex("(a+(bcd|e))+"))
        seqs = [client.open(grammar) for _ in range(40)]
        for length, seq in enumerate(seqs):
            seq.accept([BYTES.tokens.index(b"a")] * (200 + length))
            seq.accept([BYTES.tokens.index(b"b")] * (length % 2))
        client.step(seqs).wait()
        twins = [seq.fork() for seq in seqs]
        want = walk(client, twins, 2, jump)
        for worker in in_use(client, pair).workers():
            worker.kill()
        assert walk(client, seqs, 2, jump) == want
        assert [(seq.tokens, seq.error) for seq in seqs] == [(twin.tokens, None) for twin in twins]


def test_a_step_whose_sequences_have_all_failed_survives_a_lost_connection(pair, monkeypatch):
    on_reply = exchange.Exchange.on_reply

    def lose_the_masks(self, reply, masks):
        if not reply.failures:
            return on_reply(self, reply, masks)
        on_reply(self, reply, None)
        raise mc.DaemonUnavailable("lost between the failures and the masks")

    monkeypatch.setattr(exchange.Exchange, "on_reply", lose_the_masks)
    with connect(pair) as client:
        seq = client.open(client.compile(mc.Regex("a+")))
        seq.accept([BYTES.tokens.index(b"b")])
        assert allowed(client, seq) == STOP
        assert isinstance(seq.error, mc.TokenRejected)


@pytest.mark.slow
@pytest.mark.parametrize("first_call", ["step", "compile"])
def test_a_daemon_that_answers_pings_but_does_no_work_is_left(pair, first_call):
    with connect(pair, step_timeout=2, recovery_timeout=5) as client:
        seq, stuck = client.open(client.compile(mc.Regex("a+c"))), in_use(client, pair)
        want, children = allowed(client, seq), stuck.children()
        try:
            for child in children:
                child.suspend()
            if first_call == "compile":
                client.compile(mc.Regex("b+ first"), timeout=20)
            assert (allowed(client, seq), seq.error) == (want, None)
            assert client.compile(mc.Regex("b+"), timeout=20)
            assert client.address != stuck.target
            with pytest.raises(mc.DaemonUnavailable, match="cannot start a process"):
                mc.connect(stuck.target, BYTES, timeout=0.5)
        finally:
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.resume()
    with connect([stuck], timeout=30) as client:
        assert allowed(client, client.open(client.compile(mc.Regex("a+c")))) == want
