"""Every format takes calls as its template writes them, and holds them to their schemas."""

import dataclasses
import json

import pytest
import xgrammar as xgr
from support import closed
from tool_templates import TEMPLATES
from tool_templates.samples import BOOKING, CALLS, TOOLS, TRIP
from tool_templates.tokenizer import small_tokenizer
from tool_templates.writing import M3, QUOTE

import maskd_client as mc
from maskd._walks import walk_within
from maskd.grammar.tools.formats import FORMATS

# The two of Mistral differ only in the tokenizer, and the tests' own is of the newer kind.
BY_NAME = {n.rstrip("*"): t for t in reversed(TEMPLATES) for n in t.names.split()}
FAMILIES = list(dict.fromkeys(t.names.split()[0].rstrip("*") for t in TEMPLATES))
XGRAMMARS = list(xgr.builtin_structural_tag._structural_tag_registry)
STYLED = ["qwen_3_coder", "deepseek_v4", "minimax_m3", "gemma_4", "cohere", "olmo3"]
BY_STYLE = {FORMATS[name].style.name: name for name in FAMILIES}
INVALID = [
    ("book", BOOKING | {"day": "soon"}),
    ("book", BOOKING | {"title": "x" * 13}),
    ("book", BOOKING | {"seats": 51}),
    ("book", {"day": "2031-03-09"}),
    ("book_trip", TRIP | {"stops": [{"name": "", "minutes": 1}]}),
    ("book_trip", TRIP | {"tags": ["x", "x"]}),
    ("ping", {"host": "a"}),
    ("pong", {}),
]


def slow_but(names, *quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


def tool(**properties):
    return [{"name": "f", "parameters": closed(**properties)}]


def written(name, *arguments):
    return [BY_NAME[name].write([("f", given)]) for given in arguments]


def test_every_name_has_a_template_and_none_of_xgrammars_is_missing():
    assert set(BY_NAME) == set(FORMATS) >= set(XGRAMMARS)
    for template in TEMPLATES:
        for mark in ("*", "sglang:"):
            names = [name.rstrip("*") for name in template.names.split() if mark in name]
            assert len({FORMATS[name] for name in names}) <= 1


@pytest.mark.parametrize(
    "name", slow_but(FAMILIES, "qwen_3", "llama", "harmony", "pythonic", *STYLED)
)
def test_calls_as_the_template_writes_them(marked, name):
    template = BY_NAME[name]
    calls = template.write(template.calls)
    backwards = template.write([("book", dict(reversed(template.calls[0][1].items())))])
    answer, both = template.with_text("a < b <<", ""), template.with_text("On it <", calls)
    invalid = [template.write([call]) for call in INVALID]
    auto = marked.compile(mc.Tools(TOOLS, format=name))
    assert marked.passing(auto, [answer, both, backwards, *invalid]) == [answer, both, backwards]
    required = marked.compile(mc.Tools(TOOLS, "required", format=name))
    assert marked.passing(required, ["", answer, calls]) == [calls]
    none = marked.compile(mc.Tools(TOOLS, "none", format=name))
    assert marked.passing(none, [answer, calls, both]) == [answer]


# What their parsers misread takes many states to avoid in a string with a length limit.
TOO_LARGE_FOR_XGRAMMAR = {
    "dots",
    "functiongemma",
    "sglang:ernie55",
    "sglang:poolside_v1",
    "sglang:xing4_0",
}


def assert_read_alike(marked, grammars, valid, invalid, walks):
    """Every grammar takes these texts, and what any of them writes within a budget."""
    for seed in range(walks):
        grammar = grammars[seed % len(grammars)]
        seq = walk_within(marked.client, grammar, grammar.min_tokens + 200 * seed // walks, seed)
        assert (seq.finished, seq.error) == (True, None)
        valid = [*valid, marked.client.vocabulary.decode(seq.tokens[:-1]).decode()]
    for grammar in grammars:
        assert marked.passing(grammar, valid + invalid) == valid, grammar.backend


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_xgrammar_and_budgets_follow_each_familys_frame(marked, name):
    tools, write = tool(n={"type": "boolean"}), BY_NAME[name].write
    spec = mc.Tools(tools, "required", format=name)
    grammars = [marked.compile(spec, each, steerable=True) for each in ("llguidance", "xgrammar")]
    valid = write([("f", {"n": True}), ("f", {"n": False})][: BY_NAME[name].most_calls])
    assert_read_alike(marked, grammars, [valid], [write([("f", {})]), write([("g", {})])], 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*BY_STYLE.values(), *TOO_LARGE_FOR_XGRAMMAR}))
