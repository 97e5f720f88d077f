import random

import pytest
import support
from in_process import IDS, STOP, Loaded, allowed, walk
from support import encode

import maskd_client as mc
from maskd.grammar.spec import Refused

SUMS = """
# Sums, with comments in them.
root ::= sum-of-terms "\\n"?
sum-of-terms ::= term (   # A group may span lines.
    [-+] term
)*
term ::= [0-9]{1,3} |
    "(" sum-of-terms ")"
"""

CASES = [
    (SUMS, ["1+(22-333)\n", "((4))"], ["1234", "(1", "1+", ""]),
    (r'root ::= "\x41B\u00e9a\U0001F99C0"', ["ABéa🦜0"], ["\u041béa🦜0"]),
    (
        r'root ::= "\t\r\n\\\"" [\[\]\-] [\x00-\x1F]',
        ['\t\r\n\\"]\0', '\t\r\n\\"-\1'],
        ['\t\r\n\\"a\0'],
    ),
    (r'root ::= "\x9" "\cJ" "\e"', ["\t\n\x1b"], ["\t"]),
    ('root ::= "<" .+ ">"', ["<é\n>>"], ["<>", "<a"]),
    ("root ::= x.x\nx ::= [ab]", ["a b"], ["ab"]),
    ('root ::= x.y\nx.y ::= "a"', ["a"], ["a.a"]),
    ("root ::= [^a-c#] [x-] [ぁ-ん]", ["é-あ", "dxん"], ["#xあ", "axあ", "dyあ", "dxア"]),
    ("root ::= [ab]{2}+ [c]?{2}", ["ab", "abbacc"], ["aba", "", "abccc"]),
    ('root ::= "a"{2,} "b"{,1} "c"{0} "d"{ 1, 2 }', ["aad", "aaabdd"], ["ad", "aabbd", "aacd"]),
    ('root ::= | "a" ( | "b") |', ["", "a", "ab"], ["b"]),
    ('root ::= root "b" | "a"', ["a", "abb"], ["b"]),
    ('root ::= "a" | "b" never\nnever ::= "c" never', ["a"], ["b", "bc"]),
    # A greedy lexer would lose the second text of each of these.
    ('root ::= "if" word | word "!"\nword ::= [a-z]+ | "(" word ")"', ["iffy!", "iffy"], ["if"]),
    ('root ::= .* "(" root ")" | "x"', ["(x)", "a(b(x)"], ["(x", "()"]),
    (
        'root ::= [a-z]{0,300} pair\npair ::= "a" pair "b" | "c"',
        ["c", "aaacb"],
        ["cb", "a" * 301 + "c"],
    ),
    ('root ::= [è]+ inner\ninner ::= "é" | "(" inner ")"', ["è(é)", "èèé"], ["é"]),
]


