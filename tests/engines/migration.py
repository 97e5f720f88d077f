"""docs/migration.md: its commands, and requests on which shadow mode must predict the switch."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
from cases import MODEL, PAIR, ROOT, closed, examples
from daemons import eventually

PAGE = "docs/migration.md"
COMMANDS = "".join(examples(PAGE, "sh")).splitlines()
FAILURES = [f"maskd_client_{name}_total" for name in ("failures", "refusals", "request_errors")]
NIGHTS = closed(nights={"type": "integer", "multipleOf": 7, "minimum": 7, "maximum": 28})
TOOL = {"type": "function", "function": {"name": "book", "parameters": NIGHTS}}


def flags_of(command, after="MODEL"):
    """A command's variables, and its flags after the model."""
    words = shlex.split(command)
    variables = dict(word.split("=") for word in words if re.match(r"[A-Z_]+=", word))
    return variables, words[words.index(after) + 1 :]


def metrics_in(step):
    text = (ROOT / PAGE).read_text().partition(f"\n## {step}.")[2].partition("\n## ")[0]
    return set(re.findall(r"`(maskd_client_\w+)`", text))


def copying(example, max_tokens, **fields):
    """So small a model does as it is shown, right or wrong."""
    message = {"role": "assistant", "content": f"{example}\nAgain:\n" * 3}
    return fields | {
        "messages": [{"role": "user", "content": "Repeat."}, message],
        "continue_final_message": True,
        "add_generation_prompt": False,
        "max_tokens": max_tokens,
    }


def calling(name, arguments, max_tokens):
    call = f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
    return copying(call, max_tokens, tools=[TOOL])


def answering(example, schema, max_tokens=12, **fields):
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return copying(example, max_tokens, response_format=form, **fields)


def requests(field):
    """Each with its verdict, reason and place. `field` holds a request's options in this engine."""
    # The stock backend takes oneOf for anyOf.
    once = closed(a={"oneOf": [{"const": 1}, {"enum": [1, 2]}]})
    twice = PAIR | {"items": {"type": "array", "items": {"type": "string"}}, "uniqueItems": True}
    sets = {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": closed(a=twice)}}]
    }
    # Shown as whole turns, so that the model ends its own.
    call = '<tool_call>\n{"name": "f", "arguments": {"a": [[], []]}}\n</tool_call>'
    turn = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": call}]
    sets |= {"messages": [*turn * 3, turn[0]], "max_tokens": 40}
    regex = {"structured_outputs": {"choice": ["yes", "no"]}}
    regex = {"regex": "yes|no"} if field == "custom_params" else regex
    forced = {"tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "book"}}}
    return {
        "indented": (answering('{\n  "a": true\n}', closed(a={"type": "boolean"})), "agreed"),
        "choice": (copying("yes", 4, **regex), "agreed"),
        "call": (calling("book", '{"nights": 14}', 24), "agreed"),
        "prose": (copying("No room.", 3, tools=[TOOL]), "agreed"),
        "value": (calling("book", '{"nights": 5}', 23), "masked value #/properties/nights"),
        "key": (calling("book", '{"days": 7}', 20), "masked undeclared_key #"),
        "tool": (calling("rent", "{}", 13), "masked malformed_call"),
        "named": (copying("x", 6, **forced), "agreed"),
        "one_of": (answering('{"a": 1}', once), "masked value #/properties/a"),
        "spaces": (answering('{"a" : true}', closed(a={"type": "boolean"})), "masked layout #"),
        "set": (sets, "invalid value #/properties/a/uniqueItems"),
        "exact": (
            sets | {"max_tokens": 1, field: {"maskd_best_effort": 0}},
            "refused keyword #/properties/a/uniqueItems",
        ),
        "option": (answering("1", {"const": 1}, **{field: {"maskd_spans": 0}}), "refused option"),
    }


def bodies(cases, id_field):
    common = {"model": MODEL, "temperature": 0, "return_token_ids": True}
    return {name: common | body | {id_field: f"{name}-"} for name, (body, _) in cases.items()}


def outputs(server, sent):
    """The tokens of each, or its status if it fails."""

    def ask(body):
        try:
            response = server.client.post("/chat/completions", body=body, cast_to=object)
        except openai.APIStatusError as error:
            return error.status_code
        [choice] = response["choices"]
        return choice.get("token_ids") or choice["response_token_ids"]

    with ThreadPoolExecutor(8) as threads:
        return dict(zip(sent, threads.map(ask, sent.values()), strict=True))


def verdicts(server, names):
    """The fields of each request's line in the log."""
    eventually(lambda: server.log().count("maskd shadow: ") == len(names), 120)
    eventually(lambda: server.metric("maskd_client_shadowed_total") == len(names))
    lines = re.findall(r"maskd shadow: (.*)", server.log())
    found = [{k: json.loads(v) for k, v in re.findall(r'(\w+)=("[^"]*"|\d+)', x)} for x in lines]
    return {re.match(r"(?:chatcmpl-)?(\w+)", each["request_id"])[1]: each for each in found}


def assert_predicted(cases, judged, before, after, tokenizer):
    told = {
        name: " ".join(each[key] for key in ("verdict", "reason", "place") if key in each)
        for name, each in judged.items()
    }
    assert told == {name: verdict for name, (_, verdict) in cases.items()}, before
    for name, each in judged.items():
        if each["verdict"] in ("refused", "invalid"):
            assert after[name] == 400, name
            continue
        was, now = tokenizer.decode(before[name]), tokenizer.decode(after[name])
        # A span may split the text otherwise, so that a token limit cuts it elsewhere.
        is_same = was.startswith(now) or now.startswith(was)
        assert is_same == (each["verdict"] == "agreed"), (name, was, now)
        assert after[name][: each["tokens"]] == tokenizer.encode(was)[: each["tokens"]], name


def daemon_of(server):
    family = psutil.Process(server._process.pid).children(recursive=True)
    [daemon] = [each for each in family if "--exit-with-stdin" in each.cmdline()]
    return daemon


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_watched(server, field):
    """After the requests above."""

    def value(name, **labels):
        return server.metric(f"maskd_client_{name}_total", **labels)

    # The model would write the other answer, and a sample of its steps shows that.
    fought = copying("yes", 4, cache_salt="secret", **{field: {"maskd_name": 'a"\nb'}})
    fought |= {"response_format": answering("", {"type": "integer"})["response_format"]}
    fought = bodies({"fought": (fought, "")}, "user")

    def is_overruled():
        outputs(server, fought)
        return value("overruled_steps", schema='a"\ufffdb', mask="open")

    eventually(is_overruled, 40)
    eventually(lambda: value("request_errors", schema="f", status="400") == 2)
    assert all(f"\n{name}" in server.page() for name in metrics_in(4))
    assert value("overruled_steps", schema="book") < value("sampled_steps", schema="book")
    assert 20 < value("passes_saved", schema="book") < value("output_tokens", schema="book")
    assert value("requests", tenant="", schema="book") >= 6
    assert re.search(r'requests_total\{.*tenant="salt:', server.page())
    assert "secret" not in server.page()
    assert re.search(r'maskd answered 400: request_id="\S*exact\S*" .*schema="f"', server.log())


def assert_restarted(server):
    daemon_of(server).kill()
    server.client.max_retries = 10
    assert server.chat("x", {"const": 77}).choices[0].message.content == "77"
    assert "starting maskd's daemon again" in server.log()
