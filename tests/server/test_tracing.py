"""Spans, as a collector receives them over OTLP."""

import http.server
import os
import subprocess
import sys
import threading
import time

import pytest
from daemons import Daemon
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support import BYTES

import maskd_client as mc
from maskd.server import tracing


@pytest.fixture
def collector():
    spans = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def test_compiles_and_slow_steps_carry_the_request_id(collector):
    address, spans = collector
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": address,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "NO_PROXY": "127.0.0.1",
    }
    with (
        Daemon(env=os.environ | variables) as daemon,
        mc.connect(daemon.target, BYTES, state_cache_bytes=0) as client,
    ):
        grammar = client.compile(mc.Regex("a+"), request_id="compiled", tenant="acme", name="as")
        client.compile_async(mc.Regex("("), request_id="refused").exception()
        for worker in (workers := daemon.workers()):
            worker.suspend()
        step = client.step([client.open(grammar, request_id="late")])
        time.sleep(0.3)
        for worker in workers:
            worker.resume()
        step.wait()
    seen = [(span.name, {a.key: a.value for a in span.attributes}) for span in spans]
    assert [name for name, _ in seen] == ["maskd.compile", "maskd.compile", "maskd.step"]
    compiled, refused, late = (attributes for _, attributes in seen)
    assert compiled["maskd.request_id"].string_value == "compiled"
    assert compiled["maskd.grammar"].string_value == grammar.id[:12]
    assert [compiled[f"maskd.{key}"].string_value for key in ("tenant", "schema")] == ["acme", "as"]
    assert late["maskd.schema"].array_value.values[0].string_value == "as"
    assert refused["maskd.cause"].string_value == "invalid"
    assert late["maskd.request_id"].array_value.values[0].string_value == "late"
    assert spans[2].end_time_unix_nano - spans[2].start_time_unix_nano > 50e6


def test_it_is_off_without_the_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    tracing.set_up()
    assert not tracing.is_on()


def test_an_unknown_exporter_stops_the_start(tmp_path):
    command = [sys.executable, "-m", "maskd", "serve", f"--listen=unix:{tmp_path}/s"]
    variables = os.environ | {"OTEL_TRACES_EXPORTER": "pigeon"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "OTEL_TRACES_EXPORTER names 'pigeon'" in done.stderr