def test_xgrammar_and_budgets_follow_each_style_of_arguments(marked, name):
    spec, template = mc.Tools(TOOLS, "required", format=name), BY_NAME[name]
    grammars = [marked.compile(spec, "llguidance", steerable=True)]
    if name in TOO_LARGE_FOR_XGRAMMAR:
        with pytest.raises(mc.GrammarError, match="use llguidance"):
            marked.compile(spec, "xgrammar")
    else:
        grammars.append(marked.compile(spec, "xgrammar", steerable=True))
    # On xgrammar a string with a length limit forgoes "<", with which MiniCPM escapes an "&".
    title = "x y" if name == "minicpm5" else "x & y"
    calls = [("book", template.calls[0][1] | {"title": title}), *template.calls[1:]]
    invalid = [template.write([call]) for call in INVALID]
    assert_read_alike(marked, grammars, [template.write(calls)], invalid, 4)


@pytest.mark.parametrize("name", ["hermes", "llama", "kimi_k3", "harmony", "minimax", "xlam"])
def test_a_response_format_beside_tools(marked, name):
    answer_format = {"type": "json_schema", "schema": closed(name={"type": "integer"})}
    template, call = BY_NAME[name], BY_NAME[name].write(CALLS[1:])
    answer, *others = (template.with_text(t, "") for t in ('{"name": 1}', '{"name": "1"}', "Hi"))
    for choice, good in (("auto", [call, answer]), ("required", [call]), ("none", [answer])):
        grammar = marked.compile(
            mc.Tools(TOOLS, choice, format=name, response_format=answer_format)
        )
        assert marked.passing(grammar, [call, answer, *others]) == good


@pytest.mark.parametrize(
    ("name", "marker"),
    [
        ("hermes", "</tool_call>"),
        ("mistral", "[TOOL_CALLS]"),
        ("harmony", "<|call|>"),
        ("qwen3_xml", "< /parameter\t>"),
        ("qwen3_xml", "</function>"),
        ("minimax", "<parameter  name ="),
        ("glm47", "</tool_call>"),
        ("gemma4", QUOTE),
        ("minimax_m3", M3),
        ("lfm2", "<|tool_call_end|>"),
    ],
)
def test_no_value_holds_what_a_parser_would_act_on(marked, backend, name, marker):
    text = {"type": "string"}
    tools = tool(free=text, short=text | {"maxLength": 5000}, list={"items": text, "type": "array"})
    if backend == "xgrammar":
        del tools[0]["parameters"]["properties"]["short"]["maxLength"]
    good = {"free": marker[:-1], "short": marker[0] + marker[:-1], "list": [marker[1:-1]]}
    bad = [good | {"free": f"a{marker}"}, good | {"short": marker[0] + marker}]
    bad += [good | {"list": [marker.replace("\t", " ")]}]
    grammar = marked.compile(mc.Tools(tools, format=name), backend)
    assert marked.passing(grammar, written(name, good, *bad)) == written(name, good)


@pytest.mark.slow
def test_xgrammar_takes_a_length_limit_by_forgoing_the_markers_first_character(marked):
    grammar = marked.compile(mc.Tools(tool(s={"maxLength": 99, "type": "string"})), "xgrammar")
    texts = written("qwen_3", {"s": "x" * 99}, {"s": "x" * 100}, {"s": "<"})
    escaped = texts[2].replace('"<"', '"\\u003c"')
    assert marked.passing(grammar, [*texts, escaped]) == [texts[0], escaped]


@pytest.mark.parametrize("name", ["hermes", "glm47", "gemma4"])
def test_long_length_limits_are_not_counted_out_while_compiling(marked, name):
    text = {"type": "string", "minLength": 3000, "maxLength": 1_000_000}
    tools = [{"type": "function", "function": tool(s=text)[0]}]
    tag = xgr.get_model_structural_tag("qwen_3_coder", tools, reasoning="disabled")
    for spec, family in (
        (mc.Tools(tools, format=name), name),
        (mc.StructuralTag(tag), "qwen3_xml"),
    ):
        texts = written(family, {"s": "a" * 3000}, {"s": "a" * 2999})
        assert marked.passing(marked.compile(spec), texts) == texts[:1]


