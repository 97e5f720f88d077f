"""Shadow mode's verdict on an output. The engines' servers are in tests/engines."""

import contextlib
import json
import logging

import pytest
from cases import REFUSED
from daemons import eventually
from support import closed

import maskd_client as mc
from maskd_client import _metrics
from maskd_client.engines._serving import calls
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.senders import Sender
from maskd_client.engines._serving.service import Service
from maskd_client.engines._serving.shadow.judge import Case, Judge

END = "<|im_end|>"
NUMBER, TEXT = {"type": "integer", "minimum": 10}, {"type": "string"}
PET = {
    "anyOf": [
        closed(kind={"const": "cat"}, lives=NUMBER),
        closed(kind={"const": "dog"}, breed={"enum": ["pug", "collie"]}),
    ]
}
OWNER = closed(name=TEXT, age=NUMBER, pets={"type": "array", "items": {"$ref": "#/$defs/a~1b"}})
OWNER |= {"$defs": {"a/b": PET}}
BEGUN = '{"name": "Ana", "age": 34, "pets": [{"kind": "dog", '
DOG = "/$defs/a~1b/anyOf/1"
WEATHER = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}, "days": NUMBER}}
TOOLS = [
    {"name": "get_weather", "parameters": WEATHER | {"required": ["days"]}},
    {"name": "get", "parameters": closed(place=closed(city=TEXT))},
]


@pytest.fixture(scope="module")
def judge(daemon, tokenizer):
    options = Options(daemon.target, shadow=True, step_timeout=30)
    with contextlib.closing(Service(options, tokenizer, len(tokenizer))) as service:
        _metrics.is_shadow = False
        yield Judge(service, logging.getLogger("judged"))


@pytest.fixture(scope="module")
def case(tokenizer):
    def make(grammar, *pieces, limit=200, **extra):
        def spec_for(options):
            if isinstance(grammar, dict):
                return mc.JsonSchema(grammar, **options.for_schemas(False))
            return calls.spec_of_tag(grammar, options) if isinstance(grammar, str) else grammar

        output = [token for piece in pieces for token in tokenizer.encode(piece)]
        extra = {f"maskd_{name}": value for name, value in extra.items()}
        sender = Sender("acme", "a\nb")
        return Case("r1", sender, spec_for, extra, None, output, lambda: 0, [2], limit, True)

    return make


def tools(format, choice="auto", answer=None):
    return json.dumps(calls.as_tag(json.dumps(TOOLS), choice, True, format, answer))


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def xml(**arguments):
    listed = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function=get_weather>\n{listed}</function>\n</tool_call>"


@pytest.mark.parametrize(
    "pieces",
    [
        [BEGUN + '"breed": "pug"}]}', END],
        [json.dumps({"name": "Ana", "age": 34, "pets": []}, indent=2), END],
        ['{"name":"Ana","age":34,"pets":[]}', END],
        # Split as no tokenizer would, inside forced text and across its end.
        ['{"n', "a", 'me": "Ana", "ag', 'e": 34, "p', 'ets": []}', END],
        # Cut off by its token limit, in the middle of a span's token.
        ['{"na'],
    ],
)
def test_an_output_that_the_switch_allows_is_agreed(judge, case, pieces):
    assert judge.verdict(case(OWNER, *pieces)).verdict == "agreed"


@pytest.mark.parametrize(
    ("text", "reason", "pointer"),
    [
        ('{"age": 34, "name": "Ana"', "key_order", "/properties/age"),
        ('{"name": "Ana", "agent": 1', "undeclared_key", ""),
        ('{"name": "Ana", "name": "Bo"', "repeated_key", "/properties/name"),
        ('{"name": "Ana"}', "missing_key", ""),
        ('{\n  "name": "Ana",\n  "age": 34\n}', "missing_key", ""),
        ('{"name": "Ana", "age": 3, "pets": []}', "value", "/properties/age"),
        ('{"name": null', "value", "/properties/name"),
        (BEGUN + '"breed": "poodle"}]}', "value", f"{DOG}/properties/breed"),
        (BEGUN + '"lives": 19}]}', "undeclared_key", DOG),
        (BEGUN + '"breed": "pug", "age": 12}]}', "undeclared_key", DOG),
        ('{"name" : "Ana"', "layout", ""),
        ('{"name": "A<|im_start|>', "special_token", "/properties/name"),
        ('{"name": "Ana",' + END, "value", ""),
        ("Sure!", "value", ""),
    ],
)
def test_a_masked_document_has_its_reason_and_its_place(judge, case, text, reason, pointer):
    assert judge.verdict(case(OWNER, text))[:2] == ("masked", (reason, pointer, None))


