"""`whitespace="auto"`: the model chooses a layout, and spans and drafts follow it."""

import json

import pytest
from daemons import learn
from support import allowed, closed, encode, passes
from twins import counting

import maskd_client as mc

TEXT, INT = {"type": "string"}, {"type": "integer"}
SCHEMA = closed(
    full_name=TEXT,
    year_of_birth=INT,
    tags={"type": "array", "items": TEXT},
    home_address=closed(city_name=TEXT, is_rented={"type": "boolean"}),
)
PERSON = {
    "full_name": 'Ada "{a: 1, b:" L',
    "year_of_birth": 1815,
    "tags": ["a", "b"],
    "home_address": {"city_name": "London", "is_rented": True},
}
LAYOUTS = {
    "spaced": json.dumps(PERSON),
    "compact": json.dumps(PERSON, separators=(",", ":")),
    "two": json.dumps(PERSON, indent=2),
    "four": json.dumps(PERSON, indent=4),
    "tabs": json.dumps(PERSON, indent="\t"),
    "windows": json.dumps(PERSON, indent=2).replace("\n", "\r\n"),
    "inline within": "{\n"
    + ",\n".join(f'  "{k}": {json.dumps(v)}' for k, v in PERSON.items())
    + "\n}",
    "tight colons": json.dumps(PERSON, separators=(", ", ":")),
    "padded": json.dumps(PERSON).replace('{"', '{ "').replace("}}", " } }"),
}


def forced_in(client, grammar, tokens):
    """How many of the tokens spans give. Every mask and span must agree with them."""
    forced = 0
    with client.open(grammar) as seq:
        while not seq.finished:
            forced += len(client.step([seq], jump=True).forced()[0])
            assert seq.tokens == tokens[: len(seq.tokens)]
            client.step([seq]).wait()
            seq.accept([[*tokens, *client.stop_tokens][len(seq.tokens)]])
        assert seq.error is None
    return forced


def passes_with_drafts(client, grammar, tokens):
    count = 0
    with client.open(grammar) as seq:
        while left := tokens[len(seq.tokens) :]:
            client.step([seq]).wait()
            [draft] = client.propose([seq])
            right = [*(a == b for a, b in zip(draft, left, strict=False)), False].index(False)
            seq.accept(left[: right + 1])
            count += 1
    return count


@pytest.fixture
def fresh(daemon, vocabulary):
    with mc.connect(daemon.target, vocabulary) as connected:
        yield connected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_layout_is_overruled_and_each_keeps_most_spans(client, tokenizer, backend, layout):
    fixed = client.compile(mc.JsonSchema(SCHEMA, "spaced"))
    most = forced_in(client, fixed, encode(tokenizer, LAYOUTS["spaced"]))
    grammar = client.compile(mc.JsonSchema(SCHEMA), backend)
    assert forced_in(client, grammar, encode(tokenizer, LAYOUTS[layout])) > most / 2


@pytest.mark.parametrize("layout", ["compact", "two"])
def test_arguments_have_a_layout_of_their_own(client, tokenizer, layout):
    grammar = client.compile(mc.Tools([{"name": "f", "parameters": SCHEMA}], format="hermes"))
    call = f'<tool_call>\n{{"name": "f", "arguments": {LAYOUTS[layout]}}}\n</tool_call>'
    prose = 'As in {"a": 1, "b": 2,3 or [x: '
    assert forced_in(client, grammar, encode(tokenizer, prose + call)) > 12


def test_text_that_looks_like_json_is_not_held(bytewise):
    grammar = bytewise.compile(mc.JsonSchema(TEXT | {"pattern": r"^[\[\]{}:, 0-9]+$"}))
    assert passes(bytewise, grammar, '"[[][]]{1: 2, 3:4,5}"')


def test_whitespace_is_bounded(bytewise):
    grammar = bytewise.compile(mc.JsonSchema({"type": "array"}))
    assert [passes(bytewise, grammar, f"[{' ' * n}1]") for n in (64, 65)] == [True, False]


def test_a_model_that_wants_a_number_cannot_begin_a_string_with_junk(client, tokenizer):
    """The tokenizer writes a space and a quote as one token, so only the bare quote is left."""
    [space], [quote] = encode(tokenizer, " "), encode(tokenizer, '"')
    [junk] = encode(tokenizer, '">')
    with client.open(client.compile(mc.JsonSchema(closed(year=TEXT)))) as seq:
        seq.accept([*encode(tokenizer, '{"year":'), space])
        assert (quote in (mask := allowed(client, seq)), junk in mask) == (True, False)
        assert client.step([seq, seq.fork()], drafts=[[quote], [junk]]).valid() == [1, 0]


def test_a_sequence_without_spans_may_write_any_token_that_fits(client, tokenizer):
    grammar, start = client.compile(mc.JsonSchema(SCHEMA)), encode(tokenizer, '{"full')
    with client.open(grammar) as usual, client.open(grammar, spans=False) as free:
        usual.accept(start)
        free.accept(start)
        span, nothing = client.step([usual, free]).forced()
        assert (span, nothing) == (encode(tokenizer, "_name"), [])
    with client.open(client.compile(mc.Choice(["positive"])), spans=False) as free:
        assert allowed(client, free) >= {*encode(tokenizer, "p"), *encode(tokenizer, "positive")}


@pytest.mark.parametrize("layout", ["spaced", "compact", "four"])
def test_a_first_request_is_drafted_in_the_layout_of_another_schemas(
    daemon, vocabulary, tokenizer, layout
):
    tokens = encode(tokenizer, LAYOUTS[layout])
    with mc.connect(daemon.target, vocabulary, state_cache_bytes=0) as client:
        # A batch of several reaches every worker.
        seqs = [client.open(client.compile(mc.JsonSchema({"type": "object"}))) for _ in range(4)]
        for seq in seqs:
            seq.accept(tokens[:22])
        client.step(seqs).wait()
        grammar = client.compile(mc.JsonSchema(SCHEMA | {"title": layout}))
        with client.open(grammar) as seq:
            client.step([seq]).wait()
            assert client.propose([seq], 4) == [tokens[:4]]
        assert passes_with_drafts(client, grammar, tokens) < len(tokens) - forced_in(
            client, grammar, tokens
        )


def test_one_schema_learns_each_layout_apart(fresh, tokenizer):
    grammar = fresh.compile(mc.JsonSchema(SCHEMA), tenant="one user")
    documents = [encode(tokenizer, LAYOUTS[layout]) for layout in ("spaced", "compact", "two")]
    for tokens in documents * 3:
        passes_with_drafts(fresh, grammar, tokens)
        learn(fresh)
    for tokens in documents:
        with counting() as counts:
            assert passes_with_drafts(fresh, grammar, tokens) < len(tokens) / 2
        assert counts["state_cache_misses"] == 0
