"""The state cache changes no result, and a step in known states needs no daemon."""

import random
import re
import sys
import threading

import grpc
import psutil
import pytest
from daemons import Daemon, eventually, learn
from support import BYTES, NON_ASCII, PERSON, PERSON_TEXT, allowed, closed, encode, sample
from twins import Twins, counting

import maskd_client as mc
from maskd._bytewise import connect_bytewise
from maskd.bench import corpus
from maskd_client import _metrics
from maskd_client._api import compiling
from maskd_client._wire.proto import maskd_pb2 as pb

TOOLS = [
    {"type": "function", "function": {"name": "get_person", "parameters": PERSON}},
    {"type": "function", "function": {"name": "get_size", "parameters": NON_ASCII}},
]
LIMITED = closed(a={"type": "string", "maxLength": 9}, b={"type": "string", "maxLength": 400})
SMALL = [
    (mc.JsonSchema(PERSON), "auto", {}),
    (mc.JsonSchema(NON_ASCII), "xgrammar", {}),
    (mc.Regex(r"(yes|no), because [a-z ]{1,12}\.( \d+)?"), "auto", {}),
    (mc.Choice(["positive", "positively awful", "négatif"]), "auto", {}),
]
OPENINGS = {
    "small": SMALL,
    "real": [(mc.JsonSchema(case.schema), "auto", {}) for case in corpus.built_in()[:3]],
    "objects": [
        (mc.JsonSchema({"type": "object"}), "auto", {}),
        (mc.JsonSchema(PERSON | {"additionalProperties": True, "required": ["name"]}), "auto", {}),
    ],
    "optional": [(mc.JsonSchema(NON_ASCII | {"required": []}), "auto", {})],
    "files": [
        (mc.Ebnf('root ::= "(" root ")" | "if" [a-z]+ | [a-z]+ "!"'), "auto", {"tenant": "a"}),
        (
            mc.Lark('start: /[a-z]+/ | "[" start ("," start)* "]"\n%ignore " "'),
            "auto",
            {"tenant": "a"},
        ),
        (mc.Substring("The größe of a quote is the size of a quote."), "auto", {}),
    ],
    "counters": [(mc.JsonSchema(LIMITED, whitespace="flexible"), "auto", {})],
    "tools": [(mc.Tools(TOOLS, choice), "auto", {}) for choice in ("auto", "required")],
    "reasoning": [
        (mc.JsonSchema(PERSON), "auto", {"reasoning": mc.Reasoning(marker, budget)})
        for marker, budget in [(">", None), ("</think>", 4), (1, 3)]
    ],
    "budgets": [(mc.JsonSchema(PERSON), "auto", {"spare": spare}) for spare in (0, 6, 200)],
}


@pytest.fixture(scope="module")
def plain(daemon, vocabulary):
    with mc.connect(daemon.target, vocabulary, state_cache_bytes=0) as connected:
        yield connected


@pytest.fixture
def cached(daemon, vocabulary):
    with mc.connect(daemon.target, vocabulary) as connected:
        yield connected


def compare(cached, plain, openings, rounds=2, steps=40):
    twins = Twins(cached, plain, openings)
    twins.run_rounds(rounds, steps)
    return twins


def spelled(text):
    return [BYTES.tokens.index(bytes([byte])) for byte in text.encode()]


def replay(client, grammar, tokens):
    with client.open(grammar) as seq:
        for token in tokens:
            assert token in allowed(client, seq)
            seq.accept([token])
        assert (seq.finished, seq.error) == (True, None)


def warmed(client, spec, text):
    """Returns the grammar, once the cache holds the states of one output."""
    grammar = client.compile(spec)
    for _ in range(2):
        replay(client, grammar, [*spelled(text), *client.stop_tokens])
        learn(client)
    return grammar


@pytest.mark.parametrize("kind", ["small", "objects", "optional", "counters", "budgets"])
def test_every_mask_and_span_is_the_daemons(cached, plain, kind):
    assert compare(cached, plain, OPENINGS[kind]).hits > 30


@pytest.mark.slow
@pytest.mark.parametrize("kind", OPENINGS)
def test_so_it_is_on_long_walks_with_byte_fallback(daemon, sentencepiece, kind):
    with (
        mc.connect(daemon.target, sentencepiece) as cached,
        mc.connect(daemon.target, sentencepiece, state_cache_bytes=0) as plain,
    ):
        twins = compare(cached, plain, OPENINGS[kind], rounds=3, steps=100)
    assert twins.hits > 150


def test_it_works_over_tcp_without_shared_memory(daemon, vocabulary, plain):
    with mc.connect(daemon.addresses[-1].split()[-1], vocabulary, transport="inline") as remote:
        assert compare(remote, plain, SMALL, steps=20).hits > 30


