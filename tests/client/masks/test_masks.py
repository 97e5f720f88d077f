import json

import numpy as np
import pytest
import tokenizers
from support import PERSON, PERSON_TEXT, Reference, accepts, allowed, encode, tokens_of

import maskd_client as mc

TOOL = {
    "type": "structural_tag",
    "format": {
        "type": "triggered_tags",
        "triggers": ["<call"],
        "tags": [
            {
                "begin": "<call=add>",
                "content": {"type": "json_schema", "json_schema": PERSON},
                "end": "</call>",
            }
        ],
    },
}
OPEN = {"type": "object", "properties": {"a": {"type": "integer"}}}
KINDS = [
    (
        mc.JsonSchema(PERSON, "spaced"),
        [PERSON_TEXT],
        ['{"name": "Ada"}', PERSON_TEXT.replace(" ", "")],
    ),
    (mc.JsonSchema(json.dumps(PERSON), "compact"), [PERSON_TEXT.replace(" ", "")], [PERSON_TEXT]),
    (mc.JsonSchema(OPEN, "flexible"), ['{\n  "a" : 1\n}', '{"a":1}'], ["{" + " " * 500 + "}"]),
    (mc.JsonSchema(OPEN), ["{}", '{"a": 1}'], ['{"a": 1, "b": 2}']),
    (mc.JsonSchema(OPEN, extra_properties=True), ['{"a": 1, "b": 2}'], ['{"a": "b"}']),
    (mc.JsonSchema(OPEN | {"required": ["z"]}), ['{"z": []}'], ["{}", '{"z": 1, "y": 1}']),
    (mc.JsonSchema({"const": {"a": [1, 2]}}), ['{"a": [1, 2]}', '{"a":[1,2]}'], ['{"a": [1]}']),
    (mc.Json(), ['{"a": [1, null]}', "[\n  true\n]", '"x"', "-1.5e3"], ["{a: 1}", "[1,]", ""]),
    (mc.Regex(r"\d{3}-größe"), ["123-größe"], ["12-größe", "123-größe!"]),
    (mc.Choice(['a"b\\', "größe", "a\0b", ""]), ['a"b\\', "größe", "a\0b", ""], ["a", "größ"]),
    (mc.Ebnf('root ::= "(" root ")" | "x"'), ["x", "((x))"], ["(x", "()"]),
    (mc.Lark('start: WORD ("," WORD)*\nWORD: /[a-z]+/'), ["a,bc"], ["a,", "A"]),
    (mc.StructuralTag(TOOL), [f"Hi <call=add>{PERSON_TEXT}</call>", "no call"], ["<call=add>{}"]),
]


@pytest.fixture(scope="module")
def byte_client(daemon):
    """One token per byte, and no encoder."""
    tokens = [bytes([byte]) for byte in range(256)] + [b"<end>"]
    with mc.connect(daemon.target, mc.Vocabulary(tokens, [256], [256])) as client:
        yield client


@pytest.mark.parametrize(("spec", "good", "bad"), KINDS)
def test_each_kind_accepts_its_language(byte_client, spec, good, bad):
    grammar = byte_client.compile(spec)
    assert [text for text in good + bad if accepts(byte_client, grammar, text.encode())] == good


def test_a_tokenizer_without_an_encoder_has_no_spans_and_says_so(daemon, byte_client, caplog):
    with mc.connect(daemon.target, byte_client.vocabulary) as client:
        seq = client.open(client.compile(mc.Choice(["always this"])))
        assert client.step([seq], jump=True).forced() == [[]]
        assert not client.has_spans
    assert "no forced spans" in caplog.text


@pytest.mark.parametrize("name", ["tokenizer", "sentencepiece"])
def test_token_bytes_match_those_that_xgrammar_reads(request, daemon, name):
    tokenizer = request.getfixturevalue(name)
    with mc.connect(daemon.target, tokenizer) as client:
        assert list(client.vocabulary.tokens) == Reference(tokenizer).info.decoded_vocab