@pytest.mark.parametrize(("text", "valid", "invalid"), CASES)
def test_it_matches_what_llama_cpp_describes(text, valid, invalid, backend):
    grammar = Loaded(text, backend, "ebnf")
    assert [each for each in valid + invalid if grammar.takes(each)] == valid


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_a_file_from_any_system(ending):
    assert Loaded("\ufeff" + SUMS.replace("\n", ending), kind="ebnf").takes("1+2\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('root ::= "a"\n  b\n', "line 2: the rule 'b' is not defined"),
        ('root ::= a\na ::= "x\nb ::= "y"\n', 'line 2: " opens a string that is not closed'),
        ("root ::= a\n\na ::= [a-z\n", r"line 3: \[ opens a class"),
        ('root ::= a\na ::= ("x"\n', r"line 2: \( is not closed"),
        ('root ::= "x"\n)', "line 2: '\\)' closes nothing"),
        ('root ::= "x"\na = "y"', "line 2: unexpected '='"),
        ('root ::= "x"\nroot ::= "y"', "line 2: .* defined on line 1 too"),
        ('\nroot ::= "\\q"', r"line 2: unknown escape \\q"),
        ('\nroot ::= "\\u12"', "line 2: .* takes 4 hexadecimal digits"),
        ('\nroot ::= "\\ud83e"', "line 2: a surrogate"),
        ("\nroot ::= [z-a]", "line 2: the range z-a runs backwards"),
        ('\nroot ::= "a"{3,2}', "line 2: a repetition cannot run from 3 to 2"),
        ('\nroot ::= "a"{99999999999}', "line 2: a repetition's count is over"),
        ('\nroot ::= * "a"', "line 2: .* nothing before it"),
        ('start ::= "a"', "line 1: there is no rule named 'root'"),
        ('\nroot ::= "a" root', "line 2: it matches no text"),
        ("\nroot ::= <think>", "line 2: <think> is not one token"),
        ("\nroot ::= <[999]>", "line 2: .* needs ids from 0 to 256"),
        ("\nroot ::= " + "(" * 101 + '"a"' + ")" * 101, "line 2: .* nested too deeply"),
        ('\nroot ::= "a" (= "b")\nb ::= Token(', "line 2 has '\\(='"),
        ('root ::= Token(5)\nb ::= "\0"', "line 2: write the NUL as an escape"),
    ],
)
def test_a_mistake_is_refused_with_its_line(text, message):
    with pytest.raises(Refused, match=message):
        Loaded(text, "", "ebnf")


def test_no_mask_leads_into_a_dead_end_or_broken_utf8(backend):
    grammar = Loaded('root ::= .{1,2} "a" | "b" never\nnever ::= "c" never', backend, "ebnf")
    texts = {walk(grammar, random.Random(seed)) for seed in range(40)}
    assert {(len(text), text[-1]) for text in texts} <= {(2, "a"), (3, "a")}
    assert not all(map(str.isascii, texts))


def test_a_budget_ends_every_output_in_time(backend):
    grammar = Loaded(SUMS, backend, "ebnf", steerable=True)
    assert all(walk(grammar, random.Random(seed), 9) for seed in range(10))


def test_tokens_by_id_and_their_negation(backend):
    a, b = IDS[ord("a")], IDS[ord("b")]
    cursor = Loaded(f"root ::= <[{a}]> !<[{b}]>* <[{b}]>", backend, "ebnf").open()
    assert allowed(cursor) == [a]
    assert cursor.push(a)
    before = allowed(cursor)
    assert {a, b} <= set(before)
    assert cursor.push(a)
    assert cursor.push(b)
    assert allowed(cursor) == [STOP]
    cursor.truncate(1)
    assert allowed(cursor) == before


@pytest.mark.slow
def test_a_token_by_its_text_is_never_spelled_out(client, tokenizer, backend):
    grammar = client.compile(mc.Ebnf('root ::= <repo_name> !<file_sep>+ <file_sep> "."'), backend)
    seq = client.open(grammar)
    assert support.allowed(client, seq) == set(encode(tokenizer, "<repo_name>"))
    seq.accept([*encode(tokenizer, "<repo_name>any text<file_sep>."), tokenizer.eos_token_id])
    client.step([seq]).wait()
    assert (seq.finished, seq.error) == (True, None)


def test_xgrammars_own_extensions_are_left_to_it():
    text = '\ufeffroot ::= a "b"\r\na ::= "a" (= "b")\r\n'
    assert Loaded(text, "", "ebnf").takes("ab")
    with pytest.raises(Refused, match=r"use 'auto'.*line 2"):
        Loaded(text, "llguidance", "ebnf")


def test_a_token_that_runs_past_a_choice_is_checked_to_its_end(client, tokenizer, backend):
    seq = client.open(client.compile(mc.Ebnf('root ::= [xy] (" " | "cb") [^a] [^a]'), backend))
    seq.accept(encode(tokenizer, "x"))
    mask = support.allowed(client, seq)
    assert [encode(tokenizer, text)[0] in mask for text in (" b", " a")] == [True, False]