def test_a_small_cache_evicts_and_stays_within_its_bytes(daemon, vocabulary, plain):
    with mc.connect(daemon.target, vocabulary, state_cache_bytes=120_000) as small:
        cache, sizes = small._session.cache, []
        drop = cache._drop
        cache._drop = lambda graph: sizes.append(cache.size) or drop(graph)
        twins = compare(small, plain, SMALL + OPENINGS["real"], rounds=3, steps=25)
        assert sizes
        assert twins.hits
        assert cache.size <= 120_000


def test_known_states_send_nothing_and_a_mixed_batch_sends_its_misses(daemon):
    with connect_bytewise(daemon.target) as client:
        grammar = warmed(client, mc.JsonSchema(PERSON, "spaced"), PERSON_TEXT)
        with counting() as counts:
            tokens = spelled('{"name": "Grace Hopper", "age_in_years": 85}')
            replay(client, grammar, tokens + client.stop_tokens)
        assert (counts["steps"], counts["state_cache_misses"]) == (0, 0)
        assert counts["state_cache_hits"] == 45

        uncached = mc.Ebnf('root ::= "a" <[5]>?')
        known, other = client.open(grammar), client.open(client.compile(uncached))
        with counting() as counts:
            spans = client.step([known, None, other]).forced()
        assert list(map(BYTES.decode, spans)) == [b'{"name": "', b"", b"a"]
        assert counts["steps"] == counts["state_cache_hits"] == counts["state_cache_misses"] == 1
        assert (known._log.opened, other._log.opened) == (False, True)


def test_documents_that_it_has_not_seen_are_mostly_hits(cached, tokenizer):
    grammar, rng = cached.compile(mc.JsonSchema(LIMITED)), random.Random(0)
    words = ["one", "Zürich", "seventeen", "of", "42", "(maybe)"]

    def run():
        text = f'{{"a": "{rng.choice(words)}", "b": "{" ".join(rng.choices(words, k=12))}"}}'
        replay(cached, grammar, [*encode(tokenizer, text), cached.stop_tokens[0]])

    for _ in range(5):
        run()
        learn(cached)
    with counting() as counts:
        for _ in range(10):
            run()
    assert counts["state_cache_hits"] > 20 * counts["state_cache_misses"]


def test_a_length_limit_holds_after_a_long_run_of_hits(daemon):
    with connect_bytewise(daemon.target) as client:
        spec = mc.JsonSchema({"type": "string", "maxLength": 300})
        seq = client.open(warmed(client, spec, '"abc"'))
        with counting() as counts:
            for token in spelled('"' + "x" * 300):
                assert token in allowed(client, seq)
                seq.accept([token])
        assert counts["state_cache_hits"] > 250
        assert allowed(client, seq) == {*spelled('"')}


def test_a_grammar_that_is_held_needs_no_call_and_no_thread(cached, monkeypatch):
    grammar = cached.compile(mc.JsonSchema(PERSON))
    monkeypatch.setattr(compiling, "run", None)
    monkeypatch.setattr(threading, "Thread", None)
    assert cached.compile(mc.JsonSchema(PERSON), request_id="another") is grammar
    assert cached.compile_async(mc.JsonSchema(PERSON)).result(timeout=0) is grammar


def test_the_metrics_follow_the_cache_in_and_out(daemon, monkeypatch):
    # The metric is the whole process's, and other tests' clients may still be learning.
    added, count = [], _metrics.count

    def note(key, amount=1):
        if key == "state_cache_bytes" and sys._getframe(1).f_locals["self"] is cache:
            added.append(amount)
        count(key, amount)

    with connect_bytewise(daemon.target) as client:
        cache = client._session.cache
        monkeypatch.setattr(_metrics, "count", note)
        warmed(client, mc.Regex("[a-c]+x"), "abcx")
        assert sum(added) == cache.size > 0
    assert sum(added) == 0


@pytest.mark.parametrize("stop_tokens", [[], [999]])
def test_a_bad_request_for_states_is_an_error_of_that_call(bytewise, stop_tokens):
    grammar, connection = bytewise.compile(mc.Regex("a+")), bytewise._session.dispatcher.connection
    request = pb.DeriveRequest(tokenizer_id=connection.tokenizer_id)
    request.open.grammar_id = grammar.id
    request.open.stop_tokens.extend(stop_tokens)
    with pytest.raises(grpc.RpcError) as failure:
        connection.stub.Derive(request)
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    request.open.stop_tokens[:] = [256]
    request.logs.add(tokens=[97, 2**31, 98])
    assert connection.stub.Derive(request).states


