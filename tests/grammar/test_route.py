import json

import pytest
from in_process import VOCAB
from support import closed

from maskd.grammar.lower import lower
from maskd.grammar.route import route
from maskd.grammar.spec import Refused, Spec
from maskd.grammar.tools.lower import Setting

XGRAMMAR_FIRST, LLGUIDANCE_FIRST = ("xgrammar", "llguidance"), ("llguidance", "xgrammar")
CITY = closed(city={"type": "string"})


def backends(kind, text, backend=""):
    setting = Setting(100, lambda text: False, None, VOCAB)
    return route(lower(Spec(kind, text), setting), backend)


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("json_schema", json.dumps(CITY), LLGUIDANCE_FIRST),
        ("structural_tag", '{"format": {"type": "any_text"}}', LLGUIDANCE_FIRST),
        ("regex", "a+", LLGUIDANCE_FIRST),
        ("substring", "a quote", LLGUIDANCE_FIRST),
        ("ebnf", 'root ::= "a"+', LLGUIDANCE_FIRST),
        ("lark", 'start: "a"+', LLGUIDANCE_FIRST),
        ("ebnf", 'root ::= "a" <[98]>', XGRAMMAR_FIRST),
        ("lark", "start: A\nA: /a+/ & /.{3}/", XGRAMMAR_FIRST),
        ("ebnf", 'root ::= a "b"\na ::= "a" (= "b")', ("xgrammar",)),
    ],
)
def test_auto_goes_by_the_kind_of_spec_and_the_extensions_that_it_uses(kind, text, expected):
    assert backends(kind, text) == expected


@pytest.mark.parametrize("name", ["xgrammar", "llguidance"])
def test_a_named_backend_is_the_only_one_tried(name):
    assert backends("regex", "a", name) == (name,)


def test_an_unknown_backend_is_refused_with_the_choices():
    with pytest.raises(Refused, match="unknown backend 'outlines'; use 'auto'"):
        backends("regex", "a", "outlines")