def test_a_string_is_never_read_as_a_value_that_the_schema_forbids(marked):
    kinds = [{"type": "string"}, {"type": "integer", "minimum": 9}]
    kinds.append({"type": "array", "items": {"type": "integer"}})
    grammar = marked.compile(mc.Tools(tool(v={"anyOf": kinds}), format="glm47"))
    good = written("glm47", *[{"v": v} for v in (9, [1], "3 ways", "[draft]", "{x}")])
    bad = written("glm47", *[{"v": v} for v in (3, " 3", "\u0663", ["a"], " [1]", {}, True)])
    assert marked.passing(grammar, good + bad) == good


@pytest.mark.parametrize("name", ["qwen_3_coder", "gemma_4", "kimi_k3", "olmo3"])
def test_no_key_comes_twice(marked, name):
    grammar = marked.compile(mc.Tools(TOOLS, format=name))
    good = BY_NAME[name].write([("resize", {"other": "a", "width": 3, "again": "b"})])
    twice = [good.replace("again", key) for key in ("width", "other")]
    assert marked.passing(grammar, [good, *twice]) == [good]


@pytest.mark.parametrize("name", slow_but(dict.fromkeys([*STYLED, *BY_STYLE.values()]), *STYLED))
def test_distinct_items_and_best_effort_in_every_style(marked, name):
    tags = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    pairs = tags | {"items": closed(n={"type": "integer"}, s={"type": "string"})}
    with pytest.raises(mc.GrammarError, match="tool 'f': uniqueItems at #/properties/pairs"):
        marked.compile(mc.Tools(tool(tags=tags, pairs=pairs), format=name))
    grammar = marked.compile(mc.Tools(tool(tags=tags, pairs=pairs), format=name, best_effort=True))
    # That parser would read it as a number.
    digit = "01" if name == "functiongemma" else "1"
    one, two = {"n": 1, "s": digit}, {"n": 2, "s": "a: {b}"}
    good = {"tags": [digit, "a"], "pairs": [one, two]}
    texts = written(name, good, good | {"tags": ["a", "a"]}, good | {"pairs": [two, one, two]})
    errors = [type(marked.error(grammar, text)) for text in texts]
    assert errors == [type(None), mc.TokenRejected, mc.ValidationFailed]


def test_keys_that_minimax_m3_repeats_are_undeclared_only_with_best_effort(marked):
    spec = mc.Tools(tool(env={"type": "object"}), format="minimax_m3")
    empty, filled = written("minimax_m3", {"env": {}}, {"env": {"a": "1", "b": ["x"]}})
    texts = [empty, filled, filled.replace("</a>", "</c>")]
    assert marked.passing(marked.compile(spec), texts) == [empty]
    assert marked.passing(marked.compile(spec, best_effort=True), texts) == [empty, filled]


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("qwen3_xml", ["<tool_call><function=ping>", "So\n<function=ping>\n</function>"]),
        ("minimax_m2", ["<invoke name='ping'>"]),
        ("deepseek_v4", ['<\uff5cDSML\uff5cinvoke name="ping">', "<\uff5cDSML\uff5ctoolcalls>"]),
        ("llama3_json", ['{"a": 1}', 'So { "name": "f", "parameters": {', 'So {"parameters": {}']),
        ("hermes", ["<<tool_call>", "<tool_<tool_call>x"]),
    ],
)
def test_free_text_cannot_hold_what_a_parser_takes_for_a_call(marked, backend, name, texts):
    grammar = marked.compile(mc.Tools(TOOLS[3:], format=name), backend)
    call = BY_NAME[name].write(CALLS[2:]).lstrip()
    good = ["<functional> {x} <tool", f"So {call[:3]}{call}"]
    assert marked.passing(grammar, good + texts) == good


