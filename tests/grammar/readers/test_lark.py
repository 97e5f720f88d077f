"""The truth is `lark` itself, with its default parser."""

import itertools
import random

import lark
import pytest
from in_process import IDS, STOP, Loaded, allowed, walk
from lark_oracle import parses

from maskd.grammar.spec import Refused

SETTINGS = r"""
?start: entry+
entry: CNAME "=" value ";" -> assignment
?value: SIGNED_NUMBER | ESCAPED_STRING | FLAG | "[" [many{value, ","}] "]"
many{item, mark}: item (mark item)*
FLAG.2: "on"i | "off"i
%import common (CNAME, SIGNED_NUMBER, ESCAPED_STRING, C_COMMENT)
%import common.WS -> SPACE
%ignore SPACE
%ignore C_COMMENT
"""

CASES = [
    (
        SETTINGS,
        [' a = [1, "x\\"y", oFF] /* b */;\n', 'a="\\\\";', 'a="\\";', "a=1 /* */ */;", "a b=1;"],
    ),
    ('start: TAG "!"\nTAG: /<.*?>/', ["<a>!", "<a>b>!", "<>!"]),
    ('start: QUOTED "!"?\nQUOTED: /".*"/', ['"a"b"!', '"a"!', '"a"!"', '"a"!!']),
    ('start: /\\w+/ " " /\\d/ /\\s/', ["größe ٣\u2003", "a-b 1 ", "名 1\t"]),
    ('start: "straße"i /[k]/i', ["STRAßEK", "\u017ftraßek", "STRASSEk", "straße\u212a"]),
    ('start: ("a".."c")~2..3 DIGIT~2\nDIGIT: "0".."9"', ["ab12", "abca12", "a12", "abc1"]),
    ('start: "(*" /(\\*(?!\\))|[^*])+/ "*)"', ["(* a * b *)", "(* a *) b *)"]),
    ("start: /[a-z]+(?=:)/ /./ | /[0-9]/ /(?<=1)x/", ["ab:", "ab;", "1x", "2x"]),
    ('start: "if" /\\b[a-z]+/\n%ignore " "', ["if x", "ifx"]),
    ("start: WORD WORD\nWORD: /[a-z]+/\n%ignore /[ ]+/", ["ab cd", "abcd", " a  b "]),
    ('start: /a|ab/ "c"', ["ac", "abc"]),
    ("start: /[a-z]{1,200}/ /[a-z0-9]/", ["ab1", "abc", "a" * 201, "a" * 202]),
    (
        "start: (LINE _NL)+\nLINE: /[a-z]+/\n_NL: /\\n\\s*/\n%ignore /\\s*#[^\\n]*/",
        ["a # b\n #c\nd\n", "a #b"],
    ),
    ('start: x\nx: "a"\n%extend x: "b"\n%override start: x x', ["ab", "a"]),
    ('start: /a.b/s /^c/m\n%ignore "\\n"', ["a\nb\nc", "a\nbc"]),
    ('start: "a" | never\nnever: "b" never\n%declare UNUSED', ["a", "b"]),
]


@pytest.mark.parametrize(("text", "samples"), CASES)
def test_it_takes_what_lark_parses(text, samples, backend):
    grammar, parser = Loaded(text, backend, "lark"), lark.Lark(text)
    expected = [parses(parser, sample) for sample in samples]
    assert list(map(grammar.takes, samples)) == expected
    assert set(expected) == {True, False}


@pytest.mark.parametrize("text", [text for text, _ in CASES if "200" not in text])
def test_lark_parses_random_walks(text):
    grammar, parser = Loaded(text, kind="lark", steerable=True), lark.Lark(text)
    outputs = [walk(grammar, random.Random(seed), 16) for seed in range(5)]
    assert [output for output in outputs if not parses(parser, output)] == []


def random_grammar(rng):
    def regex(depth=0):
        if depth > 2 or rng.random() < 0.35:
            return rng.choice(["a", "b", "é", " ", "[ab]", "[^a]", ".", "[bè]"])
        forms = [
            "{}{}",
            "{}{}",
            "({}|{})",
            "({})*",
            "({})+?",
            "({}){{1,3}}",
            "(?!{}){}",
            "(?<!a){}",
        ]
        return rng.choice(forms).format(regex(depth + 1), regex(depth + 1))

    def body(depth=0):
        if depth > 2 or rng.random() < 0.35:
            return rng.choice(["A", "B", "A", "B", "item", '"a"', '"ab"'])
        forms = ["{} {}", "{} {}", "({} | {})", "({})*", "({})?", "({})~1..3"]
        return rng.choice(forms).format(body(depth + 1), body(depth + 1))

    ignored = rng.choice(["", "%ignore / +/", '%ignore " "\n%ignore /é[^b]*/'])
    return f"start: item\nitem: {body()} | /é/\nA: /{regex()}b/\nB: /a{regex()}/\n{ignored}\n"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_a_random_grammar_takes_the_short_texts_that_lark_parses(seed, backend):
    text = random_grammar(random.Random(seed))
    parser = lark.Lark(text, ambiguity="forest")
    texts = ["".join(t) for n in range(5) for t in itertools.product("abé ", repeat=n)]
    expected = [each for each in texts if parses(parser, each)]
    assert list(filter(Loaded(text, backend, "lark").takes, texts)) == expected