@pytest.fixture(scope="module")
def own():
    with Daemon("--workers=1", "--max-tokens=60") as running:
        yield running
        assert "Traceback" not in running.log()


def test_the_daemons_limit_on_tokens_holds_for_cached_steps(own):
    with connect_bytewise(own.target) as client:
        seq = client.open(warmed(client, mc.Regex("a+"), "aaa"))
        while not seq.finished:
            seq.accept([min(allowed(client, seq))])
            assert len(seq.tokens) < 70
        assert "--max-tokens" in str(seq.error)


def test_a_killed_deriver_costs_no_result(own):
    with (
        connect_bytewise(own.target) as cached,
        mc.connect(own.target, BYTES, state_cache_bytes=0) as plain,
    ):
        twins = compare(cached, plain, SMALL, rounds=1, steps=15)
        psutil.Process(int(re.findall(r"deriver (\d+) started", own.log())[-1])).kill()
        twins.openings = [*SMALL, (mc.Regex("[0-9]{3}-[a-f]+"), "auto", {})]
        twins.run(1, 15)
        learn(cached)
        with counting() as counts:
            warmed(cached, mc.Regex("after [a-z]+"), "after all")
        assert counts["state_cache_hits"]


def test_cached_sequences_go_on_while_the_daemon_is_down_and_after(own):
    with (
        mc.connect(own.target, BYTES) as cached,
        mc.connect(own.target, BYTES, state_cache_bytes=0) as plain,
    ):
        spec = mc.Regex("<[a-c]+> and so on")
        grammar = warmed(cached, spec, "<abcab> and so on")
        expected = sample(plain, plain.compile(spec), seed=3, jump=True).tokens
        twins = compare(cached, plain, SMALL, rounds=1, steps=15)
        own.kill()
        eventually(lambda: cached.address is None)
        assert sample(cached, grammar, seed=3, jump=True).tokens == expected
        own.start()
        twins.run(1, 15)

        # Another version may give other masks.
        eventually(lambda: cached.address)
        cached._session.dispatcher.daemon_version = "0.0.1"
        session = cached._session
        assert session.cache.size
        session.dispatcher.lose(session.dispatcher.connection, mc.DaemonUnavailable("gone"))
        eventually(lambda: not session.cache.size)


CODE = {"type": "tag", "begin": "<code>\n", "content": {"type": "any_text"}, "end": "</code>"}
CODE_BLOCKS = {
    "type": "triggered_tags",
    "triggers": ["<code>"],
    "tags": [CODE],
    "excludes": ["TODO"],
}
TITLED = [{"type": "any_text"}, {"type": "const_string", "value": "\n"}, CODE_BLOCKS]


@pytest.mark.parametrize(
    ("body", "backend", "is_cached"),
    [
        (CODE_BLOCKS, "auto", True),
        (CODE_BLOCKS, "xgrammar", False),
        ({"type": "sequence", "elements": TITLED}, "auto", False),
    ],
)
def test_a_tag_has_cached_states_only_if_its_backend_compiled_our_rules(
    daemon, body, backend, is_cached
):
    with connect_bytewise(daemon.target) as client:
        grammar = client.compile(mc.StructuralTag({"format": body}), backend)
        tokens = [*spelled("Title\n<code>\nx # TODO</code>\n"), *client.stop_tokens]
        for _ in range(3):
            with counting() as counts:
                replay(client, grammar, tokens)
            learn(client)
        assert bool(counts["state_cache_hits"]) == is_cached


def test_a_call_after_free_text_keeps_its_layout_in_cached_states(cached, plain, tokenizer):
    """The free text's terminal is dead after the trigger, and must not count as being read."""
    arguments = closed(rows={"type": "array", "items": PERSON}, payment_id={"type": "string"})
    content = {"type": "json_schema", "json_schema": arguments}
    call = {"type": "tag", "begin": '<call>\n{"with": ', "content": content, "end": "}\n</call>"}
    body = {"type": "triggered_tags", "triggers": ["<call>"], "tags": [call], "excludes": ["<x>"]}
    spec = mc.StructuralTag({"format": body}, key_order="any")
    spaced = f'<call>\n{{"with": {{"rows": [{PERSON_TEXT}], "payment_id": "x"}}}}\n</call>'

    def spans(client, text):
        with client.open(client.compile(spec)) as seq:
            for token in encode(tokenizer, text):
                yield client.step([seq]).forced()
                seq.accept([token])

    for _ in range(3):
        with counting() as counts:
            found = list(spans(cached, spaced))
        learn(cached)
    assert found == list(spans(plain, spaced))
    assert not counts["state_cache_misses"]
