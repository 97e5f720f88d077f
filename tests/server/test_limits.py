import contextlib
import socket
import subprocess
import sys

import psutil
import pytest
from daemons import Daemon, eventually
from support import BYTES, allowed, slow_grammar

import maskd_client as mc
from maskd.server import cpus
from maskd_client._wire.frames import LENGTH
from maskd_client._wire.proto import maskd_pb2 as pb

LIMITS = {
    "grammar-bytes": "200K",
    "nesting": 10,
    "tokenizer-bytes": "8M",
    "tokenizers": 2,
    "connections": 4,
    "sequences": 3,
    "tokens": 20,
    "draft-tokens": 5,
    "queued-compiles": 2,
}
A = BYTES.tokens.index(b"a")


@pytest.fixture(scope="module")
def tight():
    flags = [f"--max-{name}={value}" for name, value in LIMITS.items()]
    with Daemon(*flags, "--compile-memory=64M", "--client-timeout=2", "--workers=1") as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture
def client(tight):
    with mc.connect(tight.target, BYTES, state_cache_bytes=0) as connected:
        yield connected


def test_a_grammar_too_large_is_not_sent(tight, client):
    with tight.frozen(), pytest.raises(mc.GrammarError, match="--max-grammar-bytes"):
        client.compile(mc.Choice(["x" * 300_000]))


@pytest.mark.parametrize("size", [210_000, 3_000_000])
def test_a_grammar_too_large_from_a_client_that_does_not_know_the_limit(client, size):
    client._session.dispatcher.connection.daemon.max_grammar_bytes = 0
    with pytest.raises(mc.GrammarError, match="--max-grammar-bytes"):
        client.compile(mc.Choice(["x" * size]))


@pytest.mark.parametrize(
    "nested",
    [
        lambda n: mc.JsonSchema('{"items": ' * n + "true" + "}" * n),
        lambda n: mc.Regex("(" * n + r"[((]\(" + ")" * n),
        lambda n: mc.Ebnf("root ::= " + "(" * n + '"(("' + ")" * n),
        lambda n: mc.Lark("start: " + "(" * n + '"((" /[(]/' + ")" * n),
    ],
)
def test_a_grammar_too_deep(client, nested):
    assert client.compile(nested(10))
    with pytest.raises(mc.GrammarError, match="--max-nesting"):
        client.compile(nested(11))


def test_a_compile_that_takes_too_much_memory(client):
    greedy = mc.JsonSchema({"enum": [[n] * 30 for n in range(1000)]})
    with pytest.raises(mc.GrammarError, match="--compile-memory"):
        client.compile(greedy)
    assert client.compile(mc.Regex("modest"))


def test_tokenizers_too_large_and_too_many(tight, client):
    with pytest.raises(mc.UsageError, match="--max-tokenizer-bytes"):
        mc.connect(tight.target, mc.Vocabulary([b"a" * 9_000_000, b""], [1]))
    with mc.connect(tight.target, mc.Vocabulary([b"a", b""], [1])):
        with pytest.raises(mc.Overloaded, match="--max-tokenizers"):
            mc.connect(tight.target, mc.Vocabulary([b"b", b""], [1]))
        sessions = tight.log().count("session ended")
    eventually(lambda: tight.log().count("session ended") > sessions)
    workers = len(tight.workers())
    mc.connect(tight.target, mc.Vocabulary([b"b", b""], [1])).close()
    eventually(lambda: len(tight.workers()) == workers)
    assert allowed(client, client.open(client.compile(mc.Regex("a")))) == {A}


def test_too_many_connections(tight):
    with contextlib.ExitStack() as stack, pytest.raises(mc.Overloaded, match="--max-connections"):
        [stack.enter_context(mc.connect(tight.target, BYTES)) for _ in range(5)]


def test_only_the_sequences_past_a_limit_fail(client):
    grammar = client.compile(mc.Regex("a*"))
    fine, long, drafting, extra = seqs = [client.open(grammar) for _ in range(4)]
    fine.accept([A] * 20)
    long.accept([A] * 21)
    assert client.step(seqs, drafts=[[A] * 5, None, [A] * 6, None]).valid() == [5, 0, 0, 0]
    assert fine.error is None
    assert "--max-tokens" in str(long.error)
    assert "--max-draft-tokens" in str(drafting.error)
    assert isinstance(extra.error, mc.Overloaded)
    assert "--max-sequences" in str(extra.error)
    assert A in allowed(client, client.open(grammar))


def test_a_flood_of_compiles_costs_only_its_tenant_and_stops_when_cancelled(tight, vocabulary):
    with mc.connect(tight.target, vocabulary) as client:
        flood = [client.compile_async(slow_grammar(n), tenant="flood") for n in range(5)]
        eventually(lambda: sum(future.done() for future in flood) == 2)
        assert all("--max-queued-compiles" in str(f.exception()) for f in flood if f.done())
        assert client.compile(mc.Regex("quiet"), tenant="quiet")
        assert sum(future.done() for future in flood) == 2
        assert any(map(is_working, tight.children()))
        for future in flood:
            future.cancel()
        eventually(lambda: not any(map(is_working, tight.children())))


def is_working(process):
    with contextlib.suppress(psutil.Error):
        return process.nice() > psutil.Process().nice() and process.cpu_percent(0.2) > 0


@pytest.mark.parametrize("fate", ["kill", "suspend"])
def test_a_client_that_dies_or_freezes_frees_what_it_held(tight, client, fate):
    program = f"""
import maskd_client as mc
client = mc.connect({tight.target!r}, mc.Vocabulary([b"b", b""], [1]))
seqs = [client.open(client.compile(mc.Regex("b+"))) for _ in range(2)]
client.step(seqs).wait()
print(flush=True)
input()
"""
    seen, pipes = len(tight.log()), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as other:
        other.stdout.readline()
        getattr(psutil.Process(other.pid), fate)()
        assert allowed(client, client.open(client.compile(mc.Regex("a")))) == {A}
        eventually(lambda: "ended with 2 sequences open" in tight.log()[seen:])
        other.kill()


@pytest.mark.slow
def test_a_client_that_sends_and_never_reads_is_dropped(tight, client):
    with mc.connect(tight.target, BYTES, recovery_timeout=0) as deaf:
        # Each step is answered with a thousand failures.
        step = pb.Step(sequences=range(1000), keep=[0] * 1000, append_counts=[0] * 1000)
        body = pb.SessionRequest(step=step).SerializeToString()
        connection = deaf._session.dispatcher.connection
        with socket.socket(fileno=socket.dup(connection.link._socket.fileno())) as raw:
            raw.settimeout(30)
            with pytest.raises(ConnectionError):
                [raw.sendall(LENGTH.pack(len(body)) + body) for _ in range(3000)]
        eventually(lambda: connection._session.ended)
        assert "unread" in str(connection._session.ended)
    assert allowed(client, client.open(client.compile(mc.Regex("a")))) == {A}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "max 100000"}, 64),
        ({"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "20000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_cpu_quota_counts(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(cpus.os, "sched_getaffinity", lambda _: range(64))
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": "0::/pod/box"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpus.available(tmp_path) == cores
