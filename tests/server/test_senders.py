"""Whose request it is, in the daemon's log, metrics and status."""

import json
import urllib.request

import pytest
from daemons import Daemon
from prometheus_client.parser import text_string_to_metric_families
from support import BYTES

import maskd_client as mc
from maskd.cli.main import main
from maskd_client._wire.labels import MAX_SCHEMAS, MAX_TENANTS, OTHER, Labels

ODD = 'a"} 1\n\x1b[2J[red]%s{x}'


@pytest.fixture(scope="module")
def watched():
    with Daemon("--metrics-listen=127.0.0.1:0", "--log-json", "--workers=1", listen=2) as running:
        yield running


@pytest.fixture
def client(watched):
    with mc.connect(watched.target, BYTES, state_cache_bytes=0) as connected:
        yield connected


def series(daemon, name):
    with urllib.request.urlopen(daemon.addresses[1]) as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    return [sample for family in families for sample in family.samples if sample.name == name]


def fail(client, **names):
    client.compile_async(mc.Regex("("), request_id="refused", **names).exception()
    seq = client.open(client.compile(mc.Regex("a"), **names), request_id="failed")
    seq.accept([0])
    client.step([seq]).wait()


def test_names_reach_the_log_the_metrics_and_the_status_as_text(watched, client, capsys):
    # The second compile is answered by the client's cache, and still has its own names.
    client.compile(mc.Regex("a"), tenant="first", name="one")
    fail(client, tenant=ODD, name=ODD)
    lines = {line["message"]: line for line in map(json.loads, watched.log().splitlines())}
    for message in ("refused", "a sequence failed"):
        assert (lines[message]["tenant"], lines[message]["schema"]) == (ODD, ODD)
    label = ODD.replace("\n\x1b", "\ufffd\ufffd")
    assert {tuple(s.labels.values()) for s in series(watched, "maskd_tenant_events_total")} == {
        ("compiles", "one", "first"),
        ("refusals", label, label),
        ("failures", label, label),
    }
    assert main(["status", "--target", watched.target, "--json"]) == 0
    [status] = json.loads(capsys.readouterr().out)
    assert (status["costliest"][0]["name"], status["costliest"][0]["tenant"]) == (ODD, ODD)
    assert [(t["tenant"], t["compiles"], t["failures"]) for t in status["tenants"]] == [
        (label, 0, 1),
        ("first", 1, 0),
    ]
    main(["status", "--target", watched.target])
    assert r'a"} 1\n\x1b[2J[red]%s{x}' in capsys.readouterr().out


def test_nothing_fails_in_shadow_mode(watched, client):
    names = "maskd_refusals_total", "maskd_sequence_failures_total"
    before = [series(watched, name) for name in names]
    client._session.is_shadow = True
    fail(client)
    assert [series(watched, name) for name in names] == before
    assert "would have refused" in watched.log()


def test_the_labels_are_bounded(watched, client):
    for n in range(2 * MAX_SCHEMAS):
        client.compile_async(mc.Regex("("), tenant=f"t{n}", name=f"s{n}").exception()
    found = series(watched, "maskd_tenant_events_total")
    for label, limit in {"tenant": MAX_TENANTS, "schema": MAX_SCHEMAS}.items():
        values = {sample.labels[label] for sample in found}
        assert OTHER in values
        assert len(values) <= limit + 1


def test_a_flood_of_names_leaves_room_for_one_that_recurs():
    labels = Labels(10)
    given = {labels.of("usual" if n % 50 == 49 else f"once {n}") for n in range(5000)}
    assert given == {*(f"once {n}" for n in range(5)), "usual", OTHER}
