"""A server as the model. tests/engines has the same against vLLM and SGLang themselves."""

import functools
import math
import os
import signal
import threading
import time
from decimal import Decimal
from typing import Annotated

import openai
import pydantic
import pytest
from scripted_server import ScriptedServer
from support import closed

import maskd
import maskd_client as mc


@pytest.fixture
def server():
    with ScriptedServer() as running:
        yield running


@pytest.fixture
def generate(server, daemon):
    return functools.partial(maskd.generate, server.url, target=daemon.target)


def test_results_keep_their_order_and_only_a_batch_is_in_flight(server, generate):
    running, most, full = [], [], threading.Barrier(3)

    def answer(text, _):
        running.append(text)
        full.wait(60)
        most.append(len(running))
        time.sleep(0.01 * (3 - int(text) % 3))
        running.remove(text)
        return text + ".10"

    server.answer = answer
    results = generate(list("012345"), Decimal, batch_size=3)
    assert ([str(r.value) for r in results], max(most)) == ([f"{n}.10" for n in range(6)], 3)


@pytest.mark.parametrize(
    ("engine", "holder"), [("vllm", "vllm_xargs"), ("sglang", "custom_params")]
)
def test_the_request_has_the_callers_options_and_no_others(server, generate, engine, holder):
    server.cards[0]["owned_by"] = engine
    generate("1", int)
    options = {"temperature": 0.5, "seed": 1, "top_p": 0.9, "max_tokens": 7, "steer": True}
    generate("1", int, whitespace="compact", enable_thinking=False, **options)
    plain, full = server.requests
    assert plain["response_format"]["json_schema"]["schema"] == {"type": "integer"}
    assert (plain["temperature"], plain["model"], {holder, "seed"} & plain.keys()) == (
        0,
        "m",
        set(),
    )
    assert full[holder] == {"maskd_whitespace": "compact", "maskd_steer": "true"}
    assert (full["top_p"], full["max_tokens"], type(full["seed"])) == (0.9, 7, int)
    assert full["chat_template_kwargs"] == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("output", "good", "bad"),
    [
        (int, "1", "a"),
        (closed(n={"maximum": 1}), '{"n": 1}', '{"n": 2}'),
        (mc.Json(), "[]", "NaN"),
        (mc.Regex("é+"), "éé", "éa"),
        (mc.Choice(["a b", "ab"]), "a b", "a"),
        (mc.Ebnf('root ::= "a" "b"'), "ab", "a"),
    ],
)
@pytest.mark.parametrize("raw", [False, True])
def test_what_the_server_did_not_enforce_is_no_value(generate, output, good, bad, raw):
    valid, invalid = generate([good, bad], output, raw=raw)
    assert (valid.text, valid.error) == (good, None)
    assert (invalid.value, type(invalid.error)) == (None, mc.ValidationFailed)


def test_an_output_that_was_cut_is_no_value_even_if_it_parses(server, generate):
    server.answer = lambda *_: {"text": "12", "finish_reason": "length"}
    assert "incomplete" in str(generate("a", int, retries=2).error)
    assert len(server.requests) == 1


def test_options_that_begin_alike_are_weighed_by_another_request(server, generate):
    def entry(shares):
        top = [{"token": text, "logprob": math.log(p)} for text, p in shares.items()]
        return top[0] | {"top_logprobs": top}

    def answer(text, body):
        if body.get("continue_final_message"):
            assert (text, body["max_tokens"]) == ("so", 1)
            return {"text": " so", "logprobs": {"content": [entry({" so": 0.75, " be": 0.25})]}}
        entries = [entry({"no": 0.6, "so": 0.4}), entry({"<|end|>": 1})]
        return {"text": "no", "logprobs": {"content": entries}}

    server.answer = answer
    result = generate("a", mc.Choice(["no", "so so", "so be"]), confidence=True, logprobs=True)
    assert result.choices == {"": pytest.approx({"no": 0.6, "so so": 0.3, "so be": 0.1})}
    assert result.logprobs == pytest.approx([math.log(0.6), 0])


def test_a_retry_goes_on_with_the_chat(server, generate):
    server.answer = lambda _, body: str(len(body["messages"]))
    kind = Annotated[int, pydantic.Field(gt=3)]
    assert "greater than 3" in str(generate("a", kind, retries=1).error)
    result = generate("a", kind, retries=2)
    assert (result.value, result.attempts) == (5, 3)
    assert [m["content"] for m in server.requests[-1]["messages"]][1::2] == ["1", "3"]


def test_the_client_retries_and_one_failure_spares_the_others(server, generate):
    busy = [(429, "busy"), (503, "busy")]
    answers = {"b": (400, "too rude"), "c": (500, "broken")}
    server.answer = lambda text, _: (
        answers.get(text) or (text == "a" and busy and busy.pop()) or "1"
    )
    rude, retried, broken, other = generate(["b", "a", "c", None], int, batch_size=1)
    assert (retried.value, "too rude" in str(rude.error)) == (1, True)
    assert (type(broken.error), type(other.error)) == (mc.DaemonError, mc.UsageError)


def test_a_limit_beyond_the_context_is_left_to_the_server(server, generate):
    server.answer = lambda _, body: (400, "maximum context length") if body["max_tokens"] else "1"
    assert generate("a", int).value == 1


@pytest.mark.parametrize("failing", [None, (503, "no daemon")])
def test_a_lost_server_keeps_what_was_done_and_is_not_asked_for_the_rest(server, failing):
    server.answer = lambda text, _: text if text == "1" else failing
    with openai.OpenAI(base_url=server.url, api_key="k", max_retries=0) as client:
        results = maskd.generate(client, ["1", *["2"] * 50], int, batch_size=2)
    assert [r.value for r in results] == [1] + [None] * 50
    # The good answer may come late, and begin the count of eight failures again.
    assert (type(results[-1].error), len(server.requests) < 20) == (mc.DaemonUnavailable, True)


def test_ctrl_c_does_not_wait_for_the_server(server, generate):
    released = threading.Event()

    def answer(text, _):
        if text == "1":
            return text
        os.kill(os.getpid(), signal.SIGINT)
        released.wait(60)
        return text

    server.answer = answer
    # A job that a shell starts in the background ignores Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(maskd.Interrupted) as stop:
        generate(["1", "2", "3"], int, batch_size=1)
    released.set()
    assert [r.value for r in stop.value.results] == [1, None, None]


def test_a_server_with_several_models_needs_a_name(server):
    server.cards.append({"id": "lora", "owned_by": "vllm"})
    url = server.url.removesuffix("/v1").replace("//", "//user:secret@")
    with pytest.raises(mc.UsageError, match=f"{server.url} serves m, lora"):
        maskd.generate(url, "1", int)
    maskd.generate(server.url, "1", int, served_model="lora")
    assert server.requests[0]["model"] == "lora"


def test_the_key_to_another_service_is_never_sent(server, generate, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "other")
    generate("1", int)
    monkeypatch.setenv("MASKD_API_KEY", "own")
    generate("1", int)
    assert server.keys == {"Bearer none", "Bearer own"}


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        (int, {}, "answered 400: a bad grammar"),
        ({"type": 7}, {}, "malformed"),
        (mc.Substring("a"), {}, "no field for Substring"),
        (int, {"pressure": True}, "pressure is no option with a server"),
        (int, {"dtype": "float16"}, "where the server starts"),
    ],
)
def test_a_bad_call_raises(server, generate, output, options, message):
    server.answer = lambda *_: (400, "a bad grammar")
    with pytest.raises((mc.GrammarError, mc.UsageError), match=message):
        generate(["1", "2"], output, **options)
