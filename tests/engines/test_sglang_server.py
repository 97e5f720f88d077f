"""SGLang serving on the CPU, with masks alone and with drafts, driven by the official client."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import agent
import jsonschema
import library_jobs
import migration
import openai
import pytest
import transformers
from cases import (
    BEYOND_STOCK,
    EXACTLY,
    MODEL,
    PERSON,
    PROMPTS,
    REFUSED,
    ROOT,
    TEXT,
    agent_tools,
    closed,
)
from daemons import eventually
from sglang_server import DRAFTS, MASKS, Server

PARSERS = (
    "--tool-call-parser=qwen",
    "--reasoning-parser=qwen3",
    "--enable-strict-thinking",
    '--default-chat-template-kwargs={"enable_thinking": false}',
)
ARGUMENTS = {
    "book_a_room": closed(nights={"type": "integer", "multipleOf": 7, "minimum": 7, "maximum": 28}),
    "ring": closed(loud={"type": "boolean"}),
}
TOOLS = [
    {"type": "function", "function": {"name": n, "parameters": s}} for n, s in ARGUMENTS.items()
]
# It names a token, so it has no cached states, and each step needs the daemon.
ENDLESS = {"ebnf": "root ::= [a-z ]{300} [a-z ]{300} [a-z ]{300} <[100]>"}
# Each letter costs more than the last.
SLOW = {"ebnf": 'root ::= x <[100]>\nx ::= x x | y\ny ::= [a-z ] | "[" y "]"'}
CASES = migration.requests("custom_params")
# These servers hold one layout, unless a request undoes that.
BODIES = {
    name: body | {"custom_params": {"maskd_whitespace": "auto"} | body.get("custom_params", {})}
    for name, body in migration.bodies(CASES, "rid").items()
}


@pytest.fixture(scope="module")
def servers(daemon):
    # SGLang would answer a prompt from its cache, where rounding may differ.
    flags = (MASKS, *PARSERS, "--disable-radix-cache")
    variables = {"MASKD_TARGET": daemon.target, "MASKD_STEP_TIMEOUT": "60"}
    # One layout, so that tests can name the text. The agent asks for the default.
    variables["MASKD_WHITESPACE"] = "spaced"
    masks, drafts = (Server(*flags, *more, **variables) for more in ([], [DRAFTS]))
    with masks, drafts:
        yield {"masks": masks, "drafts": drafts}
        for log in (masks.log(), drafts.log()):
            served = log.partition("startup complete")[2]
            # SGLang's own warm-up races with its start.
            assert "Traceback" not in re.sub(r"(?s)freeze_gc failed.*?\n(?=\[)", "", served)


@pytest.fixture(params=["masks", "drafts"])
def server(servers, request):
    return servers[request.param]


def content(response):
    return response.choices[0].message.content


def at_once(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def on_both(servers, ask):
    """The answer, which must be the same, and the passes with masks alone and with drafts."""

    def run(server):
        before = server.passes()
        return ask(server), server.passes() - before

    (plain, many), (drafted, few) = at_once(run, list(servers.values()))
    assert drafted == plain
    return plain, many, few


def tokens(response):
    return [entry.token for entry in response.choices[0].logprobs.content]


@pytest.fixture(scope="module")
def shadowed():
    """What stock wrote, and the verdicts."""
    (variables, flags), switch = (migration.flags_of(line) for line in migration.COMMANDS[-2:])
    assert flags == switch[1] == [*MASKS.split("="), *DRAFTS.split("=")]
    variables["PATH"] = f"{ROOT}/.venv/bin:{os.environ['PATH']}"
    with Server(*flags, *PARSERS, "--disable-radix-cache", **variables) as server:
        outputs, verdicts = migration.outputs(server, BODIES), migration.verdicts(server, CASES)
        assert [server.metric(name) for name in migration.FAILURES] == [0, 0, 0]
        assert server.metric("maskd_client_shadow_passes_saved_total") > 20
        thinks = {"chat_template_kwargs": {"enable_thinking": True}, "rid": "thinks-"}
        server.chat(
            "x", {"const": 77}, extra_body=thinks | {"custom_params": {"thinking_budget": 3}}
        )
        assert migration.verdicts(server, [*CASES, "thinks"])["thinks"]["verdict"] == "agreed"
        migration.daemon_of(server).kill()
        eventually(lambda: server.log().count("registered, with vocab_size") == 2, 60)
        daemon = migration.daemon_of(server)
    eventually(lambda: migration.has_ended(daemon))
    return outputs, verdicts


def test_shadow_mode_predicts_the_switch(shadowed, servers):
    before, verdicts = shadowed
    after = migration.outputs(servers["drafts"], BODIES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    migration.assert_predicted(CASES, verdicts, before, after, tokenizer)
    migration.assert_watched(servers["drafts"], "custom_params")


def test_drafts_halve_the_passes_and_change_no_token(servers):
    def extract(server, prompt):
        return tokens(server.chat(prompt, PERSON, logprobs=True))

    answers, many, few = on_both(servers, lambda s: [extract(s, prompt) for prompt in PROMPTS])
    assert 2 * few < sum(map(len, answers)) <= many
    for answer, city in zip(answers, ["Lisbon", "Hamburg", "Osaka"], strict=True):
        assert json.loads("".join(answer[:-1]))["home_city"] == city
    assert at_once(lambda prompt: extract(servers["drafts"], prompt), PROMPTS) == answers
    eventually(lambda: servers["drafts"].metric("maskd_client_draft_tokens_accepted_total") > 100)


def test_a_grammar_with_no_cached_states_has_its_spans_drafted(servers):
    said = " is the only answer that this grammar will ever let it give"
    grammar = {"ebnf": f'root ::= ("Yes" | "No") "{said}"'}
    answer, many, few = on_both(servers, lambda s: content(s.chat("Well?", extra_body=grammar)))
    assert answer.endswith(said)
    assert few < many / 2


def test_a_banned_token_of_a_span_is_spelled_another_way(servers):
    def ask(server):
        # That token is " name".
        options = {"logit_bias": {"1462": -100}, "extra_body": {"regex": "the name is [ab]"}}
        return tokens(server.chat("Well?", logprobs=True, **options))

    answer, _, _ = on_both(servers, ask)
    assert "".join(answer).startswith("the name is")
    assert " name" not in answer


def test_limits_that_fall_inside_a_draft(servers):
    def ask(server):
        limits = [{"max_tokens": 3}, {"stop": "_name"}]
        choices = [server.chat(PROMPTS[0], PERSON, **limit).choices[0] for limit in limits]
        return [(choice.message.content, choice.finish_reason) for choice in choices]

    assert on_both(servers, ask)[0] == [('{"full_', "length"), ('{"full', "stop")]


def test_mixed_requests_at_once_are_valid(server):
    def ask(case):
        if isinstance(case, dict):
            chunks = server.chat("Answer in JSON.", case, temperature=1, stream=True)
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            jsonschema.validate(json.loads(text), case)
        else:
            response = server.chat("The capital of France?", max_tokens=12, extra_body=case[1])
            assert re.fullmatch(case[0], content(response))

    code, lark = r"\d{3}-[a-f]{2}", 'start: "x" /[01]/ "y"'
    others = [(code, {"regex": code}), ("x[01]y", {"ebnf": lark}), (".*Paris.*", None)]
    at_once(ask, [*BEYOND_STOCK, *others])


def test_tool_calls_are_valid_whole_and_streamed(server):
    def calls(case):
        choice, stream = case
        messages = [{"role": "user", "content": "A room for two weeks, please."}]
        # So small a model has never seen a call. It has to be steered, and pushed out of one.
        options = {"logit_bias": {"2": 100}, "max_tokens": 60}
        options["extra_body"] = {"custom_params": {"maskd_steer": True}}
        return server.calls(messages, stream, tools=TOOLS, tool_choice=choice, **options)

    named = {"type": "function", "function": {"name": "book_a_room"}}
    cases = [(choice, stream) for choice in ("required", named) for stream in (False, True)]
    for (choice, _), [call] in zip(cases, at_once(calls, cases), strict=True):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        assert choice == "required" or name == "book_a_room"
        jsonschema.validate(arguments, ARGUMENTS[name])


def test_an_agent_with_thirty_tools_gets_valid_calls_under_auto(server):
    options = {"temperature": 0, "max_tokens": 70, "parallel_tool_calls": False}
    assert len(agent.run(server, agent_tools(30), "custom_params", 4, **options)) == 4


def test_a_forced_call_in_the_responses_api(servers):
    tool = {"type": "function", "name": "book_a_room", "parameters": ARGUMENTS["book_a_room"]}
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    create = servers["drafts"].client.responses.create
    response = create(model=MODEL, input="A room.", tools=[tool], **options)
    [call] = [item for item in response.output if item.type == "function_call"]
    jsonschema.validate(json.loads(call.arguments), tool["parameters"])


def test_the_answer_after_reasoning_is_constrained_and_drafted(servers):
    schema = closed(age_of_the_person_in_years=PERSON["properties"]["age_in_years"])
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    thinking["custom_params"] = {"thinking_budget": 5}

    def ask(server):
        message = server.chat(PROMPTS[0], schema, extra_body=thinking).choices[0].message
        return message.reasoning_content, message.content

    (reasoning, answer), many, few = on_both(servers, ask)
    assert reasoning
    jsonschema.validate(json.loads(answer), schema)
    assert few < many - 8


def test_a_request_sets_its_own_options(server):
    def ask(schema, max_tokens=40, **options):
        extra = {"custom_params": {f"maskd_{name}": value for name, value in options.items()}}
        return server.chat("A long story:", schema, max_tokens=max_tokens, extra_body=extra)

    assert content(ask({"const": [1, 2]}, whitespace="compact")) == "[1,2]"
    steered = ask(closed(story={"type": "string"}), 9, steer=True)
    assert json.loads(content(steered))["story"]
    assert steered.choices[0].finish_reason == "length"
    with pytest.raises(openai.BadRequestError, match="cannot set 'maskd_spans'"):
        ask(PERSON, spans=False)
    with pytest.raises(openai.BadRequestError, match=r"uniqueItems at .* custom_params"):
        server.chat("x", REFUSED, extra_body={"custom_params": EXACTLY})


def test_an_invalid_output_of_a_best_effort_grammar_is_an_error(server):
    same = {"type": "array", "items": {"type": "array", "maxItems": 1, "items": {"type": "string"}}}
    twice = same | {"minItems": 2, "maxItems": 2, "uniqueItems": True}
    # Pushed to close each list at once, the model writes two empty ones.
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        server.chat("Lists:", twice, logit_bias={"77": 100})


def test_the_library_takes_it_as_its_model(servers, daemon):
    library_jobs.check_the_library(servers["drafts"], daemon)


def test_a_slow_request_leaves_the_batch_and_comes_back(server, daemon):
    def ask(is_slow):
        if not is_slow:
            return content(server.chat(PROMPTS[0], PERSON))
        options = {"max_tokens": 8, "logit_bias": {"253": 100}, "extra_body": SLOW}
        [choice] = server.chat("Write.", **options).choices
        return choice.message.content, choice.finish_reason

    assert at_once(ask, [True, False]) == [(" a" * 8, "length"), ask(False)]
    eventually(lambda: server.metric("maskd_client_slow_requests_total") == 1)

    # It can be abandoned while it waits.
    with server.chat("Write.", stream=True, logit_bias={"253": 100}, extra_body=SLOW):
        eventually(lambda: server.metric("maskd_client_slow_requests_total") == 2)
    eventually(lambda: daemon.open_sequences() == 0)


def test_an_abandoned_request_leaves_nothing_in_the_daemon(server, daemon):
    with server.chat("Write.", stream=True, max_tokens=600, extra_body=ENDLESS) as stream:
        next(stream), next(stream)
        assert daemon.open_sequences() == 1
    eventually(lambda: daemon.open_sequences() == 0)


def test_it_keeps_serving_while_the_daemon_is_killed_and_restarted(servers, daemon):
    def outlive(stream):
        with pytest.raises(openai.APIError, match="daemon"):
            list(stream)

    def without_a_daemon(server):
        with pytest.raises(openai.InternalServerError, match="daemon") as failure:
            server.chat("x", closed(never_seen=TEXT))
        assert failure.value.status_code == 503
        return content(server.chat("Say hello.", max_tokens=3))

    def with_a_new_one(server):
        server.client.max_retries = 10
        return content(server.chat("x", closed(never_seen={"const": 1})))

    options = {"stream": True, "max_tokens": 600, "extra_body": ENDLESS}
    streams = [server.chat("Write.", **options) for server in servers.values()]
    for stream in streams:
        next(stream)
    daemon.kill()
    at_once(outlive, streams)
    assert on_both(servers, without_a_daemon)[0]
    daemon.start()
    assert on_both(servers, with_a_new_one)[0] == '{"never_seen": 1}'