def test_ignored_whitespace_is_bounded_but_a_comment_is_not():
    grammar = Loaded(SETTINGS, kind="lark")
    for place in ("{}a=1;", "a={}1;", "a=1;{}", "a=/**/{}1;"):
        assert [grammar.takes(place.format(" " * n)) for n in (64, 65)] == [True, False]
    assert grammar.takes(f"a=/*{' ' * 200}*/1;")


def test_a_count_holds_where_ignored_text_runs_into_a_terminal():
    grammar = Loaded('start: "a" ("  !" | "b")\n%ignore / /', kind="lark")
    texts = ["a  !", f"a{' ' * 66}!", f"a{' ' * 64}b", f"a{' ' * 67}!", f"a{' ' * 65}b", "a !"]
    assert list(map(grammar.takes, texts)) == [True] * 3 + [False] * 3


def test_an_escaped_quote_never_ends_a_string():
    grammar = Loaded(r"start: /'(\\'|[^'])*'/+", kind="lark")
    assert list(map(grammar.takes, [r"'a\'b''c'", r"'a\'"])) == [True, False]


@pytest.mark.parametrize(
    ("text", "valid", "invalid"),
    [
        ('start: "a"{2,} my-rule{,1}\nmy-rule: ""  "b"', ["aa", "aaab"], ["a", "aabb"]),
        ('start: name "\\n" /(.*)/\nname: /(.+)/', ["a b\n", "a\nb"], ["\nb"]),
        ('start: "x" %json {\n"type": "integer"\n} "y"', ["x12y"], ["x1.5y", "xy"]),
        ('start: head "!"\nhead[lazy]: /(.|\\n)*/ "<a>"', ["x\n<a>!"], ["<a><a>!"]),
        ('start: head "!"\nhead[suffix=";", capture]: /.*/', ["ab;!"], ["a;b;!"]),
        ('%llguidance {}\nstart: /[a-z]+/ "x"', ["abx"], ["ab"]),
        (r"start: /\p{Greek}[[:digit:]]\x{41}(?<n>b)(?i)c/", ["λ1AbC"], ["a1Abc", "λ1ABc"]),
        ('start: "\\ud83e\\udd9c"', ["🦜"], [""]),
    ],
)
def test_llguidances_extensions(text, valid, invalid, backend):
    grammar = Loaded(text, backend, "lark")
    assert [each for each in valid + invalid if grammar.takes(each)] == valid


def test_a_range_of_token_ids(backend):
    cursor = Loaded('start: <[3-5,9]> "a"', backend, "lark").open()
    assert allowed(cursor) == [3, 4, 5, 9]
    assert cursor.push(9)
    assert allowed(cursor) == [IDS[ord("a")]]
    assert not cursor.push(STOP)


def test_an_extension_that_only_llguidance_has_is_left_to_it():
    grammar = Loaded("start: WORD\r\nWORD: /[a-z]+/ & ~/bad/\r\n", "", "lark")
    assert list(map(grammar.takes, ["bat", "bad"])) == [True, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('start: a\n\na: "x" missing', "line 3: .*'missing' used but not defined"),
        ('start: a\na: ("x"\nb: "y"', "line 2: .* is not closed"),
        ('start: a\na = "x"', "line 2: .*unexpected '='"),
        ('start: a\na: "x"\na: "y"', "line 3: .* more than once"),
        ("start: A\n\nA: /(x/", "line 3: .* is malformed"),
        ("start: A\nA: /(x)\\1/", "line 2: A has a back-reference"),
        ("start: A\nA: /(?<!ab)c/", "line 2: A has a lookbehind at more than one"),
        ('start: A\nA: "x" b\nb: "y"', "line 2: .* inside terminals"),
        ('start: "x" _INDENT\n\n%declare _INDENT', "line 3: _INDENT is only declared.*post-lexer"),
        ("start: A\n%import other.A", "line 2: 'other' cannot be imported"),
        ("start: A\n%import .other.A", "line 2: 'other' cannot be imported"),
        ("start: NOPE\n%import common.NOPE", "line 2: common has no NOPE"),
        ('begin: "x"', "line 1: there is no rule named 'start'"),
        ('\nstart: "x" start', "line 2: it matches no text"),
        ('start: WORD "x"\nWORD: /[a-z]+/', "line 2: it matches no text.* WORD before"),
        ('start: t{"a"}\nt{x}: x | t{t{x}}', "line 2: the template t keeps making"),
        ('\nstart: "a"~3..2', "line 2: a repetition cannot run"),
        ('\nstart: %json {"type": }', "line 2: what follows %json is not JSON"),
        ('\nstart: %json {"type": "nope"}', "on line 2"),
        ("\nstart: <nope>", "line 2: <nope> is not one token"),
        ("start: A\nA: /a/ & missing", "line 2 has '&'"),
    ],
)
def test_a_mistake_is_refused_with_its_line(text, message):
    with pytest.raises(Refused, match=message):
        Loaded(text, "", "lark")