def test_names_are_escaped_or_refused_and_name_no_special_token(marked):
    name = 'say "hi" & <|end|>'
    tools = [{"name": name, "parameters": closed(s={"type": "string"})}]
    grammar = marked.compile(mc.Tools(tools))
    text = BY_NAME["qwen_3"].write([(name, {"s": ""})])
    assert isinstance(marked.error(grammar, text), mc.TokenRejected)
    tools[0]["name"] = name = 'say "hi" &'
    for family, spelled in (("qwen_3", name), ("kimi_k3", "say &quot;hi&quot; &amp;")):
        text = BY_NAME[family].write([(spelled, {"s": ""})])
        assert marked.error(marked.compile(mc.Tools(tools, format=family)), text) is None
    for family in (f for f in FAMILIES if FORMATS[f].style.syntax != "python"):
        name = {"functiongemma": "a_b", "sglang:gpt-oss": "a-b"}.get(family, "a.b-c")
        grammar = marked.compile(mc.Tools([{"name": name}], format=family))
        assert marked.error(grammar, BY_NAME[family].write([(name, {})])) is None, family
    for family, name in (("minimax", 'a"'), ("gemma4", "a{"), ("hermes", "</tool_call>")):
        with pytest.raises(mc.GrammarError, match="rename the tool") as refusal:
            marked.compile(mc.Tools([{"name": name}], format=family))
        assert refusal.value.tool == name
    with pytest.raises(mc.GrammarError, match=r"tool 'f'.* would not read back, such as 'a>b'"):
        marked.compile(mc.Tools(tool(**{"a>b": {}}), format="qwen3_xml"))


def test_harmony_ends_on_its_own_stop_tokens_and_older_mistrals_write_a_list(daemon):
    special = [*BY_NAME["harmony"].special_tokens.split(), "[TOOL_CALLS]"]
    tokenizer, vocabulary = small_tokenizer(special)
    stops = [tokenizer.token_to_id(token) for token in ("<|call|>", "<|return|>")]
    header = "<|channel|>commentary to=functions.ping <|constrain|>json<|message|>"
    texts = [
        (
            "harmony",
            f"<|channel|>analysis<|message|>Hm<|end|><|start|>assistant{header}{{}}<|call|>",
        ),
        ("harmony", "<|channel|>final<|message|>Hi<|return|>"),
        ("mistral", '[TOOL_CALLS][{"name": "ping", "arguments": {}}]<|return|>'),
    ]
    with mc.connect(daemon.target, dataclasses.replace(vocabulary, stop_tokens=stops)) as client:
        for name, text in texts:
            with client.open(client.compile(mc.Tools(TOOLS[3:], format=name))) as seq:
                seq.accept(tokenizer.encode(text).ids)
                assert (seq.finished, seq.error) == (True, None)


@pytest.mark.parametrize("name", slow_but(XGRAMMARS, "kimi_k3", "mimo"))
def test_the_tag_that_an_engine_makes_is_lowered_alike(marked, name):
    tools = json.loads(json.dumps(TOOLS[:2] + TOOLS[3:]))
    tag = xgr.get_model_structural_tag(name, tools, reasoning="disabled", any_order=True)
    grammar, template = marked.compile(mc.StructuralTag(tag)), BY_NAME[name]
    before = "\n</think>\n\n\n\n" if name == "minimax" else ""
    calls = [("book", dict(reversed(BOOKING.items()))), *CALLS[1:]]
    good, *bad = (before + template.write(some) for some in [calls, *[[c] for c in INVALID]])
    assert marked.passing(grammar, [good, *bad]) == [good]
    tools[0]["function"] = {"name": "a.b-c", "parameters": closed(s={"pattern": r"\b"})}
    with pytest.raises(mc.GrammarError) as refusal:
        marked.compile(mc.StructuralTag(xgr.get_model_structural_tag(name, tools)))
    assert refusal.value.tool == "a.b-c"


def test_a_tag_in_qwens_style_takes_either_spacing_and_no_bare_call(marked, backend):
    schema = closed(s={"enum": ["x"]}, n={"type": "array", "maxItems": 0})
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    tag = xgr.get_model_structural_tag("qwen_3_coder", tools, reasoning="disabled")
    [call] = written("qwen_3_coder", {"s": "x", "n": []})
    tight = call.replace(">\nx\n<", ">x<").replace(">\n[]\n<", ">[]<")
    bad = [call.replace("\nx", "\n\nx"), call.replace("\n", "", 1), call.partition("\n")[2]]
    grammar = marked.compile(mc.StructuralTag(tag), backend)
    assert marked.passing(grammar, [call, tight, *bad]) == [call, tight]


def test_a_tags_excludes_leave_the_other_keywords_in_force(marked, backend):
    schema = {"type": "array", "items": {"type": "string", "maxLength": 4}, "maxItems": 2}
    content = {"type": "json_schema", "json_schema": schema, "excludes": ["aba", "<b"]}
    grammar = marked.compile(mc.StructuralTag({"format": content}), backend)
    good = ['["ab", "a"]', '["b<a"]']
    assert marked.passing(grammar, [*good, '["aaba"]', '["<<b"]', '["12345"]']) == good
