import itertools
import random

import pytest
from in_process import Loaded, walk
from support import encode

import maskd_client as mc
from maskd.grammar import cfg
from maskd.grammar.readers import substring


def test_it_takes_exactly_the_parts_of_its_text(backend):
    text = 'abéab"\\\0aab'
    grammar = Loaded(text, backend, "substring")
    candidates = ["".join(c) for n in range(5) for c in itertools.product(set(text), repeat=n)]
    assert list(filter(grammar.takes, candidates)) == [c for c in candidates if c and c in text]
    assert grammar.takes(text)


def test_a_quote_never_ends_inside_a_character(backend):
    text = "größe 🦜🦚 名前"
    grammar = Loaded(text, backend, "substring", steerable=True)
    assert all(walk(grammar, random.Random(seed), 6) in text for seed in range(20))


@pytest.mark.parametrize("alphabet", ["a", "ab", "abcdefgh "])
def test_its_rules_are_linear_in_the_text(alphabet):
    text = "".join(random.Random(0).choices(alphabet, k=3000))
    rules = cfg.reachable(substring.rules(text))
    assert sum(len(rule.productions) for rule in rules) <= 5 * len(text)


def test_a_long_source_through_the_daemon(client, tokenizer):
    text = " ".join(f"Line {n} says {n * n}." for n in range(3000))
    seq = client.open(client.compile(mc.Substring(text)))
    seq.accept([*encode(tokenizer, text[40_003:40_200]), tokenizer.eos_token_id])
    client.step([seq]).wait()
    assert (seq.finished, seq.error) == (True, None)


def test_an_empty_source_is_refused(client):
    with pytest.raises(mc.GrammarError, match="needs a text"):
        client.compile(mc.Substring(""))
