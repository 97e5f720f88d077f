"""vLLM 0.32 serving on the CPU, driven by the official client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import agent
import jsonschema
import library_jobs
import openai
import pytest
from cases import BEYOND_STOCK, EXACTLY, PAIR, PERSON, PROMPTS, REFUSED, TEXT, agent_tools, closed
from daemons import eventually
from vllm_server import SCHEDULER, Server

FUNCTIONS = {
    "get_weather": closed(
        city=TEXT, days={"type": "integer", "multipleOf": 7, "minimum": 7, "maximum": 28}
    ),
    "ping": closed(loud={"type": "boolean"}),
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
    for name, schema in FUNCTIONS.items()
]
# So small a model has never seen a tool call, and has to be pushed into one, and out again.
EOS = "2"
# It names a token, so it has no cached states, and each step needs the daemon.
UNCACHED = "start: /[a-z ]{900}/ <[100]>"
FORMATS = jsonschema.FormatChecker()


@pytest.fixture(scope="module")
def server(daemon):
    # One layout, so that tests can name the text. The agent asks for the default.
    with Server(SCHEDULER, MASKD_TARGET=daemon.target, MASKD_WHITESPACE="spaced") as running:
        yield running
        # vLLM logs one for any error that it sends down a stream, and two tests cause that.
        tracebacks = re.findall(r"(\S*) ?Traceback", running.log())
        assert all(source.startswith("[serving.py") for source in tracebacks), tracebacks


def text(response):
    return response.choices[0].message.content


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(lambda call: call(), calls))


def test_mixed_requests_at_once_are_valid(server):
    def valid(schema):
        response = server.chat("Answer in JSON.", schema, temperature=1)
        assert response.choices[0].finish_reason == "stop"
        jsonschema.validate(json.loads(text(response)), schema)

    def streamed():
        chunks = list(
            server.chat(
                PROMPTS[0],
                PERSON,
                stream=True,
                stream_options={"include_usage": True},
                extra_body={"return_token_ids": True},
            )
        )
        choices = [chunk.choices[0] for chunk in chunks if chunk.choices]
        jsonschema.validate(json.loads("".join(c.delta.content or "" for c in choices)), PERSON)
        assert chunks[-1].usage.completion_tokens == sum(
            len(getattr(c, "token_ids", None) or ()) for c in choices
        )

    def other(pattern, **structured):
        assert re.fullmatch(
            pattern, text(server.chat("Pick.", extra_body={"structured_outputs": structured}))
        )

    def free():
        assert "{" not in text(server.chat("What is the capital of France?", max_tokens=12))

    def two():
        for choice in server.chat(PROMPTS[1], PERSON, n=2, temperature=1).choices:
            jsonschema.validate(json.loads(choice.message.content), PERSON)

    together(
        *(lambda schema=schema: valid(schema) for schema in BEYOND_STOCK),
        streamed,
        free,
        two,
        lambda: other(r"\d{3}-[a-f]{2}", regex=r"\d{3}-[a-f]{2}"),
        lambda: other("positive|négative", choice=["positive", "négative"]),
        lambda: other("x[01]y", grammar='root ::= "x" [01] "y"'),
        lambda: other("x[01]y", grammar='start: "x" /[01]/ "y"'),
    )


def test_tool_calls(server):
    def whole(**options):
        [choice] = server.chat("The weather in Oslo?", tools=TOOLS, **options).choices
        return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls]

    def first(count, prompt, **options):
        """The model would call tools for ever, so the stream is left."""
        calls = {}
        with server.chat(prompt, tools=TOOLS, stream=True, max_tokens=300, **options) as stream:
            for chunk in stream:
                for delta in chunk.choices[0].delta.tool_calls or ():
                    if delta.index == count:
                        return list(calls.values())
                    name, arguments = calls.get(delta.index, (delta.function.name, ""))
                    calls[delta.index] = name, arguments + (delta.function.arguments or "")
        return list(calls.values())

    example = '<tool_call>\n{"name": "ping", "arguments": {"loud": 7}}\n</tool_call>\n'
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    copying = {"logit_bias": {EOS: -100}, "extra_body": continued}
    required, named, parallel, automatic = together(
        lambda: whole(tool_choice="required", logit_bias={EOS: 100}),
        lambda: whole(tool_choice={"type": "function", "function": {"name": "ping"}}),
        # Prose may follow a call, so the model is shown calls in a row.
        lambda: first(2, example * 4, tool_choice="required", **copying),
        lambda: first(1, (example + "Again:\n") * 3, tool_choice="auto", **copying),
    )
    assert list(map(len, (required, named, parallel, automatic))) == [1, 1, 2, 1]
    for name, arguments in required + named + parallel + automatic:
        jsonschema.validate(json.loads(arguments), FUNCTIONS[name])


def test_spans_halve_the_passes_and_change_no_token(server):
    def run(**options):
        before = server.passes()
        responses = [server.chat(prompt, PERSON, **options) for prompt in PROMPTS]
        return (
            [(text(r), r.usage.completion_tokens) for r in responses],
            server.passes() - before,
            responses,
        )

    jumped, few, _ = run()
    # Log-probabilities turn spans off for a request.
    plain, many, responses = run(logprobs=True)
    assert jumped == plain
    assert len(set(jumped)) == len(PROMPTS)
    assert few <= many / 2
    assert [len(r.choices[0].logprobs.content) for r in responses] == [count for _, count in plain]
    assert server.log().count("no jump-forward decoding for requests with log-probabilities") == 1
    batched = together(*(lambda p=prompt: text(server.chat(p, PERSON)) for prompt in PROMPTS))
    assert batched == [content for content, _ in plain]


def test_limits_that_fall_inside_a_span(server):
    short = server.chat(PROMPTS[0], PERSON, max_tokens=3)
    assert (text(short), short.choices[0].finish_reason, short.usage.completion_tokens) == (
        '{"full_',
        "length",
        3,
    )
    stopped = server.chat(PROMPTS[0], PERSON, stop="_name")
    assert (text(stopped), stopped.usage.completion_tokens) == ('{"full', 4)


def test_a_refusal_is_a_400_with_its_reason_and_advice_that_works(server):
    exactly = {"extra_body": {"vllm_xargs": EXACTLY}}
    reason = 'uniqueItems at #/properties/tags.* set "maskd_best_effort": true in .* vllm_xargs'
    with pytest.raises(openai.BadRequestError, match=reason):
        server.chat("x", REFUSED, **exactly)
    with pytest.raises(openai.APIError, match=reason):
        list(server.chat("x", REFUSED, stream=True, **exactly))
    eventually(lambda: server.metric("maskd_client_refusals_total") == 2)
    assert text(server.chat("x", REFUSED, max_tokens=3)).startswith('{"tags')


def test_a_request_sets_its_own_options(server):
    def ask(schema, max_tokens=40, **options):
        extra = {"vllm_xargs": {f"maskd_{name}": value for name, value in options.items()}}
        return text(server.chat("A long story:", schema, max_tokens=max_tokens, extra_body=extra))

    assert ask({"const": [1, 2]}, whitespace="compact") == "[1,2]"
    assert json.loads(ask(closed(story={"type": "string"}), 9, steer=True))["story"]
    with pytest.raises(openai.BadRequestError, match="cannot set 'maskd_spans'"):
        ask(PERSON, spans=False)


def test_an_agent_with_thirty_tools_gets_valid_calls_whole_and_streamed(server):
    tools, messages = agent_tools(30), [{"role": "user", "content": "Look into issue 7."}]
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    # So small a model would seldom end a string, were it not steered.
    options = {"tools": tools, "max_tokens": 90, "extra_body": {"vllm_xargs": {"maskd_steer": 1}}}
    names = list(schemas)
    for turn, name in enumerate([None, names[5], None, names[17], names[-1]]):
        choice = {"type": "function", "function": {"name": name}} if name else "required"
        calls = server.calls(messages, turn > 1, tool_choice=choice, seed=turn, **options)
        assert calls
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        for call in calls:
            called, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            assert called == (name or called)
            jsonschema.validate(arguments, schemas[called], format_checker=FORMATS)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Done."})


def test_an_agent_gets_valid_calls_under_auto_unless_it_opts_out(server):
    tools, options = agent_tools(30), {"temperature": 0, "max_tokens": 70}
    assert len(agent.run(server, tools, "vllm_xargs", 4, **options)) >= 4
    example = '<tool_call>\n{"name": "absent", "arguments": {}}\n</tool_call>\nAgain:\n'
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    options["extra_body"] = extra | {"vllm_xargs": {"maskd_auto_tools": 0}}
    calls = server.calls([{"role": "user", "content": example * 3}], True, tools=tools, **options)
    assert calls[0]["function"]["name"] == "absent"


def test_an_invalid_output_of_a_best_effort_grammar_is_not_to_be_tried_again(server):
    empty = {"type": "array", "maxItems": 1, "items": {"type": "string"}}
    twice = PAIR | {"items": empty, "uniqueItems": True}
    # Pushed to close each list at once, the model writes two empty ones.
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        server.chat("Lists:", twice, logit_bias={"77": 100})


def test_beam_search_is_reported_to_bypass_maskd(server):
    server.chat("x", PERSON, max_tokens=1, extra_body={"use_beam_search": True})
    assert "beam search bypasses maskd" in server.log()
    eventually(lambda: server.metric("maskd_client_unconstrained_total") == 1)


def test_the_schedulers_counts_reach_the_metrics_page(server):
    server.chat(PROMPTS[0], PERSON)
    eventually(lambda: server.metric("maskd_client_span_tokens_total") > 20)


def test_it_keeps_serving_while_the_daemon_is_frozen_killed_and_restarted(server, daemon):
    want = text(server.chat(PROMPTS[0], PERSON))

    def is_turned_away():
        with pytest.raises(openai.InternalServerError) as failure:
            server.chat(PROMPTS[0], closed(never_seen=TEXT))
        assert failure.value.status_code == 503
        assert text(server.chat("Say hello.", max_tokens=3))

    endless = {"structured_outputs": {"grammar": UNCACHED}}
    stream = server.chat("Write.", stream=True, max_tokens=600, extra_body=endless)
    next(stream)
    with daemon.frozen():
        with pytest.raises(openai.APIError, match="did not answer"):
            list(stream)
        is_turned_away()
        daemon.kill()
    is_turned_away()
    daemon.start()
    server.client.max_retries = 10
    assert text(server.chat(PROMPTS[0], PERSON)) == want
    # The state cache may have answered that one before the scheduler had found the daemon.
    assert text(server.chat("Write.", max_tokens=2, extra_body=endless))
    server.client.max_retries = 0


def test_finished_and_aborted_requests_leave_nothing_in_the_daemon(server, daemon):
    endless = {"structured_outputs": {"grammar": UNCACHED}}
    with server.chat("Write.", stream=True, max_tokens=600, extra_body=endless) as stream:
        next(stream), next(stream)
        assert daemon.open_sequences() == 1
    server.chat(PROMPTS[0], PERSON, n=2, temperature=1)
    eventually(lambda: daemon.open_sequences() == 0)


def test_the_library_takes_it_as_its_model(server, daemon):
    library_jobs.check_the_library(server, daemon)


# It kills the server, so it stays last.
def test_a_job_keeps_its_results_when_the_server_is_killed_midway(server, tmp_path):
    library_jobs.kill_midway(server, tmp_path)
