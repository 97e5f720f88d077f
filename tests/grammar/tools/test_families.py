"""What each family of models writes around its calls, and what its parser would misread."""

import pytest
from daemons import learn
from support import closed
from tool_templates import TEMPLATES
from tool_templates.samples import CALLS, TOOLS
from tool_templates.tokenizer import small_tokenizer
from twins import Twins

import maskd_client as mc

BY_NAME = {n.rstrip("*"): t for t in reversed(TEMPLATES) for n in t.names.split()}
PING = TOOLS[3:]
TEXT = {"type": "string"}


def ping(name):
    return BY_NAME[name].write(CALLS[2:])


def check(marked, spec, good, bad):
    assert marked.passing(marked.compile(spec), good + bad) == good


def check_values(marked, name, schema, good, bad):
    spec = mc.Tools([{"name": "f", "parameters": closed(v=schema)}], "required", format=name)
    # Put in afterwards, since some templates would escape them.
    call = BY_NAME[name].write([("f", {"v": "@"})])
    check(marked, spec, *[[call.replace("@", value) for value in some] for some in (good, bad)])


def test_free_text_may_reason_with_special_tokens_and_no_value_holds_one(daemon, marked):
    thoughts = {
        "qwen3_coder": ("<think>", "</think>"),
        "seed_oss": ("<seed:think>", "</seed:think>"),
        "gemma4": ("<|channel>", "<channel|>"),
        "ergo": ("", "<ctrl2>"),
    }
    tools = [{"name": "f", "parameters": closed(v=TEXT)}]
    special = {token for name in thoughts for token in BY_NAME[name].special_tokens.split()}
    special |= {marker for pair in thoughts.values() for marker in pair if marker}
    tokenizer, vocabulary = small_tokenizer(sorted(special))

    with mc.connect(daemon.target, vocabulary, state_cache_bytes=0) as client:
        own = type(marked)(client, tokenizer)
        for name, (begin, end) in thoughts.items():
            call, holding = (BY_NAME[name].write([("f", {"v": v})]) for v in ("a", f"a{end}"))
            good = [f"{begin}Hm{end}\n\n{call}", f"Hm{end}No."]
            check(own, mc.Tools(tools, format=name), good, [holding])
            # A reasoning parser would take the call for part of a thought.
            check(own, mc.Tools(tools, "required", format=name), [call], [call + end])


def test_mistral_may_reason_before_a_forced_call_and_kimi_k3_before_its_response(marked):
    call = ping("mistral")
    good = [call, f"[THINK]Hm[/THINK]{call}", f"<think>Hm</think>{call}"]
    check(marked, mc.Tools(PING, "required", format="mistral"), good, [f"[THINK]Hm{call}"])
    rest = "<|open|>response<|sep|>On it" + ping("kimi_k3")
    check(
        marked, mc.Tools(PING, format="kimi_k3"), [f"Hm<|close|>think<|sep|>{rest}"], ["Hm" + rest]
    )


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [
        ("qwen3_coder", "<tool_call>\n", ""),
        ("granite", "<|tool_call|>", "<tool_call>"),
        ("gigachat3", "<|function_call|>", "<|message_sep|>\n\nfunction call<|role_sep|>\n"),
        ("muse", "ping", "ping.ping"),
        ("inkling", "<|message_model|>ping", ""),
    ],
)
def test_another_beginning_that_the_parser_reads_is_a_valid_call_too(marked, name, usual, other):
    call = ping(name).replace(usual, other)
    check(marked, mc.Tools(PING, format=name), [call], [call.replace("ping", "pong")])


def test_text_that_no_parser_takes_for_a_call_is_free(marked):
    person = 'So {"name": "Bo", "age": 3} and {\n  "name": "ping"\n}'
    late = 'So {"name": "Bo"} and {"name": "ping", "parameters": {}}'
    bad = [late.replace("ping", "pong"), late.replace("{}", '{"a": 1}'), '{"name": "Bo"}']
    check(marked, mc.Tools(PING, format="llama3_json"), [person, late], bad)
    check(marked, mc.Tools(PING, format="qwen4"), ["Write <function=f> for that."], [])
    check(marked, mc.Tools(PING, format="xlam"), ["```c\nint a[1];\n```"], ["```\n[{}]\n```"])
    check(marked, mc.Tools(PING, format="sglang:pythonic"), ["a = [len(b)]"], ["So [f(a=1)]"])


