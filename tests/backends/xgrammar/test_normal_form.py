import pytest
import xgrammar as xgr

from maskd.backends.xgrammar import normal_form


def outline(text):
    return normal_form.outline(str(xgr.Grammar.from_ebnf(text)))


@pytest.mark.parametrize(
    ("text", "endless"),
    [
        ('root ::= "a" root | "b"', False),
        ('root ::= "(" root{0,500} ")"', False),
        ('root ::= "root |" [|root)] "::="', False),
        ('root ::= "a"\nunused ::= "b" unused', False),
        ('root ::= "a" (=root)', False),
        ('root ::= "a" root', True),
        ('root ::= "|" root{1,500} [|]', True),
        ('root ::= "a" | x\nx ::= "b" y\ny ::= "c" x', True),
    ],
)
def test_finds_reachable_rules_that_never_finish(text, endless):
    assert (normal_form.endless_rule(outline(text)) is not None) == endless


def test_reads_literals_and_token_ids_but_not_exclusions():
    result = outline('root ::= "<\\u2581größe" "\\n>" [a-c] "b" Token(4, 5) ExcludeToken(6)')
    assert (result.literals, result.token_ids) == (["<\u2581größe\n>", "b"], {4, 5})
