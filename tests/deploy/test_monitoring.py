import contextlib
import json
import logging
import socket
import subprocess
import urllib.parse
import urllib.request
from http import HTTPStatus
from pathlib import Path

import prometheus_client
import pytest
import torch
import yaml
from containers import ROOT, run
from daemons import Daemon, eventually
from support import BYTES, NON_ASCII, sample

import maskd_client as mc
from maskd_client.engines._serving.first_choices import Position, Watcher
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.senders import Sender
from maskd_client.engines._serving.service import Service
from maskd_client.engines._serving.shadow.judge import Case, Judge

pytestmark = pytest.mark.deploy

MONITORING = ROOT / "deploy/monitoring"


def test_each_alert_fires_when_it_should_and_says_what_to_do():
    cases = Path(__file__).with_name("alert_cases.yaml")
    run("promtool", "check", "rules", MONITORING / "alerts.yaml")
    run("promtool", "test", "rules", cases)
    for rule in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]:
        assert rule["annotations"]["action"]
        assert rule["alert"] in cases.read_text()


def fetch(url):
    with urllib.request.urlopen(url) as page:
        return page.read().decode()


def load(client, n):
    sample(client, client.compile(mc.JsonSchema(NON_ASCII)), n, jump=True)
    # A new grammar has no cached states, so its mask goes through the table.
    client.step([client.open(client.compile(mc.Regex(f"[a-z]+{n}")))]).wait()
    seq = client.open(client.compile(mc.Regex(f"a{n}")))
    seq.accept([0])
    client.step([seq]).wait()
    client.compile_async(mc.Regex("(")).exception()


def load_as_a_plug_in(judge):
    sender, client = Sender("acme", "invoice"), judge.service.client
    sender.count_request()
    sender.count_output(9, 4)
    sender.report("id", HTTPStatus.BAD_REQUEST, logging.getLogger())
    spec = mc.Regex("abc[de]f")
    for text in (b"abcdf", b"abcx"):
        asked = "id", sender, lambda _: spec, None, None
        output = [BYTES.tokens.index(bytes([byte])) for byte in text]
        judge.submit(Case(*asked, output, lambda: 0, client.stop_tokens, 99, True))
    logits, seq = torch.zeros(1, client.vocab_size), client.open(client.compile(mc.Regex("a|b")))
    with Watcher().watch(logits, [Position("invoice", 0)]):
        client.step([seq]).apply(logits)


def test_prometheus_has_data_for_every_query_of_the_dashboard(tmp_path):
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon("--metrics-listen=127.0.0.1:0", listen=2))
        service = Service(Options(daemon.target, step_timeout=30), BYTES, len(BYTES.tokens))
        client, judge = stack.enter_context(service.client), Judge(service, logging.getLogger())
        engine, _ = prometheus_client.start_http_server(0, "127.0.0.1")
        stack.callback(engine.shutdown)
        jobs = {
            "maskd": urllib.parse.urlsplit(daemon.addresses[1]).netloc,
            "engine": f"127.0.0.1:{engine.server_port}",
        }
        scrapes = [
            {"job_name": job, "static_configs": [{"targets": [at]}]} for job, at in jobs.items()
        ]
        (tmp_path / "config").write_text(
            json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": scrapes})
        )
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        command = [
            "prometheus",
            "--config.file=config",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        ]
        server = stack.enter_context(
            subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL)
        )
        stack.callback(server.terminate)

        def has_data(query):
            query = query.replace("$__rate_interval", "1m").replace("$instance", ".*")
            with contextlib.suppress(OSError):
                answer = fetch(
                    f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
                )
                return any(row["value"][1] != "NaN" for row in json.loads(answer)["data"]["result"])
            return False

        panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
        missing, rounds = (
            {target["expr"] for panel in panels for target in panel["targets"]},
            iter(range(9999)),
        )

        def all_have_data():
            load(client, next(rounds))
            load_as_a_plug_in(judge)
            missing.difference_update(list(filter(has_data, missing)))
            return not missing

        with contextlib.suppress(AssertionError):
            eventually(all_have_data, 60)
        assert not missing
        for at in jobs.values():
            run("promtool", "check", "metrics", input=fetch(f"http://{at}/metrics"))
