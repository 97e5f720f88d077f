"""Tool calls through the newest vLLM's own server, in each of its APIs."""

import json
import urllib.request

import agent
import jsonschema
import pytest
from cases import MODEL, agent_tools, closed
from vllm_server import SCHEDULER, CurrentServer

SCHEMA = closed(nights={"type": "integer", "multipleOf": 7, "minimum": 7, "maximum": 28})


@pytest.fixture(scope="module")
def server(daemon):
    with CurrentServer(SCHEDULER, MASKD_TARGET=daemon.target) as running:
        yield running
        assert "Traceback" not in running.log()


def test_an_agent_with_thirty_tools_gets_valid_calls_under_auto(server):
    options = {"temperature": 0, "max_tokens": 70, "parallel_tool_calls": False}
    assert len(agent.run(server, agent_tools(30), "vllm_xargs", 2, **options)) == 2


def test_a_forced_call_in_responses_and_in_anthropics_messages(server):
    tool = {"type": "function", "name": "book", "parameters": SCHEMA}
    common = {"model": MODEL, "temperature": 0}
    response = server.client.responses.create(
        input="A room.", tools=[tool], tool_choice="required", parallel_tool_calls=False, **common
    )
    [call] = response.output
    jsonschema.validate(json.loads(call.arguments), SCHEMA)

    body = common | {
        "messages": [{"role": "user", "content": "A room."}],
        "max_tokens": 60,
        "tools": [{"name": "book", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "book"},
    }
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(
        f"{server.url}/v1/messages", json.dumps(body).encode(), headers
    )
    with urllib.request.urlopen(request) as page:
        [block] = [each for each in json.load(page)["content"] if each["type"] == "tool_use"]
    jsonschema.validate(block["input"], SCHEMA)
