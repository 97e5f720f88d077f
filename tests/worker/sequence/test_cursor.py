"""One sequence's log, spans and masks, with a real tokenizer and both backends' matchers."""

import pytest
from in_process import vocab_of
from support import encode

from maskd.backends.compile import Backends, compile_spec
from maskd.grammar.spec import Spec
from maskd.tokens.splitter import Splitter
from maskd.tokens.vocab import unpack
from maskd.worker.messages import NO_TOKENS, Open, only_token
from maskd.worker.sequence.opening import Guides, WorkerGrammar

STOP = 2
FORM = "The answer is 4[27] or 5[01]"


@pytest.fixture(scope="module")
def parts(tokenizer):
    vocab = vocab_of(tokenizer)
    return vocab, Backends(vocab), Splitter(vocab)


@pytest.fixture
def start(parts, backend):
    vocab, backends, splitter = parts

    def cursor_for(regex):
        compiled = compile_spec(Spec("regex", regex, backend=backend), vocab, backends, 9)
        grammar = WorkerGrammar(compiled, backends[backend], vocab, splitter)
        return grammar.open(Open(frozenset([STOP])), Guides(vocab))

    return cursor_for


@pytest.fixture
def ids(tokenizer):
    return lambda text: tuple(encode(tokenizer, text))


def allowed(cursor):
    mask = cursor.finish(*cursor.raw_mask())
    return set(unpack(mask, 32 * len(mask)).nonzero()[0].tolist())


def test_jumping_over_spans_reaches_each_choice_and_then_the_stop_token(start, ids):
    cursor = start(FORM)
    for forced, choices in [("The answer is 4", "27"), (" or 5", "01")]:
        assert cursor.span() == ids(forced)
        cursor.skip(len(cursor.span()))
        assert (cursor.mask_code(), allowed(cursor)) == (None, set(ids(choices)))
        assert not cursor.push(STOP)
        assert cursor.push(*ids(choices[0]))
    assert allowed(cursor) == {STOP}
    assert cursor.push(STOP)
    assert (cursor.stopped, cursor.mask_code(), cursor.push(STOP)) == (True, NO_TOKENS, False)
    assert tuple(cursor.answer()) == ids("The answer is 42 or 50")


def test_inside_a_span_the_mask_is_its_next_token(start, ids):
    cursor, span = start(FORM), ids("The answer is 4")
    for taken, token in enumerate(span):
        assert (cursor.span(), cursor.mask_code()) == (span[taken:], only_token(token))
        assert cursor.push_sampled(token)
    assert allowed(cursor) == set(ids("27"))


def test_another_split_of_a_span_may_be_pushed_but_not_sampled(start, ids):
    cursor = start(FORM)
    assert not cursor.push_sampled(*ids("T"))
    assert cursor.push(*ids("T"))
    assert cursor.span() == ids("he answer is 4")


def test_a_rejected_token_changes_nothing(start, ids):
    cursor = start(FORM)
    assert not any(map(cursor.push, [*ids("7"), STOP, -1, 10**6]))
    assert (cursor.tokens, cursor.span()) == ([], ids("The answer is 4"))
    cursor.skip(len(cursor.span()))
    assert allowed(cursor) == set(ids("27"))


def test_a_rollback_restores_the_span_at_every_offset(start, ids):
    cursor, log, spans = start(FORM), [*ids("The answer is 47 or 51"), STOP], []
    for token in log:
        spans.append(cursor.span())
        assert cursor.push(token)
    for offset in reversed(range(len(log))):
        cursor.truncate(offset)
        assert (cursor.tokens, cursor.span(), cursor.stopped) == (
            log[:offset],
            spans[offset],
            False,
        )
        assert all(map(cursor.push, log[offset:]))


def test_a_fork_inside_a_span_goes_its_own_way(start, ids):
    cursor = start(FORM)
    cursor.skip(1)
    twin = cursor.fork()
    assert all(map(twin.push, ids(" answer is 42 or 5")))
    cursor.skip(len(cursor.span()))
    assert (allowed(cursor), allowed(twin)) == (set(ids("27")), set(ids("01")))


def test_a_last_token_is_held_back_unless_the_output_must_end(start, ids):
    assert start("The answers?").span() == ids("The")
    assert start("The answer").span() == ids("The answer")
