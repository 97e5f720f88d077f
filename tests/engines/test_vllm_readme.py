"""The README's command, on the current vLLM, with a model that can call tools."""

import json
import os
import re
import shlex

import jsonschema
import pytest
from cases import ROOT, examples
from vllm_server import CurrentServer

SLOTS = {name: {"type": "string"} for name in ("airline", "date", "destination", "origin")}
FLIGHT = {"type": "object", "properties": SLOTS, "additionalProperties": False}
ALARM = {
    "type": "object",
    "properties": {
        "label_to_display": {"type": "string"},
        "hour_of_the_day": {"type": "integer", "minimum": 0, "maximum": 23},
    },
    "required": ["hour_of_the_day"],
}
DRAFTED = "vllm:spec_decode_num_draft_tokens_total"
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"


class Granite(CurrentServer):
    model = "ibm-granite/granite-4.0-350m"


@pytest.fixture(scope="module")
def server():
    [flags] = re.findall(r"^vllm serve MODEL (.*)", "".join(examples("README.md", "sh")), re.M)
    path = f"{ROOT}/.venv/bin:{os.environ['PATH']}"
    # The worker then runs in the engine core's process, as it does on one GPU.
    with Granite(*shlex.split(flags), PATH=path, VLLM_ENABLE_V1_MULTIPROCESSING="0") as running:
        yield running
        assert "Traceback" not in running.log(), running.log()[-6000:]


def ask(server, messages, **options):
    """The answer, which must be the model's own, and the passes that drafts saved."""
    before = server.passes(), server.metric(DRAFTED), server.metric(ACCEPTED)
    response = server.client.chat.completions.create(
        model=server.model,
        messages=[{"role": role, "content": content} for role, content in messages],
        temperature=0,
        max_tokens=60,
        extra_body={"return_token_ids": True},
        **options,
    )
    after = server.passes(), server.metric(DRAFTED), server.metric(ACCEPTED)
    passes, drafted, accepted = (new - old for new, old in zip(after, before, strict=True))
    [choice] = response.choices
    assert choice.finish_reason in ("stop", "tool_calls")
    saved = len(choice.token_ids) - passes
    assert drafted >= accepted >= saved
    return choice, response.prompt_token_ids, saved


def unmasked(server, prompt, max_tokens):
    [choice] = server.client.completions.create(
        model=server.model,
        prompt=prompt,
        temperature=0,
        max_tokens=max_tokens,
        extra_body={"return_token_ids": True},
    ).choices
    return choice


def test_optional_slots_come_in_the_models_order_and_are_then_drafted(server):
    messages = [
        ("system", f"Extract the request's slots as JSON. The slots are: {', '.join(SLOTS)}."),
        ("user", "A flight from Lima to Quito"),
        ("assistant", '{"origin": "Lima", "destination": "Quito"}'),
        ("user", "A flight from Oslo to Rome"),
    ]
    form = {"type": "json_schema", "json_schema": {"name": "flight", "schema": FLIGHT}}
    choice, prompt, saved_at_first = ask(server, messages, response_format=form)
    slots = json.loads(choice.message.content)
    assert list(slots.items()) == [("origin", "Oslo"), ("destination", "Rome")]
    assert choice.token_ids == unmasked(server, prompt, 60).token_ids

    # The grammar forces no optional key, so all that is saved comes from drafts.
    for _ in range(2):
        again, _, saved = ask(server, messages, response_format=form)
        assert again.token_ids == choice.token_ids
    assert saved >= saved_at_first >= len(choice.token_ids) / 3


def test_a_tool_call_is_the_models_own_in_fewer_passes(server):
    function = {"name": "set_alarm", "description": "Sets an alarm.", "parameters": ALARM}
    tools = [{"type": "function", "function": function | {"strict": True}}]
    choice, prompt, saved = ask(server, [("user", "Set an alarm for hour 7.")], tools=tools)
    [call] = choice.message.tool_calls
    arguments = json.loads(call.function.arguments)
    jsonschema.validate(arguments, ALARM)
    assert (call.function.name, arguments["hour_of_the_day"]) == ("set_alarm", 7)
    assert choice.token_ids == unmasked(server, prompt, 60).token_ids
    assert saved >= 5


def test_a_json_object_has_the_models_own_keys(server):
    messages = [("user", "Give JSON with the country and capital: Norway, Oslo.")]
    choice, prompt, _ = ask(server, messages, response_format={"type": "json_object"})
    own = unmasked(server, prompt, 60).text
    # Unmasked, the model may put a code fence around it.
    assert choice.message.content == own[own.index("{") : own.rindex("}") + 1]
    assert list(json.loads(choice.message.content).values()) == ["Norway", "Oslo"]
