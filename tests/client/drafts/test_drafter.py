import json

import pytest
from daemons import learn
from support import closed, encode
from twins import counting

import maskd_client as mc
from maskd_client._drafts import drafter as drafting

ORDER = closed(
    note={"type": "string"},
    pin={"type": "integer", "minimum": 0, "maximum": 1000},
    day={"type": "string", "format": "date"},
    state={"enum": ["open", "closed"]},
    paid={"type": "boolean"},
)
DOCUMENT = {"note": "swordfish", "pin": 1000, "day": "2031-07-19", "state": "closed", "paid": True}


@pytest.fixture
def client(daemon, vocabulary):
    with mc.connect(daemon.target, vocabulary) as connected:
        yield connected


@pytest.fixture
def write(client, tokenizer):
    def written(grammar, text):
        """Returns the text of each draft that was proposed on the way."""
        tokens, drafts = encode(tokenizer, text) + client.stop_tokens, []
        with client.open(grammar) as seq:
            while left := tokens[len(seq.tokens) :]:
                [draft] = client.propose([seq])
                assert client.step([seq], drafts=[draft]).valid() == [len(draft)]
                right = [*map(int.__eq__, draft, left), False].index(False)
                seq.accept(left[: right + 1])
                drafts.append(client.vocabulary.decode(draft).decode())
            assert (seq.finished, seq.error) == (True, None)
        learn(client)
        return drafts

    return written


def after(client, tokenizer, grammar, text, **options):
    with client.open(grammar) as seq:
        seq.accept(encode(tokenizer, text))
        return client.vocabulary.decode(client.propose([seq], **options)[0]).decode()


def test_a_draft_is_the_span_and_then_the_usual_structure(client, tokenizer, write):
    grammar, before = (
        client.compile(mc.JsonSchema(ORDER), tenant="shop"),
        json.dumps(DOCUMENT).split(' "state')[0],
    )
    for _ in range(3):
        write(grammar, json.dumps(DOCUMENT))
    assert (
        after(client, tokenizer, grammar, before, max_tokens=99)
        == ' "state": "closed", "paid": true}'
    )
    assert after(client, tokenizer, grammar, before, max_tokens=2) == ' "state'
    for _ in range(8):
        write(grammar, json.dumps(DOCUMENT | {"state": "open"}))
    assert after(client, tokenizer, grammar, before).startswith(' "state": "open"')


def test_nothing_is_learned_from_a_string_or_a_number(client, write):
    grammar = client.compile(mc.JsonSchema(ORDER), tenant="shop")
    drafts = "".join(text for _ in range(6) for text in write(grammar, json.dumps(DOCUMENT)))
    assert "closed" in drafts
    assert not set(drafts) & set("0123456789wfh")


def test_tenants_learn_apart_even_from_a_log_that_ended_before_its_states_came(
    client, tokenizer, write
):
    spec = mc.Choice(["approve the loan", "deny the loan"])
    ours, theirs = (client.compile(spec, tenant=name) for name in ("ours", "theirs"))
    with client.open(ours) as seq:
        seq.accept(encode(tokenizer, "deny the loan") + client.stop_tokens)
        assert seq.finished
    learn(client)
    assert after(client, tokenizer, ours, "") == "deny the loan"
    assert after(client, tokenizer, theirs, "") == ""


def test_the_metrics_count_what_was_proposed_and_accepted(client, tokenizer, write):
    grammar = client.compile(mc.Choice(["yes please", "no thanks"]), tenant="shop")
    for _ in range(2):
        write(grammar, "yes please")
    for text, accepted in {"yes please": 2, "no thanks": 0}.items():
        with counting() as counts, client.open(grammar) as seq:
            assert (
                client.propose([seq]) == client.propose([seq]) == [encode(tokenizer, "yes please")]
            )
            seq.accept(encode(tokenizer, text))
        assert (counts["draft_tokens_proposed"], counts["draft_tokens_accepted"]) == (2, accepted)


def test_it_never_waits_and_bad_input_is_refused(client, daemon):
    grammar = client.compile(mc.Regex("a new one"))
    fresh, stepping = client.open(grammar), client.open(grammar)
    with daemon.frozen():
        step = client.step([stepping])
        assert client.propose([fresh, None, stepping]) == [[], [], []]
    step.wait()
    with pytest.raises(mc.UsageError, match="negative"):
        client.propose([fresh], max_tokens=-1)
    fresh.close()
    with pytest.raises(mc.UsageError, match="closed"):
        client.propose([fresh])


def test_what_is_learned_is_bounded(client, write, monkeypatch):
    monkeypatch.setattr(drafting, "_MAX_COUNTS", 8)
    for tenant in range(24):
        write(client.compile(mc.Choice(["left", "right"]), tenant=str(tenant // 2)), "left")
    assert 0 < len(client._session.drafter._next_tokens) <= 8


def test_the_end_of_a_string_is_drafted_only_where_any_draft_is_welcome(client, tokenizer, write):
    grammar = client.compile(mc.JsonSchema(ORDER))
    for note in ("one", "two", "three"):
        write(grammar, json.dumps(DOCUMENT | {"note": note}))
    with client.open(grammar) as seq:
        seq.accept(encode(tokenizer, '{"note": "any other words'))
        assert client.propose([seq]) == [[]]
        assert tokenizer.decode(seq._log.likely(4, least_chance=1)) == '", "pin":'


def test_a_backlog_of_logs_is_learned_a_little_at_a_time(client, tokenizer, monkeypatch):
    monkeypatch.setattr(drafting, "_TOKENS_AT_ONCE", 20)
    grammar, session = client.compile(mc.JsonSchema(ORDER)), client._session
    seqs = [client.open(grammar) for _ in range(5)]
    for seq in seqs:
        seq.accept(encode(tokenizer, json.dumps(DOCUMENT)))
        seq.close()
    with client.open(grammar) as seq:
        seq.accept(seqs[0].tokens)
        client.step([seq]).wait()
        learn(client)
        left = []
        for _ in range(6):
            session.drafter.catch_up(session.cache.arrivals)
            left.append(len(session.drafter._deferred))
    assert left == [4, 3, 2, 1, 0, 0]