@pytest.mark.parametrize(
    ("grammar", "text", "why"),
    [
        ("hermes", "I will get it. " + hermes("get_weather", '{"days": 12}') + END, None),
        ("hermes", hermes("get_wind", "{}"), ("malformed_call", None, None)),
        ("hermes", "<tool_call>\n{'name': 'get'", ("malformed_call", None, None)),
        ("hermes", hermes("get", "{place: 1}"), ("malformed_call", "", "get")),
        ("hermes", hermes("get_weather", '{"unit": "C"}'), ("missing_key", "", "get_weather")),
        (
            "hermes",
            hermes("get_weather", '{"days": 12}') + hermes("get", '{"place": {"town": "get"}}'),
            ("undeclared_key", "/properties/place", "get"),
        ),
        ("qwen3_coder", xml(days=12, unit="K"), ("value", "/properties/unit", "get_weather")),
        ("qwen3_coder", xml(days=12, hours=1), ("undeclared_key", "", "get_weather")),
        ("qwen3_coder", xml(unit="C"), ("missing_key", "", "get_weather")),
    ],
)
def test_a_call_is_judged_by_its_tools_schema(judge, case, grammar, text, why):
    verdict = judge.verdict(case(tools(grammar), text))
    assert verdict[:2] == (("masked", why) if why else ("agreed", ("", None, None)))


def test_other_grammars_and_a_requests_own_options(judge, case):
    def why(*arguments, **options):
        verdict = judge.verdict(case(*arguments, **options))
        return verdict.verdict, *verdict.why[:2]

    assert why(mc.Regex("a+"), "ab") == ("masked", "value", None)
    assert why(OWNER, '{"age": 34, "name": "Ana"', key_order="any")[0] == "agreed"
    assert why(tools("hermes", answer=OWNER), '{"age": 1')[:2] == ("masked", "key_order")
    tag = {"begin": "<f>", "schema": WEATHER, "end": "</f>"}
    tag = json.dumps({"type": "structural_tag", "structures": [tag], "triggers": ["<f"]})
    assert why(tag, 'So <f>{"unit": "K"}') == ("masked", "value", "/properties/unit")
    story = '{"a": "Once upon a time there was a king and a queen'
    assert why(closed(a=TEXT), story, limit=12)[0] == "agreed"
    assert why(closed(a=TEXT), story, limit=12, steer=1)[:2] == ("masked", "token_budget")
    assert why(OWNER, "{", spans=False) == ("refused", "option", None)
    twice, place = '{"tags": [{"a": ""}, {"a": ""}]}' + END, "/properties/tags/uniqueItems"
    assert why(REFUSED, twice) == ("invalid", "value", place)
    assert why(REFUSED, twice, best_effort=False) == ("refused", "keyword", place)


def test_the_passes_saved_are_those_of_spans_and_of_drafts(judge, case, monkeypatch):
    keys = ("first_of_the_keys", "second_of_the_keys")
    text = json.dumps(dict.fromkeys(keys, "x"))
    required = judge.verdict(case(closed(**dict.fromkeys(keys, TEXT)), text, END))
    assert required.tokens / 2 < required.passes_saved < required.tokens
    assert judge.verdict(case(mc.Regex("[a-z ]+"), "no text is forced", END)).passes_saved == 0
    saved = [required.passes_saved]
    for options in (Options(drafts=False), Options(spans=False)):
        monkeypatch.setattr(judge.service, "options", options)
        saved.append(judge.verdict(case(closed(**dict.fromkeys(keys, TEXT)), text, END))[3])
    assert saved[0] >= saved[1] > saved[2] == 0


def test_a_verdict_is_logged_without_the_output_and_is_no_failure(judge, case, caplog):
    def failures():
        return sum(n for key, n in _metrics.counts.items() if key.startswith("failures"))

    key = _metrics.key("shadowed", verdict="masked", reason="undeclared_key", schema="a\nb")
    before = failures()
    with caplog.at_level(logging.INFO, "judged"):
        judge.submit(case(OWNER, '{"name": "Ana", "secret": 1'))
        eventually(lambda: _metrics.counts[key] == 1)
    [line] = caplog.messages
    assert line.startswith('maskd shadow: request_id="r1" verdict="masked" reason="undeclared_key"')
    assert ' place="#" tokens=' in line
    assert line.endswith(r' tenant="acme" schema="a\nb"')
    assert failures() == before


def test_without_a_daemon_a_request_is_unchecked(case, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("maskd_client.engines._serving.service._CONNECT_SECONDS", 0.1)
    options = Options(f"unix:{tmp_path}/s")
    with contextlib.closing(Service(options, tokenizer, len(tokenizer))) as service:
        verdict = Judge(service, logging.getLogger()).verdict(case(OWNER, "{"))
    assert (verdict.verdict, verdict.why.reason) == ("unchecked", "daemon")
