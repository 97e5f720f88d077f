import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from support import NON_ASCII, PERSON, PERSON_TEXT, allowed, closed, encode, sample, tokens_of

import maskd_client as mc

EOS = 2


@pytest.fixture
def document(tokenizer):
    return encode(tokenizer, PERSON_TEXT)


def test_a_disallowed_token_fails_its_sequence_and_no_other(client, person, document):
    bad, good = client.open(person), client.open(person)
    client.step([bad, good]).wait()
    with pytest.raises(mc.TokenRejected, match="token 500 is not allowed at position 0"):
        bad.accept([500])
    good.accept(document[:1])
    masks = client.step([bad, good]).bitmask()
    assert [tokens_of(row).tolist() for row in masks] == [[EOS], [document[1]]]
    assert (bad.finished, bad.tokens, good.error) == (True, [], None)
    bad.accept([EOS])
    assert isinstance(bad.error, ValueError)


@pytest.mark.parametrize("token", [-1, 49152, 2**70])
def test_a_token_out_of_range_is_rejected(client, person, token):
    with pytest.raises(mc.TokenRejected, match="out of range"):
        client.open(person).accept([token])


def test_the_next_step_checks_tokens_with_no_known_mask(client, person, document):
    bad, good = client.open(person), client.open(person)
    bad.accept([*document[:2], 500])
    good.accept(np.array(document))
    assert bad.error is None
    masks = client.step([bad, good], jump=True).bitmask()
    assert "token 500 is not allowed at position 2" in str(bad.error)
    assert good.error is None
    assert [tokens_of(row).tolist() for row in masks] == [[EOS], [EOS]]


def test_an_unchecked_stop_token_never_passes_for_valid(client, person, document):
    early, whole, shut = (client.open(person) for _ in range(3))
    early.accept([*document[:-1], EOS])
    whole.accept(torch.tensor([*document, EOS]))
    shut.accept([EOS])
    shut.close()
    assert (whole.finished, whole.error) == (True, None)
    assert isinstance(early.error, mc.TokenRejected)
    assert isinstance(shut.error, mc.UsageError)


def test_rollback_clears_finished_but_not_error(client, person, document):
    seq = client.open(person)
    seq.accept([*document, EOS, EOS])
    assert (seq.finished, seq.tokens) == (True, [*document, EOS])
    seq.rollback(2)
    assert not seq.finished
    assert document[-1] in allowed(client, seq)
    with pytest.raises(mc.TokenRejected):
        seq.accept([EOS])
    seq.rollback(1)
    assert seq.error is not None
    with pytest.raises(mc.UsageError, match="cannot roll back"):
        seq.rollback(100)


def test_the_last_mask_still_checks_after_a_rollback_and_a_release(client, person, document):
    seq = client.open(person)
    step = client.step([seq])
    step.release()
    seq.accept(document[:1])
    seq.rollback(1)
    with pytest.raises(mc.TokenRejected):
        seq.fork().accept([500])
    with pytest.raises(mc.TokenRejected):
        seq.accept([500])


def test_a_fork_outlives_changes_to_its_parent(client, person, document):
    parent = client.open(person)
    parent.accept(document[:6])
    expected = allowed(client, parent)
    child = parent.fork()
    parent.rollback(5)
    client.step([parent]).wait()
    assert allowed(client, child) == expected
    orphan = child.fork()
    child.close()
    client.step([parent]).wait()
    assert allowed(client, orphan) == expected


def test_drafts_get_a_mask_per_position_and_are_never_logged(client, person, document):
    seqs = [client.open(person) for _ in range(3)]
    seqs[2].accept(document)
    drafts = [document[:2], [document[0], -1, document[1]], [EOS, EOS], [7, -1]]
    step = client.step([*seqs, None], drafts=drafts)
    masks = [tokens_of(row).tolist() for row in step.bitmask()]
    assert step.valid() == [2, 1, 1, 1]
    assert masks[:7] == [[token] for token in [*document[:3], *document[:2], EOS, EOS]]
    assert masks[7:10] == [[EOS]] * 3
    assert [len(mask) for mask in masks[10:]] == [client.vocab_size] * 3
    assert seqs[0].tokens == []
    with pytest.raises(mc.TokenRejected, match="position 2"):
        seqs[0].accept([*document[:2], 500])


def test_a_step_lives_until_each_sequence_has_moved_on(client, person):
    first, second = client.open(person), client.open(person)
    step = client.step([first, second])
    masks = step.bitmask()
    client.step([first], jump=True).wait()
    assert np.array_equal(step.bitmask(), masks)
    second.close()
    with pytest.raises(mc.UsageError, match="step is over"):
        step.bitmask()
    released = client.step([first])
    released.release()
    with pytest.raises(mc.UsageError, match="released"):
        released.forced()


def test_an_empty_batch_is_a_step_too(client):
    step = client.step([], jump=True)
    assert (step.forced(), step.bitmask().shape) == ([], (0, 1536))