def test_a_bare_tokenizers_object_needs_stop_tokens(daemon, client, tokenizer):
    with pytest.raises(mc.UsageError, match="no stop token"):
        mc.connect(daemon.target, tokenizer.backend_tokenizer)
    with mc.connect(daemon.target, tokenizer.backend_tokenizer, stop_tokens=[2]) as bare:
        assert bare.vocabulary.tokens == client.vocabulary.tokens


def test_a_wordpiece_tokenizer_is_refused(daemon):
    model = tokenizers.models.WordPiece({"[UNK]": 0, "a": 1, "##b": 2})
    with pytest.raises(mc.UsageError, match="neither byte-level nor SentencePiece"):
        mc.connect(daemon.target, tokenizers.Tokenizer(model), stop_tokens=[0])


@pytest.mark.parametrize("extra", [77, -100])
def test_masks_have_the_width_of_the_logits(daemon, vocabulary, extra):
    width = len(vocabulary.tokens) + extra
    with mc.connect(daemon.target, vocabulary, vocab_size=width) as client:
        step = client.step([client.open(client.compile(mc.Regex(r"[\s\S]*"))), None])
        logits = np.zeros((2, width), np.float32)
        step.apply(logits)
        assert tokens_of(step.bitmask()[0]).max() == min(width, len(vocabulary.tokens)) - 1
    assert np.isinf(logits[0, len(vocabulary.tokens) :]).all()
    assert not np.isinf(logits[1]).any()


def test_stop_tokens_are_allowed_only_where_the_grammar_may_end(client, tokenizer):
    [newline], [letter] = encode(tokenizer, "\n"), encode(tokenizer, "a")
    seq = client.open(client.compile(mc.Regex(r"[a\n]{2,}")), stop_tokens=[0, newline])
    assert not allowed(client, seq) & {0, newline, tokenizer.eos_token_id}
    seq.accept([letter, letter])
    assert allowed(client, seq) & {0, newline, tokenizer.eos_token_id} == {0, newline}
    seq.accept([newline])
    assert seq.finished
    assert seq.error is None


def test_a_character_may_be_split_across_tokens(client, tokenizer, person):
    seq = client.open(person)
    seq.accept(encode(tokenizer, '{"name": "'))
    pieces = encode(tokenizer, "🦜")
    assert len(pieces) > 1
    for piece in pieces[:-1]:
        assert piece in allowed(client, seq)
        seq.accept([piece])
    spelled = [client.vocabulary.tokens[token] for token in allowed(client, seq)]
    assert spelled
    assert all(0x80 <= text[0] < 0xC0 for text in spelled)


@pytest.mark.parametrize(
    ("spec", "prefix"),
    [
        (mc.JsonSchema(PERSON | {"description": "<|im_start|>"}), '{"name": "'),
        (mc.Json(), '"'),
        (mc.Regex(".+"), ""),
        (mc.StructuralTag(TOOL), '<call=add>{"name": "'),
    ],
)
def test_special_tokens_stay_out_of_values(client, tokenizer, spec, prefix, backend):
    seq = client.open(client.compile(spec, backend))
    seq.accept(encode(tokenizer, prefix))
    unchecked = seq.fork()
    mask = allowed(client, seq)
    assert len(mask) > 40_000
    assert not mask & set(range(17))
    unchecked.accept([1])
    client.step([unchecked]).wait()
    assert isinstance(unchecked.error, mc.TokenRejected)


@pytest.mark.parametrize(
    "spec",
    [
        mc.Lark('start: (<|im_start|> | "b") /.*/'),
        mc.Regex(r"(<\|im_start\|>|b).*"),
        mc.Choice(["<|im_start|>", "b"]),
        mc.StructuralTag({"format": {"type": "const_string", "value": "<|im_start|>"}}),
    ],
)
def test_a_grammar_that_names_a_special_token_gets_that_one(client, spec, backend):
    seq = client.open(client.compile(spec, backend))
    assert allowed(client, seq) & set(range(17)) == {1}
    seq.accept([1, client.stop_tokens[0]])
    assert (seq.finished, seq.error) == (True, None)


def test_a_special_token_may_be_named_by_its_id(client):
    spec = mc.StructuralTag({"type": "structural_tag", "format": {"type": "token", "token": 1}})
    assert allowed(client, client.open(client.compile(spec))) == {1}
