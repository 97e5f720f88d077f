"""Each format takes what people write, and nothing that jsonschema's own check refuses."""

import random

import jsonschema
import pydantic
import pytest

from maskd.grammar.regular import algebra, formats

CHECKER = jsonschema.Draft202012Validator.FORMAT_CHECKER
LONGEST_HOST = ".".join(["a" * 49] * 5) + ".com"

# Good ones, good ones that a coarse reading may leave out, and bad ones.
EXAMPLES = {
    "hostname": (
        ["xn--bcher-kva.example", "r3---sn.example.", "a" * 63 + ".c9.eu-west-1.db.example.com"],
        [LONGEST_HOST, ".".join("0" * 32) + ".ip6.arpa"],
        ["", "-a", "a-.b", "a..b", "a_b", "a" * 64, "é", f"a{LONGEST_HOST}"],
    ),
    "email": (
        ["a.b.c.d.e.f@x.org", "a" * 62 + ".b@xn--bcher-kva.example", "root@localhost"],
        ['"a \\"b"@x.org', "a@[10.0.0.1]", "a@[IPv6:::1]", "a@" + LONGEST_HOST[1:]],
        ["a..b@x", ".a@x", "a.@x", "a" * 63 + ".b@x", "a@", "é@x", "a@x.", "a@" + LONGEST_HOST],
    ),
    "idn-hostname": (
        ["bücher.example", "пример.рф", "実例.テスト", "실례.테스트", "مثال.example", "a-1.b"],
        ["उदाहरण.परीक्षा", "www.müller-maschinenbau.de"],
        ["Bücher.example", "ü-.de", "xn--a.de", "a b"],
    ),
    "idn-email": (["zoë@bücher.de", "用户@例子.广告", "a@b"], [], ["zoë", "zoë@"]),
    "duration": (["PT1H30S", "P1Y2D", "PT0.5S", "P2W"], [], ["P", "PT", "P1H", "P1W1D"]),
    "uri": (["a://h:1234567/", "a://[v1.x]/"], [], ["a://é", "//h"]),
    "uri-reference": (["//h/a?b#c", ""], [], [" "]),
    "uri-template": (["/straße/{a%20b,c.d:12}{?e*}", "it's"], [], ["{a", "{}"]),
    "relative-json-pointer": (["10/a", "0#"], [], ["01/a", "/a"]),
    "date-time": (["2024-02-29t23:59:59.5Z"], [], ["2023-02-29T00:00:00Z"]),
    "regex": (
        [r"^(?=.*\d)[\w.+-]+\@\x41$", "[-a[^]"],
        ["((((a))))[b-k]{12,15}"],
        ["(", "a**", "[z-a]", "a{3,2}"],
    ),
}
PYTHON = {
    "python-email": (pydantic.EmailStr, ["zoë.a.b.c.d@bücher.de", "a@xn--bcher-kva.de"], ["a@b"]),
    "name-email": (pydantic.NameEmail, ['"Ng, Zoë" <z@x.org>', "李 <z@x.org>"], ["Zoë"]),
}


def language(name, is_coarse):
    texts, longest = formats.narrow(name, is_coarse)
    return algebra.with_length(texts, 0, longest)


def sample(state, rng):
    """It favours the ends of ranges, and heads for an end once it is long enough."""
    text, wanted = "", rng.choice([3, 12, 40, 70])
    while not (state.nullable and (len(text) >= wanted or not state.edges())):
        edges = {to: r for to, r in state.edges().items() if to.shortest <= to.longest}
        if not edges:
            break
        options = [to for to in edges if len(text) < wanted or to.shortest < state.shortest]
        state = rng.choice(options or list(edges))
        start, end = rng.choice(edges[state])
        text += chr(rng.choice([start, end - 1, rng.randrange(start, end)]))
    return text


@pytest.mark.parametrize("is_coarse", [False, True])
@pytest.mark.parametrize("name", EXAMPLES)
def test_a_format_agrees_with_the_stock_check(name, is_coarse):
    good, rare, bad = EXAMPLES[name]
    texts, rng = language(name, is_coarse), random.Random(0)
    good = good if is_coarse else good + rare
    assert [text for text in good + bad if texts.matches(text)] == good
    for text in good + [sample(formats.narrow(name, is_coarse)[0], rng) for _ in range(40)]:
        assert CHECKER.conforms(text, name) or not texts.matches(text), text
        assert formats.wide(name).matches(text)


@pytest.mark.parametrize("name", PYTHON)
def test_an_address_agrees_with_pydantic(name):
    kind, good, bad = PYTHON[name]
    assert [text for text in good + bad if language(name, False).matches(text)] == good
    for text in good:
        pydantic.TypeAdapter(kind).validate_python(text)