def test_a_bad_step_is_refused_before_it_touches_a_sequence(daemon, client, person, vocabulary):
    seq, gone = client.open(person), client.open(person)
    gone.close()
    earlier = client.step([seq])
    with mc.connect(daemon.target, vocabulary) as other:
        cases = [
            ([seq, gone], {}, "closed"),
            ([seq, seq], {}, "twice"),
            ([seq, other.open(person)], {}, "another client"),
            ([seq, 7], {}, "not int"),
            ([seq], {"jump": True, "drafts": [[1]]}, "jump"),
            ([seq], {"drafts": [[1], [2]]}, "2 entries"),
            ([seq], {"drafts": [([1, 2], [0, 0])]}, "parent"),
            ([seq], {"max_span": -1}, "negative"),
        ]
        for seqs, options, message in cases:
            with pytest.raises(mc.UsageError, match=message):
                client.step(seqs, **options)
    assert earlier.bitmask().any()
    assert seq.error is None


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (mc.Regex("(a"), "bad regex"),
        (mc.Ebnf("root ::= missing"), "missing"),
        (mc.Lark("start: ("), "bad lark"),
        (mc.JsonSchema("{not json"), "not valid JSON"),
        (mc.JsonSchema([1]), "object or a boolean"),
        (mc.JsonSchema({"const": {1}}), "not JSON serializable"),
        (mc.JsonSchema({}, whitespace="wide"), "whitespace"),
        (mc.JsonSchema("[" * 50_000 + "]" * 50_000), "nested too deeply"),
        (mc.StructuralTag({"type": "structural_tag"}), "format"),
        (mc.Choice([]), "at least one"),
        (mc.Ebnf('root ::= "a" root'), "never finish"),
        (mc.JsonSchema(closed(again={"$ref": "#"})), "never finish"),
        (PERSON, "such as JsonSchema"),
    ],
)
def test_a_malformed_grammar_is_refused_with_the_reason(client, spec, message):
    with pytest.raises(mc.GrammarError, match=message):
        client.compile(spec)


def test_an_unknown_backend_is_refused(client):
    future = client.compile_async(mc.Json(), backend="nonesuch")
    assert "unknown backend 'nonesuch'" in str(future.exception())


def test_a_grammar_that_no_token_can_continue_fails_and_is_never_empty(client, tokenizer):
    seq = client.open(client.compile(mc.Choice(["a"])), stop_tokens=encode(tokenizer, "a"))
    assert allowed(client, seq) == set(encode(tokenizer, "a"))
    assert isinstance(seq.error, mc.GrammarError)


@pytest.mark.parametrize("transport", ["shared_memory", "inline"])
def test_threads_share_a_client(daemon, client, vocabulary, transport):
    spec = mc.JsonSchema(NON_ASCII)
    expected = {seed: sample(client, client.compile(spec), seed).tokens for seed in range(8)}
    results = {}
    with mc.connect(daemon.target, vocabulary, transport=transport, table_rows=2) as shared:

        def work(seed):
            results[seed] = sample(shared, shared.compile(spec), seed, jump=seed % 2).tokens

        threads = [threading.Thread(target=work, args=[seed]) for seed in expected]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert results == expected


def test_a_step_larger_than_the_socket_buffer_gets_through(client, tokenizer):
    grammar = client.compile(mc.Regex("( international)*"))
    seqs = [client.open(grammar) for _ in range(40)]
    for seq in seqs:
        seq.accept(encode(tokenizer, " international") * 4000)
    step = client.step(seqs)
    assert all(EOS in tokens_of(row) for row in step.bitmask())
    assert [seq.error for seq in seqs] == [None] * 40


def test_a_mask_from_before_a_rollback_is_not_reused(daemon, vocabulary, tokenizer, backend):
    """Both texts end in a string's middle after as many terminals, but only one may go on."""
    text = {"type": "string"}
    spec = mc.JsonSchema({"anyOf": [closed(a=text), closed(b=text, c=text)]})
    first, second = encode(tokenizer, '{"a": "x'), encode(tokenizer, '{"b": "x')
    with mc.connect(daemon.target, vocabulary, state_cache_bytes=0) as client:
        seq = client.open(client.compile(spec, backend))
        seq.accept(first)
        assert encode(tokenizer, '"}')[0] in allowed(client, seq)
        seq.rollback(len(first))
        seq.accept(second)
        assert encode(tokenizer, '"}')[0] not in allowed(client, seq)


LEFT_OPEN = """
import copy, sys, maskd_client as mc
client = mc.connect(sys.argv[1], mc.Vocabulary([b"a", b"$"], [1], [1]))
# Held by a module, the sequence outlives much of the standard library.
copy.seq = client.open(client.compile(mc.Regex("a+")))
type(copy.seq).close = lambda seq, stderr=sys.stderr: stderr.write("closed at exit")
"""


def test_a_sequence_that_is_open_at_exit_runs_no_code(daemon):
    done = subprocess.run([sys.executable, "-c", LEFT_OPEN, daemon.target], capture_output=True)
    assert (done.returncode, b"closed at exit" in done.stderr) == (0, False)
