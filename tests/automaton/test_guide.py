import gc
import itertools
import weakref

import pytest
from support import BYTES

from maskd.automaton import follower, reach, stored
from maskd.automaton.tokens.guide import Automaton, Guide
from maskd.backends.xgrammar import normal_form
from maskd.grammar.regular import algebra, utf8
from maskd.tokens.spelling import Speller
from maskd.tokens.vocab import MatcherGaveUp, Vocab

VOCAB = Vocab(BYTES.tokens, frozenset(), len(BYTES.tokens), "")


def guide_of(printed, **options):
    measures, *bounds = reach.measure(root := normal_form.read(printed), 1)
    automaton = Automaton(stored.dump(root, (), measures), False, *bounds, True)
    return Guide(automaton, VOCAB, **options)


def test_utf8_ranges_hold_exactly_their_characters():
    edges = [0x41, 0x7F, 0x80, 0xBF, 0x7FF, 0x800, 0x1234, 0xD7FF, 0xE000, 0x10000, 0x1F99C]
    codes = {code + step for code in edges for step in (-1, 0, 1)} - set(range(0xD800, 0xE000))
    for low, end in itertools.combinations(edges, 2):
        spelled = utf8.encode(algebra.chars(((low, end),)), {})
        for code in codes:
            assert spelled.matches(chr(code).encode().decode("latin-1")) == (low <= code < end)


def test_the_fewest_tokens_are_not_the_greedy_ones():
    speller = Speller([b"a", b"ab", b"bcd", b"c", b"d", b"abcd"], without={5})
    assert (speller.spell(b"abcd"), speller.count(b"abcd")) == ([0, 2], 2)
    assert (speller.spell(b"bb"), speller.count(b"")) == (None, 0)


@pytest.mark.parametrize(
    ("printed", "longest"),
    [
        ('root ::= (("a") | ("b" x{3, 9}))\nx ::= (("cd"))', 7),
        ('root ::= ("" | ("a" root "b"))', None),
    ],
)
def test_only_recursion_leaves_the_longest_ending_unknown(printed, longest):
    assert reach.measure(normal_form.read(printed), 1).longest_ending == (longest or float("inf"))


def test_a_dropped_guide_leaves_no_state_behind():
    guide = guide_of('root ::= ("" | ("ab" root "c"))')
    state = follower.after(guide.start, b"aba")
    assert guide.survey(state).longest == 2
    tail = weakref.ref(state[0][1])
    del guide, state
    follower._explore.cache_clear()
    gc.collect()
    assert tail() is None


def test_a_guide_gives_up_before_it_holds_other_sequences_up():
    guide = guide_of('root ::= (("a"))', max_seconds=-1)
    with pytest.raises(MatcherGaveUp, match="token budget"):
        guide.survey(guide.start)
