"""Metrics, logs, `maskd status` and `maskd health`."""

import json
import urllib.request

import prometheus_client
import psutil
import pytest
from daemons import Daemon, eventually
from prometheus_client.parser import text_string_to_metric_families
from support import BYTES, PERSON, allowed, sample

import maskd_client as mc
from maskd.cli.main import main


@pytest.fixture(scope="module")
def watched():
    with Daemon("--metrics-listen=127.0.0.1:0", "--log-json", "--workers=1", listen=2) as running:
        yield running


@pytest.fixture(scope="module")
def client(watched):
    with mc.connect(watched.target, BYTES, state_cache_bytes=0) as connected:
        yield connected


def metrics(daemon):
    with urllib.request.urlopen(daemon.addresses[1]) as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return {":".join([s.name.removeprefix("maskd_"), *s.labels.values()]): s.value for s in samples}


def test_the_metrics_count_what_happened(watched, client):
    grammar = client.compile(mc.Regex("abc[de]"))
    client.compile(mc.Regex("abc[de]"))
    for spec in (mc.Regex("("), mc.JsonSchema({"type": "array", "uniqueItems": True})):
        client.compile_async(spec).exception()
    seq = sample(client, grammar, 0, jump=True)
    held = client.open(grammar)
    allowed(client, held)
    watched.workers()[0].kill()
    allowed(client, held)
    seq.close()
    eventually(lambda: metrics(watched)["open_sequences"] == 1)
    found = metrics(watched)
    expected = {
        "tokens_total:forced": 3,
        "tokens_total:sampled": 1,
        "cache_lookups_total:miss": 3,
        "refusals_total:invalid": 1,
        "refusals_total:keyword": 1,
        "compile_duration_seconds_count:llguidance": 1,
        "table_lookups_total:miss": 2,
        "mask_bytes_total:shared_memory": 2 * 36,
        "worker_restarts_total": 1,
        "replays_total": 1,
        "sequence_failures_total:unknown_sequence": 1,
        "step_duration_seconds_count": 5,
        "connections": 1,
    }
    assert {name: found[name] for name in expected} == expected


def test_the_client_counts_in_the_engines_registry(client):
    def value(name, **labels):
        return (
            prometheus_client.REGISTRY.get_sample_value(f"maskd_client_{name}_total", labels) or 0
        )

    before = value("failures", cause="TokenRejected")
    with pytest.raises(mc.TokenRejected):
        client.open(client.compile(mc.Regex("a"))).accept([999])
    eventually(lambda: value("failures", cause="TokenRejected") > before)
    assert value("wait_seconds", **{"for": "masks"}) > 0


def test_the_log_has_the_request_id_and_the_grammars_hash(watched, client):
    grammar = client.compile(mc.Regex("a"))
    seq = client.open(grammar, request_id='chat\n"1"')
    seq.accept([0])
    client.step([seq]).wait()
    client.compile_async(mc.Regex("["), request_id="chat-2").exception()
    lines = {line.get("request_id"): line for line in map(json.loads, watched.log().splitlines())}
    assert (lines['chat\n"1"']["grammar"], lines['chat\n"1"']["cause"]) == (
        grammar.id[:12],
        "token_rejected",
    )
    assert (lines["chat-2"]["message"], len(lines["chat-2"]["grammar"])) == ("refused", 12)


def test_status_shows_the_costliest_grammars(watched, client, capsys):
    grammar = client.compile(mc.JsonSchema(PERSON))
    for _ in range(100):
        client.step([client.open(grammar) for _ in range(50)]).wait()
    assert main(["status", "--target", watched.target, "--json"]) == 0
    [status] = json.loads(capsys.readouterr().out)
    assert (status["costliest"][0]["id"], status["connections"]) == (grammar.id, 1)
    assert status["costliest"][0]["step_seconds"] > 0
    assert (status["version"], status["queued_compiles"]) == (mc.__version__, 0)
    assert (
        status["uptime_seconds"] > 0 < status["cache_bytes"] < status["cache_limit_bytes"] == 2**30
    )
    assert main(["status", "--target", f"{watched.target},unix:nowhere"]) == 1
    report = capsys.readouterr().out
    assert f"{grammar.id[:12]}  llguidance" in report
    assert "no daemon answers at unix:nowhere" in report


def test_the_server_logs_its_clients_version_and_loads_no_grammar_library(watched, client):
    assert f"a client of version {mc.__version__!r}" in watched.log()
    libraries = " ".join(m.path for m in psutil.Process(watched.process.pid).memory_maps())
    assert "cygrpc" in libraries
    assert not any(name in libraries for name in ("xgrammar", "llguidance", "libtorch"))


def test_health_is_a_probe(watched, client, monkeypatch):
    monkeypatch.setenv("MASKD_LISTEN", f"{watched.target},0.0.0.0:1")
    assert main(["health"]) == 0
    assert main(["health", "--live", "--target=unix:nowhere"]) == 1
    busy = client.open(client.compile(mc.Regex("a")))
    allowed(client, busy)
    watched.process.terminate()
    eventually(lambda: main(["health"]) == 1)
    assert main(["health", "--live"]) == 0
