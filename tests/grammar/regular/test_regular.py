import itertools
import random
import re
from fractions import Fraction

import pytest

from maskd.grammar.regular import algebra, numbers, patterns
from maskd.grammar.regular.numbers import Bound

TEXTS = ["".join(chars) for n in range(5) for chars in itertools.product("ab1\n", repeat=n)]


def random_pattern(rng, depth=3):
    if not depth:
        return rng.choice(["a", "b", ".", r"\d", r"\W", "[^a]", r"[\s\S]", "^", "$", ""])
    a, b = random_pattern(rng, depth - 1), random_pattern(rng, depth - 1)
    forms = [
        a + b,
        a + b,
        f"{a}|{b}",
        f"({a})*",
        f"({a})?{b}",
        f"(?:{a}){{1,2}}",
        f"(?={a}){b}",
        f"(?!{a}){b}",
    ]
    return rng.choice(forms)


def test_the_narrow_and_wide_readings_enclose_pythons():
    rng, tried = random.Random(0), 0
    for _ in range(300):
        pattern = random_pattern(rng)
        try:
            narrow, wide = patterns.search(pattern), patterns.search(pattern, True)
        except patterns.Unsupported:
            continue
        tried += 1
        for text in TEXTS:
            found = re.search(pattern, text) is not None
            assert narrow.matches(text) <= found <= wide.matches(text), (pattern, text)
            assert text.endswith("\n") or narrow.matches(text) == wide.matches(text), (
                pattern,
                text,
            )
        assert not (algebra.is_empty(narrow) and any(map(narrow.matches, TEXTS)))
    assert tried > 200


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"(?<year>\d+)\p{Lu}", "12Ä", "12ä"),
        (r"[\p{L}_]\P{L}", "é1", "éé"),
        (r"\u{1F99C}\ud83e\udd9c\cJ[^]", "🦜🦜\n\n", "🦜"),
        ("(?i)ab[^c]", "aBd", "abC"),
    ],
)
def test_syntax_beyond_the_shared_core(pattern, good, bad):
    language = patterns.whole(pattern)
    assert (language.matches(good), language.matches(bad)) == (True, False)


def test_a_number_is_allowed_exactly_when_it_is_in_range():
    rng = random.Random(0)
    pool = ["0", "1", "9", "10", "99.5", "100", "0.05", "0.5", "0.55", "12.125", "1000.0", "6"]
    texts = pool + ["-" + text for text in pool[1:]]
    for _ in range(150):
        low, high = (
            Bound(Fraction(rng.choice(texts)), rng.random() < 0.5) if rng.random() < 0.8 else None
            for _ in range(2)
        )
        integer, step = rng.random() < 0.3, rng.choice([None, None, Fraction(3), Fraction(1, 20)])
        language = numbers.language(low, high, integer, step, frozenset())
        for text in [*texts, "1e-07", "-2.5e+20"]:
            value = Fraction(text)
            expected = (
                (not low or value > low.value or (value == low.value and not low.strict))
                and (not high or value < high.value or (value == high.value and not high.strict))
                and not (integer and set(text) & set(".e"))
                and not (step and (value % step or "e" in text))
            )
            assert language.matches(text) == bool(expected), (low, high, integer, step, text)
