"""docs/migration.md, step by step, on the newest vLLM's own server. The tests run in its order."""

import json
import os
import re
import subprocess
import urllib.request
from pathlib import Path

import agent
import jsonschema
import migration
import psutil
import pytest
import transformers
from cases import MODEL, ROOT, agent_tools
from daemons import eventually
from migration import COMMANDS, NIGHTS
from vllm_server import CURRENT, CurrentServer

INSTALL, _, CHECK, SHADOW, SWITCH, STATUS, WAY_BACK = COMMANDS[:7]
CASES = migration.requests("vllm_xargs")
BODIES = migration.bodies(CASES, "request_id")


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    """With the daemon installed as the page says. The client is in this environment already."""
    folder = tmp_path_factory.mktemp("tools")
    places = {"UV_TOOL_DIR": str(folder), "UV_TOOL_BIN_DIR": str(folder / "bin")}
    places |= {"PATH": f"{folder}/bin:{ROOT}/.venv/bin:{os.environ['PATH']}"}
    pinned = os.environ | places | {"UV_CONSTRAINT": "constraints.txt", "UV_COMPILE_BYTECODE": "1"}
    subprocess.run(INSTALL, shell=True, cwd=ROOT, env=pinned, check=True)
    assert not list(folder.glob("maskd/lib/*/site-packages/torch"))
    return places


def run(command, variables, **options):
    variables = os.environ | variables
    return subprocess.run(
        command, shell=True, env=variables, capture_output=True, text=True, **options
    )


def serve(command, variables):
    given, flags = migration.flags_of(command)
    if command != SWITCH:
        flags += ["--worker-extension-cls=interpreted.StockMasks"]
        given["PYTHONPATH"] = f"{CURRENT}:{Path(__file__).parent}"
    # The worker then runs in the engine core's process, as it does on one GPU.
    return CurrentServer(*flags, **variables, **given, VLLM_ENABLE_V1_MULTIPROCESSING="0")


def assert_no_traceback(server):
    """The parser logs one for each call that is cut off."""
    sources = re.findall(r"(\S*) ?Traceback", server.log())
    assert all(source.startswith("[hermes") for source in sources), server.log()[-6000:]


@pytest.fixture(scope="module")
def shadowed(variables):
    """What stock wrote, the verdicts, and the metrics."""
    with serve(SHADOW, variables) as server:
        outputs = migration.outputs(server, BODIES)
        verdicts, daemon = migration.verdicts(server, CASES), migration.daemon_of(server)
        names = {*migration.metrics_in(2), *migration.FAILURES}
        metrics = {name: server.metric(name) for name in names}
        assert_no_traceback(server)
    assert not daemon.is_running()
    return outputs, verdicts, metrics


@pytest.fixture(scope="module")
def server(variables):
    with serve(SWITCH, variables) as running:
        yield running


def test_the_check_finds_the_requests_that_will_be_refused(variables, tmp_path):
    (tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, BODIES.values())))
    done = run(f"{CHECK} --json", variables, cwd=tmp_path)
    [report] = json.loads(done.stdout)
    refused = [n for each in report["schemas"] if each["status"] != "ok" for n in each["lines"]]
    assert {list(CASES)[line - 1] for line in refused} == {"exact", "option"}
    assert done.returncode == 1


def test_shadow_mode_sums_up_and_counts_no_failure(shadowed):
    _, verdicts, metrics = shadowed
    assert metrics == dict.fromkeys(migration.FAILURES, 0) | {
        "maskd_client_shadowed_total": len(CASES),
        "maskd_client_shadow_tokens_total": sum(each["tokens"] for each in verdicts.values()),
        "maskd_client_shadow_passes_saved_total": sum(v["passes_saved"] for v in verdicts.values()),
    }
    assert (verdicts["value"]["tool"], verdicts["indented"]["schema"]) == ("book", "answer")


def test_each_verdict_is_what_happens_after_the_switch(shadowed, server):
    before, verdicts, _ = shadowed
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    migration.assert_predicted(
        CASES, verdicts, before, migration.outputs(server, BODIES), tokenizer
    )
    assert re.search(r"maskd is on, with a daemon of its own .* the default options", server.log())


def test_there_is_something_to_watch(server, variables):
    migration.assert_watched(server, "vllm_xargs")
    assert re.search(r"llguidance +book +-", run(STATUS, variables).stdout)


def test_an_agent_with_thirty_tools_gets_valid_calls_under_auto(server):
    options = {"temperature": 0, "max_tokens": 70, "parallel_tool_calls": False}
    assert len(agent.run(server, agent_tools(30), "vllm_xargs", 2, **options)) == 2


def test_a_forced_call_in_responses_and_in_anthropics_messages(server):
    tool = {"type": "function", "name": "book", "parameters": NIGHTS}
    common = {"model": MODEL, "temperature": 0}
    response = server.client.responses.create(
        input="A room.", tools=[tool], tool_choice="required", parallel_tool_calls=False, **common
    )
    [call] = response.output
    jsonschema.validate(json.loads(call.arguments), NIGHTS)

    body = common | {
        "messages": [{"role": "user", "content": "A room."}],
        "max_tokens": 60,
        "tools": [{"name": "book", "input_schema": NIGHTS}],
        "tool_choice": {"type": "tool", "name": "book"},
    }
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(
        f"{server.url}/v1/messages", json.dumps(body).encode(), headers
    )
    with urllib.request.urlopen(request) as page:
        [block] = [each for each in json.load(page)["content"] if each["type"] == "tool_use"]
    jsonschema.validate(block["input"], NIGHTS)


def test_the_daemon_is_restarted_and_ends_with_a_killed_server(server):
    assert_no_traceback(server)
    migration.assert_restarted(server)
    daemon = migration.daemon_of(server)
    family = psutil.Process(server._process.pid).children(recursive=True)
    server._process.kill()
    try:
        eventually(lambda: migration.has_ended(daemon))
    finally:
        for process in family:
            if not migration.has_ended(process):
                process.kill()


def test_the_way_back_is_stock_and_so_was_shadow_mode(shadowed, variables):
    some = {name: BODIES[name] for name in ("choice", "spaces", "option")}
    with serve(WAY_BACK, variables) as server:
        assert migration.outputs(server, some) == {name: shadowed[0][name] for name in some}
        assert "maskd_client" not in server.page()
        family = psutil.Process(server._process.pid).children(recursive=True)
        assert not any("--exit-with-stdin" in process.cmdline() for process in family)
