"""Free until a marker, and constrained after it."""

import json

import jsonschema
import numpy as np
import pytest
from daemons import eventually
from support import PERSON, allowed, closed, tokens_of

import maskd_client as mc
from maskd._walks import walk_within

PIECES = [
    "<stop>",
    "<end>",
    "x",
    "<",
    "/",
    "t",
    ">",
    "</",
    "t>",
    "</t>",
    ">a",
    ">b",
    "t>ab",
    "a",
    "b",
]
PIECES += ["c", "x</t>abc"]
VOCABULARY = mc.Vocabulary([piece.encode() for piece in PIECES], [0], [0, 1])
MARKER = mc.Reasoning("</t>")
FREE = set(PIECES) - {"<stop>"}


def ids(*pieces):
    return [PIECES.index(piece) for piece in pieces]


def named(tokens):
    return {PIECES[token] for token in tokens}


@pytest.fixture(scope="module")
def small(daemon):
    with mc.connect(daemon.target, VOCABULARY) as connected:
        yield connected


@pytest.fixture
def start(small, backend):
    grammar = small.compile(mc.Regex("abc+"), backend)

    def started(*pieces, reasoning=MARKER, **options):
        seq = small.open(grammar, reasoning=reasoning, **options)
        for token in ids(*pieces):
            assert token in allowed(small, seq)
            seq.accept([token])
        return seq

    return started


@pytest.mark.parametrize(
    ("pieces", "following"),
    [
        (["x", "<end>", "b"], FREE),
        (["</t>"], {"a"}),
        (["x", "<", "/", "t", ">"], {"a"}),
        (["<", "</", "t>"], {"a"}),
        (["</", "x", "t>"], FREE),
        # A token may end the marker and go on, but only as the grammar begins.
        (["</", "t"], FREE - {">b"}),
        (["</", "t", ">a"], {"b"}),
        (["</", "t>ab"], {"c"}),
        (["x</t>abc"], {"c", "<stop>"}),
    ],
)
def test_a_marker_is_found_however_tokens_split_it(small, start, pieces, following):
    assert named(allowed(small, start(*pieces))) == following
    replayed = start()
    replayed.accept(ids(*pieces))
    assert named(allowed(small, replayed)) == following


def test_a_token_as_the_marker_ignores_its_text(small, start):
    reasoning = mc.Reasoning(PIECES.index("</t>"))
    seq = start("</", "t>", "x", "</t>", "a", "b", "c", "<stop>", reasoning=reasoning)
    assert (seq.finished, seq.error) == (True, None)
    assert reasoning.split(VOCABULARY, seq.tokens[:-1]) == (b"</t>x", b"abc")


@pytest.mark.parametrize("pieces", [["x", "<stop>"], ["</", "t", ">b"], ["</t>", "x"]])
def test_a_log_that_breaks_the_rules_fails(small, start, pieces):
    seq = start()
    seq.accept(ids(*pieces))
    small.step([seq]).wait()
    assert isinstance(seq.error, mc.TokenRejected)


def test_rollback_and_forks_cross_the_marker(small, start):
    seq = start("</", "t>ab", "c", "c")
    twin = seq.fork()
    for count, following in ((2, {"c"}), (1, FREE), (1, FREE)):
        seq.rollback(count)
        assert named(allowed(small, seq)) == following
    assert named(allowed(small, twin)) == {"c", "<stop>"}
    twin.rollback(3)
    twin.accept(ids("t>"))
    assert named(allowed(small, twin)) == {"a"}


def test_a_marker_inside_a_rejected_draft_leaves_no_trace(small, start):
    seq = start("</")
    step = small.step([seq], drafts=[ids("t", ">a", "b", "x", "c")])
    masks = [named(tokens_of(row)) for row in step.bitmask()]
    assert masks == [FREE, FREE - {">b"}, {"b"}, {"c"}, {"<stop>"}, {"<stop>"}]
    assert step.valid() == [3]
    seq.accept(ids("x"))
    assert named(allowed(small, seq)) == FREE


def test_the_budget_forces_what_remains_of_the_marker(small, start):
    reasoning = mc.Reasoning("</t>", budget=2)
    assert small.step([start("x", reasoning=reasoning)]).forced() == [[]]
    assert named(allowed(small, start("x", "x", reasoning=reasoning))) == {"</t>"}
    seq = start("x", "</", reasoning=reasoning)
    step = small.step([seq], jump=True)
    assert (step.forced(), named(tokens_of(step.bitmask()[0]))) == ([ids("t>")], {"a"})
    assert not seq.steered


def test_max_tokens_cuts_reasoning_short_to_leave_room_for_the_answer(client, backend):
    grammar, reasoning = client.compile(mc.JsonSchema(PERSON), backend), mc.Reasoning("Answer: ")
    for seed in range(2):
        seq = walk_within(client, grammar, 30, seed, reasoning=reasoning)
        assert (seq.error, seq.steered, len(seq.tokens) <= 30) == (None, True, True)
        thought, answer = reasoning.split(client.vocabulary, seq.tokens[:-1])
        assert len(thought) > 5
        jsonschema.validate(json.loads(answer), PERSON)


def test_a_token_that_runs_over_the_marker_must_fit_too(small):
    grammar = small.compile(mc.Regex("a|bc{9}"))
    for limit, following in ((20, FREE), (9, FREE - {">b"})):
        seq = small.open(grammar, max_tokens=limit, reasoning=MARKER)
        seq.accept(ids("</", "t"))
        assert named(allowed(small, seq)) == following - {"x</t>abc"}


def test_best_effort_checks_the_answer_alone(client, tokenizer):
    schema = closed(
        a={"type": "array", "items": {"type": ["string", "array"]}, "uniqueItems": True}
    )
    grammar = client.compile(mc.JsonSchema(schema, best_effort=True))
    for items, error in (('"x", "y"', type(None)), ('"x", "x"', mc.ValidationFailed)):
        seq = client.open(grammar, reasoning=mc.Reasoning("So: "))
        seq.accept([*tokenizer.encode(f'Hm. So: {{"a": [{items}]}}'), tokenizer.eos_token_id])
        assert isinstance(seq.error, error)


def test_both_hold_when_a_killed_worker_is_replaced(daemon, small):
    grammar = small.compile(mc.Regex("abc+"))
    seqs = [small.open(grammar, max_tokens=6, reasoning=MARKER) for _ in range(2)]
    seqs[0].accept(ids("</", "t"))
    seqs[1].accept(ids("</", "t>ab", "c", "c", "c"))
    before = small.step(seqs).bitmask()
    workers = daemon.workers()
    for worker in workers:
        worker.kill()
    eventually(lambda: not any(worker.is_running() for worker in workers))
    assert np.array_equal(small.step(seqs).bitmask(), before)
    assert named(tokens_of(before[1])) == {"<stop>"}


@pytest.mark.parametrize("arguments", [[""], ["x" * 257], [1.5], ["x", -1], [0], [99]])
def test_a_bad_marker_is_refused(small, arguments):
    with pytest.raises(mc.UsageError, match="reasoning"):
        small.open(small.compile(mc.Regex("a")), reasoning=mc.Reasoning(*arguments))


def test_a_marker_that_no_tokens_spell_fails_its_sequence(small, start):
    seq = start(reasoning=mc.Reasoning("zzz"))
    small.step([seq]).wait()
    assert "marker" in str(seq.error)
