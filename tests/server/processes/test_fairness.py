"""A slow grammar, a paused worker and a long job, each beside a neighbour that must not notice."""

import json
import time

import psutil
import pytest
from daemons import Daemon, eventually
from support import AMBIGUOUS, STALL, allowed, encode, stalling, tokens_of

import maskd_client as mc
from maskd.cli.main import main

EOS = 2
WORDS = mc.Regex("[a-z ]+")
BACKTRACKING = {"type": "string", "pattern": r"^(a+)+\1b$|^a+c$"}


@pytest.fixture(scope="module")
def shared():
    with Daemon("--workers=1") as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture
def connect(shared, vocabulary):
    """With the engines' timeouts, and no cache to hide a slow worker."""
    clients = []

    def connected(**options):
        defaults = {"step_timeout": 2, "recovery_timeout": 2, "state_cache_bytes": 0}
        clients.append(mc.connect(shared.target, vocabulary, **defaults | options))
        return clients[-1]

    yield connected
    for client in clients:
        client.close()


@pytest.fixture
def status(shared, capsys):
    def read():
        assert main(["status", "--json", "--target", shared.target]) == 0
        return json.loads(capsys.readouterr().out)[0]

    return read


def test_a_slow_sequence_is_skipped_and_answered_alone(shared, connect, tokenizer, status, capsys):
    client, [word] = connect(step_timeout=30), encode(tokenizer, " a")
    usual, slow = client.open(client.compile(WORDS)), client.open(client.compile(*AMBIGUOUS))
    expected = allowed(client, usual)
    while not (step := client.step([usual, slow], skip_slow=True)).skipped():
        slow.accept([word])
    assert step.skipped() == [1]
    assert [set(tokens_of(row)) for row in step.bitmask()] == [expected, {EOS}]
    assert slow.error is None

    # Its own worker starts with its first step there.
    assert word in allowed(client, slow)
    slow.accept([word])
    [aside] = shared.workers(aside=True)
    aside.suspend()
    assert client.step([slow, usual], skip_slow=True).skipped() == [0]
    alone = client.step([slow])
    assert allowed(client, usual) == expected
    assert not alone.ready()
    aside.resume()
    eventually(alone.ready)
    assert (word in tokens_of(alone.bitmask()[0]), slow.error) == (True, None)

    [costly] = [cost for cost in status()["costliest"] if cost["set_aside"]]
    assert costly["id"] == slow._grammar.id
    main(["status", "--target", shared.target])
    assert "set aside" in capsys.readouterr().out


def test_a_stall_is_caught_in_time_and_bars_the_grammar_for_its_tenant_alone(connect, tokenizer):
    client, neighbour = connect(), connect()
    healthy, spec = neighbour.open(neighbour.compile(WORDS, "xgrammar")), stalling("v")
    culprit = client.open(client.compile(*spec, tenant="careless"))
    culprit.accept(encode(tokenizer, STALL))
    for _ in range(3):
        step = client.step([attempt := culprit.fork()])
        while not step.ready():
            assert len(allowed(neighbour, healthy)) > 1
        step.wait()
        # A busy machine may need longer than the step for the verdict.
        if not isinstance(attempt.error, mc.DeadlineExceeded):
            break
    eventually(lambda: neighbour_sees_refusal(neighbour, spec))
    assert len(allowed(neighbour, neighbour.open(neighbour.compile(*spec, tenant="other")))) > 1


def neighbour_sees_refusal(client, spec):
    client._session.grammars.clear()
    return "quarantined" in str(client.compile_async(*spec, tenant="careless").exception())


def test_a_paused_worker_is_replaced_and_nothing_is_barred(shared, connect, status):
    client = connect(step_timeout=2.5)
    seq = client.open(grammar := client.compile(mc.Regex("[a-p ]+")))
    expected, paused = allowed(client, seq), shared.workers(aside=False)
    for worker in paused:
        worker.suspend()
    assert allowed(client, seq) == expected
    assert grammar.id not in [entry["id"] for entry in status()["quarantined"]]
    for worker in filter(psutil.Process.is_running, paused):
        worker.resume()


def test_a_slow_validation_delays_nothing_else_and_has_a_limit(vocabulary, tokenizer):
    with Daemon("--workers=1", "--stall-timeout=1") as daemon:
        with mc.connect(daemon.target, vocabulary, step_timeout=120) as client:
            validate_beside_others(client, tokenizer, *daemon.workers())
        assert "killing" not in daemon.log()


def validate_beside_others(client, tokenizer, worker):
    grammar = client.compile(mc.JsonSchema(BACKTRACKING), best_effort=True)

    def ending(text):
        seq = client.open(grammar)
        seq.accept([*encode(tokenizer, json.dumps(text)), EOS])
        return seq

    step = client.step([slow := ending("a" * 60)])
    eventually(worker.children)
    [validating] = worker.children()
    validating.suspend()
    # The same connection, grammar and worker. The last two are too slow for the worker itself.
    assert allowed(client, client.open(grammar))
    assert ending("aab").error is None
    assert "violates pattern" in str(ending("a" * 19).error)
    assert ending("a" * 19 + "c").error is None
    assert not step.ready()
    validating.resume()
    assert isinstance(slow.error, mc.ValidationFailed)
    assert "over 1 s (--stall-timeout)" in str(slow.error)
    eventually(lambda: not worker.children())
    # The grammar is neither quarantined nor set aside.
    step = client.step([later := client.open(grammar)], skip_slow=True)
    assert (step.skipped(), later.error) == ([], None)


def test_a_long_forced_text_comes_as_several_spans(connect, backend):
    client = connect(step_timeout=30)
    schema = {"type": "array", "items": {"type": "null"}, "minItems": 20_000}
    seq = client.open(client.compile(mc.JsonSchema(schema, "spaced"), backend))
    for _ in range(3):
        step = client.step([seq], jump=True)
        assert len(step.forced()[0]) < 5000
        seq.accept([max(tokens_of(step.bitmask()[0]))])
    assert seq.error is None
    assert ("[" + "null, " * 20_000).encode().startswith(client.vocabulary.decode(seq.tokens))


def test_a_long_job_lets_others_pass_and_is_dropped_with_its_client(shared, connect, tokenizer):
    busy, neighbour = connect(step_timeout=300), connect()
    healthy = neighbour.open(neighbour.compile(WORDS))
    # Each mask is quick, but there are half a million of them.
    grammar, draft = busy.compile(mc.Regex("[a-z]{0,5000}")), encode(tokenizer, "a") * 4000
    step = busy.step([busy.open(grammar) for _ in range(128)], drafts=[draft] * 128)
    for _ in range(20):
        assert len(allowed(neighbour, healthy)) > 1
    assert not step.ready()
    busy.close()

    def is_idle():
        before = [worker.cpu_times() for worker in shared.workers(aside=False)]
        time.sleep(0.2)
        return before == [worker.cpu_times() for worker in shared.workers(aside=False)]

    eventually(is_idle, 5)


def test_no_process_loads_torch_and_xgrammar_waits_until_a_grammar_needs_it(vocabulary):
    def libraries():
        processes = [psutil.Process(daemon.process.pid), *daemon.children()]
        return " ".join(entry.path for process in processes for entry in process.memory_maps())

    with Daemon() as daemon, mc.connect(daemon.target, vocabulary) as client:
        assert allowed(client, client.open(client.compile(mc.Json())))
        assert "xgrammar" not in libraries()
        assert allowed(client, client.open(client.compile(WORDS, "xgrammar")))
        assert "xgrammar" in libraries()
        assert "libtorch" not in libraries()
