"""`maskd check` reads a request as a server would."""

import json

import pytest
from support import PERSON, closed

SET = closed(x={"type": "array", "uniqueItems": True})
TAG = {"type": "structural_tag", "format": {"type": "json_schema", "json_schema": SET}}
FLAT = {"type": "json_schema", "name": "set", "schema": SET}
FORM = {"type": "json_schema", "json_schema": {"name": "set", "schema": SET}}
TOOL = {"name": "f", "parameters": SET}
THEIRS = {"name": "f", "input_schema": SET}
CHAT = {"model": "m", "messages": []}
SHAPES = [
    CHAT | {"response_format": FORM},
    CHAT | {"response_format": TAG},
    CHAT | {"structured_outputs": {"json": SET}},
    {"prompt": "x", "structured_outputs": {"json": json.dumps(SET), "regex": None}},
    CHAT | {"structured_outputs": {"structural_tag": json.dumps(TAG)}},
    CHAT | {"extra_body": {"structured_outputs": {"json": SET}}},
    CHAT | {"tools": [{"type": "function", "function": TOOL}], "tool_choice": None},
    CHAT | {"tools": [{"name": "g"}], "response_format": FORM},
    CHAT | {"tools": [THEIRS], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
    CHAT | {"tools": [THEIRS | {"type": "custom"}], "tool_choice": {"type": "tool", "name": "f"}},
    CHAT | {"tools": [THEIRS, {"type": "web_search_20250305"}], "tool_choice": {"type": "auto"}},
    CHAT | {"output_config": {"format": FLAT}},
    {"input": "x", "text": {"format": FLAT}},
    {"input": "x", "tools": [{"type": "namespace", "name": "n", "tools": [TOOL]}]},
    {"prompt": "x", "json_schema": json.dumps(SET)},
    {"text": "x", "sampling_params": {"json_schema": json.dumps(SET)}},
    {"token_ids": [1], "sampling_params": {"structured_outputs": {"json": SET}}},
    {"url": "/v1/chat/completions", "body": CHAT | {"response_format": FORM}},
    {"type": "access", "request": json.dumps(CHAT | {"response_format": FORM})},
]


def log(*bodies):
    return "".join(f"{json.dumps(body)}\n" for body in bodies)


def entries(check, bodies, *flags):
    """Each request's entry, from a log of them."""
    [report] = check({"r.jsonl": log(*bodies)}, "--json", *flags)[1]
    by_line = {line: entry for entry in report["schemas"] for line in entry["lines"]}
    return [by_line[1 + index] for index in range(len(bodies))]


@pytest.mark.parametrize("body", SHAPES)
def test_each_shape_is_served_by_default_and_refused_without_best_effort(check, monkeypatch, body):
    [served] = entries(check, [body])
    assert (served["status"], served["unenforced"][0]["keyword"]) == ("ok", "uniqueItems")
    monkeypatch.setenv("MASKD_BEST_EFFORT", "false")
    status, [report] = check({"r.json": body}, "--json")
    assert (status, report["error"]["keyword"]) == (1, "uniqueItems")


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"regex": "a+"}},
        {"structured_outputs": {"choice": ["a", "b"]}},
        {"structured_outputs": {"grammar": 'root ::= "a"'}},
        {"structured_outputs": {"grammar": 'start: "a"'}},
        {"regex": "a"},
        {"ebnf": 'root ::= "a"'},
    ],
)
def test_grammars_that_are_not_json(check, fields):
    assert [check({"r.json": CHAT | fields}, f"--text={t}")[0] for t in ("a", "c")] == [0, 1]


def test_a_requests_own_options_come_last_and_are_checked(check, monkeypatch):
    body = CHAT | {"response_format": FORM}
    own = [
        body | {field: {"maskd_best_effort": False}} for field in ("vllm_xargs", "custom_params")
    ]
    vllm, sglang = (entries(check, [b], "--best-effort")[0]["error"]["message"] for b in own)
    assert ("request's vllm_xargs" in vllm, "request's custom_params" in sglang) == (True, True)
    tenant = [body | {"vllm_xargs": {"maskd_tenant": "acme"}}]
    assert "cannot set 'maskd_tenant'" in entries(check, tenant)[0]["error"]["message"]
    monkeypatch.setenv("MASKD_REQUEST_OPTIONS", "tenant")
    assert entries(check, tenant)[0]["status"] == "ok"


def test_what_constrains_nothing_and_what_a_server_refuses(check):
    tools = {"tools": [TOOL]}
    cases = {
        "unconstrained": [
            {},
            tools | {"tool_choice": {"type": "none"}},
            tools | {"vllm_xargs": {"maskd_auto_tools": 0}},
            {"tools": [{"type": "web_search"}], "response_format": {"type": "text"}},
        ],
        "refused": [
            tools | {"tool_choice": {"type": "tool", "name": "absent"}},
            tools | {"tool_choice": "required", "regex": "a"},
            {"structured_outputs": {}},
            {"structured_outputs": {"regex": 7}},
            {"tools": "f"},
            {"regex": "a", "custom_params": 7},
        ],
    }
    for status, some in cases.items():
        found = entries(check, [CHAT | fields for fields in some])
        assert [entry["status"] for entry in found] == [status] * len(some)
    assert check({"r.json": CHAT}, "--strict") == (0, "r.json: the request constrains nothing\n")
    status, out = check({"r.json": CHAT | {"guided_json": PERSON}}, "--strict")
    assert (status, "the engines ignore 'guided_json'" in out) == (1, True)
    twice = {"r.json": CHAT | {"tools": [TOOL, TOOL]}}
    assert [check(twice, *flags)[0] for flags in ([], ["--strict"])] == [0, 1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_is_summed_up_by_schema(check, encoding):
    def named(name, schema, prompt="secret"):
        form = {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}
        return {"prompt": prompt, "response_format": form}

    people = [named("person", PERSON, str(n)) for n in range(1200)]
    text = log(*people, CHAT, named("no\nne", False), named("empty", {"properties": {}}))
    status, out = check({"access.log": text.encode(encoding)})
    refused, person, empty, warning, total = out.splitlines()
    assert refused.startswith(r'access.log:1202: "no\nne", 1 request: refused: ')
    assert person.startswith('access.log:1: "person", 1,200 requests: exact')
    assert (empty.split(": ")[1], "only be {}" in warning) == ('"empty", 1 request', True)
    assert (status, total) == (
        1,
        "access.log: 1,203 requests with 3 grammars: "
        "1,201 served, 1 refused, 1 unconstrained; 1 with warnings",
    )


def test_a_line_that_cannot_be_read_is_named_and_the_rest_are_checked(check):
    status, out = check({"r.jsonl": log(SHAPES[0], [1]) + '\n{"model": "secr\n' + log(SHAPES[0])})
    assert (status, "secr" in out, '"set", 2 requests' in out) == (2, False, True)
    assert (
        "r.jsonl:2: unreadable: it holds no request\nr.jsonl:4: unreadable: it is not JSON" in out
    )
    assert check({"r.jsonl": "\n"}) == (2, "r.jsonl: unreadable: r.jsonl is empty\n")
    assert check({}, "absent.jsonl")[0] == 2
