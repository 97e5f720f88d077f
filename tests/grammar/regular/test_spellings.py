"""Regular expressions as JavaScript, Rust and Go write them."""

import re

import pytest

from maskd.grammar.regular import patterns
from maskd.grammar.regular.spellings import to_python
from maskd.grammar.schema.validator import validator_for


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"[\w-.]+", "a-b.c", "a,b"),
        (r"[+-\d]+[\s-\p{Lu}]", "+-1-", ",1-"),
        (r"[\p{Lu}-z]", "-", "a"),
        (r"[+--]", ",", "."),
        ("a(?i)b|c", "C", "Ab"),
        ("(x(?i)y)z", "xYz", "xYZ"),
        ("(?i)a(?-i)b", "Ab", "AB"),
        ("(?sU)a.+", "a\n", "a"),
        ("(?x) a+ # [ (\n b", "aab", "a b"),
        (r"(?m)\Aa\z", "a", "a\n"),
        (r"\x{4e2d}[\x{41}-\u{43}]\U{1F99C}", "中B🦜", "中D🦜"),
        (r"\pL\PL\p{^Lu}\p{Script=Greek}\p{Han}", "é1aλ中", "é1Aλ中"),
        (r"\Q[a].*\E+\Q(", "[a].**(", "a.*("),
        ("[[:alpha:]_][[:^digit:]][^[:space:]]", "aé1", "a1a"),
        ("[a-z&&[^aeiou]]", "b", "e"),
        (r"[\p{L}--\p{Ll}]", "É", "é"),
        ("[[a-c][0-2]]", "1", "3"),
        (r"[[(][^[]+[\]&&]", "[a&", "[[&"),
        ("[]a][^]b]", "]c", "]]"),
        ("[^]*b[c]|a[]", "\nbc", "a"),
        ("(?<a$>x)|(?<n>y)|(?<n>z)", "z", "w"),
        (r"\i\-\_\/", "i-_/", r"\i-_/"),
        (r"(?u)\w(?-u:\w)", "éa", "éé"),
    ],
)
def test_the_masks_and_the_final_check_read_it_alike(pattern, good, bad):
    language, validator = patterns.whole(pattern), validator_for({"pattern": pattern})
    assert (language.matches(good), language.matches(bad)) == (True, False)
    assert validator.is_valid(good)
    assert not re.fullmatch(to_python(pattern), bad)


@pytest.mark.parametrize("pattern", ["[a", "a)", "(?i", "[[:colour:]]", r"\h", r"\x{110000}", "\\"])
def test_what_none_of_them_takes_is_malformed(pattern):
    with pytest.raises(patterns.BadPattern):
        patterns.whole(pattern)


@pytest.mark.parametrize("pattern", [r"(?<n>a)\k<n>", "(?m)^a$"])
def test_what_no_mask_can_follow_is_unsupported(pattern):
    with pytest.raises(patterns.Unsupported):
        patterns.whole(pattern)


@pytest.mark.parametrize("is_coarse", [False, True])
def test_a_bare_regex_has_pythons_letters(is_coarse):
    texts = ["Köln", "Москва", "東京", "a_1", "a b", "é!", "½", "٣", "\r", "नमस्ते"]
    for pattern in (r"\w+", r"\W+", r"[^\W\d]+", r"[\w\s]+", r"\S+", r"\D+", ".+", r"(?a)\w+"):
        language = patterns.bare(pattern, is_coarse)
        for text in texts:
            expected = bool(re.fullmatch(pattern, text))
            assert language.matches(text) <= expected, (pattern, text)
            assert language.matches(text) == expected or text in texts[6:], (pattern, text)
    assert not patterns.search(r"^\w+$").matches("Köln")
