"""Grammars of a programming language's size, whose keywords may run into names."""

import itertools
import json
import random

import lark
import pytest
from in_process import Loaded
from lark_oracle import parses

from maskd.backends.llguidance import files, left_corners
from maskd.grammar import cfg
from maskd.grammar.readers import lexemes

LEVELS = ["||", "&&", "|", "^", "&", "== !=", "< > <= >= is in", "<< >>", "+ -", "* / %"]
LANGUAGE = r"""
start: (function | record)*
record: "public"? "record" NAME "{" (type NAME ";")* "}"
function: ("public" | "static" | "inline")* type NAME "(" [type NAME ("," type NAME)*] ")" block
type: "int" | "integer" | "double" | "string" | "bool" | NAME | type "[" "]"
block: "{" statements? "}"
statements: statement | statements statement
statement: block | type NAME ("=" level0)? ";" | postfix ("=" | "+=" | "/=") level0 ";"
    | postfix ";" | "if" "(" level0 ")" statement ("else" statement)?
    | "do" statement "while" "(" level0 ")" ";" | "for" NAME "in" level0 block
    | ("return" | "throw" | "yield") level0? ";" | ("break" | "continue") ";"
level10: postfix | ("-" | "!" | "not" | "new" | "sizeof") level10
postfix: NAME | NUMBER | ESCAPED_STRING | "true" | "false" | "null" | "(" level0 ")"
    | postfix "." NAME | postfix "[" level0 "]" | postfix "(" [level0 ("," level0)*] ")"
%import common (ESCAPED_STRING, WS, C_COMMENT, CPP_COMMENT)
%import common.CNAME -> NAME
%import common.INT -> NUMBER
%ignore WS
%ignore C_COMMENT
%ignore CPP_COMMENT
""" + "".join(
    f"level{n}: level{n + 1} | level{n} ({'|'.join(map(json.dumps, each.split()))}) level{n + 1}\n"
    for n, each in enumerate(LEVELS)
)
STATEMENTS = [
    'for row in table.rows { total += row[2] * -3; log("a /* b", row); } // done\n',
    "integerx=1isint;returnnotx;dox;while(1);",
    "x = ainb;",
    "x = a in b;",
    "x = a //*c*/ b;",
    "x = a //*c*/ b\n + 2;",
    "x = a //*c\n */ b;",
    'x = a //*\n + "*/ b;//";\n',
    'x = a //*\n + "*/ b; y = ";',
    "x = a ///\n b;",
    "x = a // b;",
    "x = a /* * / */ */ b;",
    "x = a >> = b;",
    "x = 1 +;",
]


def predicted(rule):
    """How many productions an Earley parser adds to its row where this rule may start."""
    rules = [rule]
    for each in rules:
        heads = cfg.rules_in(body[0] for body in each.productions if body)
        rules += set(heads) - set(rules)
    return sum(len(each.productions) for each in rules)


@pytest.mark.slow
def test_llguidance_takes_a_whole_language_in_few_terminals_and_small_rows(monkeypatch):
    written, writer = [], files.Writer
    monkeypatch.setattr(files, "Writer", lambda rules: written.append(rules) or writer(rules))
    grammar, parser = Loaded(LANGUAGE, "llguidance", "lark"), lark.Lark(LANGUAGE)
    texts = [f"int main() {{ {statement} }}" for statement in STATEMENTS]
    expected = [parses(parser, text) for text in texts]
    assert list(map(grammar.takes, texts)) == expected
    assert set(expected) == {True, False}
    assert [grammar.takes(f"int/**/{' ' * n}f(){{}}") for n in (64, 65)] == [True, False]

    [rules] = written
    symbols = {symbol for rule in rules for body in rule.productions for symbol in body}
    assert len(symbols) - len(set(cfg.rules_in(symbols))) < 400
    assert max(map(predicted, rules)) < 80


def test_a_long_list_does_not_come_to_recurse_to_the_right():
    """Each of its items would then cost as much as all before it."""
    items = cfg.Rule()
    item = cfg.Rule([(f"k{n}", f"v{n}") for n in range(20)])
    items.productions = [(item,), (items, ",", "(", item, ")"), (items, ";", item)]
    left_corners.rewrite(items, (), {items, item})
    assert predicted(items) == 20
    for rule in cfg.reachable(items):
        for body in rule.productions:
            assert all(rule not in cfg.reachable(called) for called in cfg.rules_in(body[1:]))


def random_grammar(rng):
    def body(depth=0):
        if depth > 2 or rng.random() < 0.3:
            return rng.choice(["x", "y", "x", "y", "WORD", "TEXT", '"a"', '"aa"', '"/"', '"/a"'])
        forms = ["{} {}", "{} {}", "({} | {})", "({} | {})", "({})*", "({})?"]
        return rng.choice(forms).format(body(depth + 1), body(depth + 1))

    rules = f'start: x\nx: {body()} | {body()} | WORD\ny: {body()} | {body()} | "/"\n'
    ignored = rng.choice(["", '%ignore " "', r"%ignore /\/\/[^ ]* /", r"%ignore /\/a.*?\//"])
    return f"{rules}WORD: /[aé]+/\nTEXT: /\\/[^\\/]*\\//\n{ignored}\n"


@pytest.mark.parametrize(
    "seed", [0, *[pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8)]]
)
def test_a_small_grammar_that_is_treated_as_a_large_one_keeps_its_texts(seed, monkeypatch):
    text = random_grammar(random.Random(seed))
    texts = ["".join(t) for n in range(6) for t in itertools.product("a/é ", repeat=n)]
    expected = list(filter(Loaded(text, "xgrammar", "lark").takes, texts))
    monkeypatch.setattr(lexemes, "_SMALL_WORK", 0)
    monkeypatch.setattr(left_corners, "_FEW_PRODUCTIONS", 0)
    assert list(filter(Loaded(text, "llguidance", "lark").takes, texts)) == expected


def test_a_gap_that_is_cut_beside_its_spaces_keeps_them_in_one_terminal(monkeypatch):
    written, writer = [], files.Writer
    monkeypatch.setattr(files, "Writer", lambda rules: written.extend(rules) or writer(rules))
    text = 'start: "a" ("/" | "-") "b"\n%ignore / +/\n%ignore /--[^;]*;/'
    grammar = Loaded(text, "llguidance", "lark")
    spaces = [f"a{' ' * n}--c;{' ' * m}-b" for n, m in [(64, 64), (3, 0), (65, 0), (0, 65)]]
    assert list(map(grammar.takes, spaces)) == [True, True, False, False]
    symbols = [symbol for rule in written for body in rule.productions for symbol in body]
    assert not [symbol for symbol in symbols if isinstance(symbol, cfg.Repeat) and symbol.high]