def test_a_string_that_a_parser_decodes_is_written_in_quotes(marked):
    for name in ("muse_glimmer", "functiongemma"):
        check_values(marked, name, TEXT, ["3 ways", "007", '"12"', "[a]"], ["12", " true", "[1]"])
        check_values(marked, name, TEXT | {"pattern": "^[0-9]{2}$"}, ['"12"', "01"], ["12", '"1"'])
        check_values(marked, name, {"enum": ["1", "a"]}, ['"1"', "a"], ["1"])
    check_values(marked, "muse", TEXT, ["12", "true"], [])
    check_values(marked, "muse_glimmer", {}, ["12", "a"], [])


def test_a_string_stays_valid_after_its_parser_has_trimmed_or_unquoted_it(marked):
    check_values(marked, "step3", TEXT | {"minLength": 1}, ["a\n", " a"], [" ", "\n\t"])
    check_values(marked, "step3", TEXT | {"minLength": 3}, ["a b"], ["ab ", "\nab"])
    check_values(marked, "sglang:glm47", TEXT | {"minLength": 3}, ['a"b', '"abc"'], ['"a"', "'a'"])


def test_null_is_no_string_where_a_parser_never_returns_it_as_one(marked):
    check_values(marked, "sglang:qwen3_coder", TEXT, ["nullable", ""], ["null", "NULL"])
    check_values(marked, "dots", {"type": ["string", "null"]}, ["null", "a"], [" Null"])
    check_values(marked, "qwen3_coder", TEXT, ["null"], [])


def test_minicpm_counts_the_text_inside_cdata(marked):
    good, bad = ["<![CDATA[a<&]]>", "a<b"], ["<![CDATA[a]]>", "<![CDATA[abcd]]>", "ab "]
    check_values(marked, "minicpm5", TEXT | {"minLength": 3, "maxLength": 3}, good, bad)


def test_flexible_whitespace_keeps_to_what_the_parser_takes(marked):
    tools = [{"name": "f", "parameters": closed(v=TEXT)}]
    for name, allowed in (("hy_v3", True), ("hy_v4", False)):
        spec = mc.Tools(tools, format=name, whitespace="flexible")
        call = BY_NAME[name].write([("f", {"v": "a"})]).replace("<arg_value", " <arg_value")
        assert (marked.error(marked.compile(spec), call) is None) == allowed


def test_an_answer_in_json_has_the_markers_that_its_model_puts_around_one(marked):
    form = {"type": "json_schema", "schema": closed(n={"type": "integer"})}
    for name in ("cohere_command3", "muse", "inkling"):
        good, bad = ([BY_NAME[name].with_text(text, "")] for text in ('{"n": 1}', '{"n": "1"}'))
        check(marked, mc.Tools(PING, format=name, response_format=form), [*good, ping(name)], bad)


def test_names_that_a_parser_would_route_elsewhere_are_refused(marked):
    for family, name in (("muse", "user"), ("functiongemma", "a-b"), ("sglang:gpt-oss", "a.b")):
        with pytest.raises(mc.GrammarError, match="rename the tool"):
            marked.compile(mc.Tools([{"name": name}], format=family))
    with pytest.raises(mc.GrammarError, match=r"unknown tool format 'sglang:xlam'.* sglang:qwen,"):
        marked.compile(mc.Tools(PING, format="sglang:xlam"))


def test_lfm2_validates_a_parameter_that_has_a_keywords_name(marked):
    pairs = {"type": "array", "items": closed(s=TEXT), "uniqueItems": True}
    tools = [{"name": "f", "parameters": closed(**{"from": pairs})}]
    grammar = marked.compile(mc.Tools(tools, format="lfm2", best_effort=True))
    calls = [[("f", {"from": [{"s": "a=1"}, {"s": last}]})] for last in ("_a=1", "a=1")]
    errors = [type(marked.error(grammar, BY_NAME["lfm2"].write(call))) for call in calls]
    assert errors == [type(None), mc.ValidationFailed]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["llama", "qwen3_coder", "muse_glimmer", "inkling", "minicpm5", "hy_v3"]
)
def test_cached_states_give_the_daemons_masks(daemon, name):
    vocabulary = small_tokenizer(BY_NAME[name].special_tokens.split())[1]
    short = TEXT | {"minLength": 2, "maxLength": 30}
    tools = [{"name": "f", "parameters": closed(s=short, n={"type": "integer"})}]
    openings = [
        (mc.Tools(tools, choice, format=name), "auto", options)
        for choice, options in (("required", {}), ("auto", {}), ("required", {"spare": 20}))
    ]
    with (
        mc.connect(daemon.target, vocabulary) as cached,
        mc.connect(daemon.target, vocabulary, state_cache_bytes=0) as plain,
    ):
        twins = Twins(cached, plain, openings)
        for seed in range(2):
            twins.run(seed, 50)
            learn(cached)
    assert twins.hits
