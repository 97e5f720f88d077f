import json
from importlib import resources

import pytest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from support import NON_ASCII, PERSON_TEXT, allowed, closed, encode, sample, text_of

import maskd_client as mc


def replay(client, grammar, tokens):
    """Follows the tokens, and returns the spans met on the way."""
    seq, spans = client.open(grammar), []
    while len(seq.tokens) < len(tokens):
        spans += filter(None, client.step([seq], jump=True).forced())
        assert seq.tokens == tokens[: len(seq.tokens)]
        seq.accept(tokens[len(seq.tokens) : len(seq.tokens) + 1])
    return spans


@pytest.mark.parametrize("name", ["tokenizer", "sentencepiece"])
def test_spans_are_the_tokenizers_own_split(request, daemon, name):
    tokenizer = request.getfixturevalue(name)
    document = {"größe": True, "名前と住所": "🦜🦩", "🧭 ключ": None, "list": ["é", "è"]}
    # After a newline, SentencePiece adds no leading space.
    tokens = encode(tokenizer, "\n" + json.dumps(document, ensure_ascii=False))
    tokens = tokens[len(encode(tokenizer, "\n")) :]
    with mc.connect(daemon.target, tokenizer) as client:
        spans = replay(client, client.compile(mc.JsonSchema(NON_ASCII)), tokens)
    assert sum(map(len, spans)) > len(tokens) / 2


def test_a_tail_that_could_merge_is_held_back(client, tokenizer, person):
    spans = replay(client, person, encode(tokenizer, PERSON_TEXT))
    assert [tokenizer.decode(span) for span in spans] == ['{"name":', ' "age_in_years":']


def test_nothing_is_held_back_before_the_end(client, tokenizer):
    seq = client.open(client.compile(mc.Choice(["the whole of it"])))
    assert client.step([seq], jump=True).forced() == [encode(tokenizer, "the whole of it")]
    assert allowed(client, seq) == {tokenizer.eos_token_id}


def test_a_span_enters_the_log_at_the_first_wait_and_only_with_jump(client, tokenizer, person):
    span, seq = encode(tokenizer, '{"name":'), client.open(person)
    assert client.step([seq]).forced() == [span]
    assert allowed(client, seq) == {span[0]}
    step = client.step([seq], jump=True)
    assert seq.tokens == []
    step.forced()[0].clear()
    assert step.forced() == [span]
    step.wait()
    assert seq.tokens == span


def test_editing_settles_the_pending_step(client, tokenizer, person):
    seq = client.open(person)
    client.step([seq], jump=True)
    seq.rollback(1)
    assert seq.tokens == encode(tokenizer, '{"name":')[:-1]


def test_max_span_caps_each_sequence(client, tokenizer, person):
    span, seqs = encode(tokenizer, '{"name":'), [client.open(person) for _ in range(3)]
    step = client.step([None, *seqs], jump=True, max_span=[5, 0, 1, None])
    assert step.forced() == [[], [], span[:1], span]
    assert allowed(client, seqs[1]) == {span[1]}


def test_unchecked_tokens_may_leave_a_span_and_are_never_rewritten(client, tokenizer, person):
    odd = encode(tokenizer, "{") + encode(tokenizer, '"') + encode(tokenizer, "n")
    seq = client.open(person)
    seq.accept(odd)
    client.step([seq], jump=True).wait()
    assert seq.tokens[:3] == odd
    assert text_of(client, seq) == '{"name":'


def test_a_span_stops_before_a_stop_token(client, tokenizer):
    [comma] = encode(tokenizer, ",")
    seq = client.open(client.compile(mc.Choice(["one, two"])), stop_tokens=[comma])
    assert client.step([seq], max_span=None).forced() == [encode(tokenizer, "one")]


def test_a_constant_that_looks_like_a_special_token_is_spelled_out(client):
    grammar = client.compile(mc.JsonSchema(closed(tag={"const": "a<|im_start|>b"})))
    seq = sample(client, grammar, seed=0, jump=True)
    assert 1 not in seq.tokens
    assert json.loads(text_of(client, seq)) == {"tag": "a<|im_start|>b"}


@pytest.mark.slow
def test_mistrals_tekken_tokenizer_has_exact_bytes_and_spans(daemon):
    path = resources.files("mistral_common") / "data/tekken_240718.json"
    wrapped = MistralTokenizer.from_file(str(path))
    tekken, text = wrapped.instruct_tokenizer.tokenizer, "größe 🦜 des Papageis."
    with mc.connect(daemon.target, wrapped) as client:
        seq = client.open(client.compile(mc.Choice([text])))
        assert client.step([seq]).forced() == [tekken.encode(text, bos=False, eos=False)]
        assert client.stop_tokens == [tekken.eos_id]
