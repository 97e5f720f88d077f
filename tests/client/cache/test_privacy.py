"""What one user can observe of the state cache and the drafts does not depend on another's text."""

import itertools
import json

import pytest
from daemons import learn
from support import closed, encode

import maskd_client as mc

_worlds = itertools.count()
_PARTS = "bcdfghklmn", "aeiou", "prstvwxyz", [" acute", " chronic", " mild"]
NAMES = list(map("".join, itertools.product(*_PARTS)))


def record(diagnosis, **more):
    return closed(diagnosis=diagnosis, **more, note={"type": "string"})


def documents(*values, **more):
    return [json.dumps({"diagnosis": value, **more, "note": "x"}) for value in values]


def call(value):
    return f'<tool_call>\n{{"name": "file", "arguments": {documents(value)[0]}}}\n</tool_call>'


FEW = ["hiv positive", "flu"]
TOOLS = [{"name": "file", "parameters": record({"enum": [*FEW, "note"]})}]
# A spec, and two outputs that differ only in a value.
CASES = {
    "an enum": (mc.JsonSchema(record({"enum": FEW})), documents(*FEW)),
    "a large enum": (mc.JsonSchema(record({"enum": NAMES})), documents(NAMES[700], NAMES[-1])),
    "a Boolean": (mc.JsonSchema(record({"type": "boolean"})), documents(True, False)),
    "a free string": (
        mc.JsonSchema(record({"type": "string"})),
        documents("flu", "a long history of one thing and another"),
    ),
    "a set": (
        mc.JsonSchema(record({"type": "array", "items": {"enum": FEW}, "uniqueItems": True})),
        documents(FEW, FEW[::-1]),
    ),
    "a pattern": (
        mc.JsonSchema(record({"type": "string", "pattern": "^(positive|negative)$"})),
        documents("positive", "negative"),
    ),
    "an argument that is also a key": (
        mc.Tools(TOOLS, "required", format="hermes", parallel_tool_calls=False),
        [call("note"), call("hiv positive")],
    ),
    "a choice": (mc.Choice(["approve the loan", "deny it"]), ["approve the loan", "deny it"]),
    "a quote": (
        mc.Substring("The patient has had the flu. The partner is hiv positive."),
        ["has had the flu", "partner is hiv positive"],
    ),
    "a grammar file": (
        mc.Ebnf('root ::= "sell " x | "keep " x\nx ::= "(" x ")" | "shares" | "bonds"'),
        ["sell (shares)", "keep (bonds)"],
    ),
}


class World:
    """A client with graphs of its own, which only logs fill, since exploring goes by the clock."""

    def __init__(self, client, tokenizer, spec):
        self.client, self.tokenizer, self.spec = client, tokenizer, spec
        # An unused stop token sets these graphs apart from those of other worlds.
        self.stops = [*client.stop_tokens, client.vocab_size - 1 - next(_worlds)]
        call = client._session.fetcher._call

        def without_exploring(connection, request, graph):
            request.explore = False
            return call(connection, request, graph)

        client._session.fetcher._call = without_exploring

    def open(self, tenant):
        return self.client.open(self.client.compile(self.spec, tenant=tenant), self.stops)

    def write(self, tenant, text):
        # A grammar's only sequence would get little of the deriver's time.
        self.open(tenant).close()
        for _ in range(2):
            with self.open(tenant) as seq:
                for token in [*encode(self.tokenizer, text), self.stops[0]]:
                    self.client.step([seq]).wait()
                    seq.accept([token])
                assert (seq.finished, seq.error) == (True, None)
            learn(self.client)

    def observe(self, tenant, texts):
        """At each token of each text: whether the state is cached, and the drafts."""
        self.client._session.fetcher.ask = lambda *_: None
        seen = []
        for text in texts:
            seq = self.open(tenant)
            for token in encode(self.tokenizer, text):
                [draft] = self.client.propose([seq], 32)
                # A device takes any draft, however unlikely.
                unlikely = seq._log.likely(8, least_chance=1e-9)
                decoded = self.client.vocabulary.decode(draft).decode()
                seen.append((seq._log.find_state() is not None, decoded, unlikely))
                seq.accept([token])
            # The observer's own text must teach nothing.
            seq._log.learned = len(seq.tokens)
        return seen


@pytest.fixture
def after(daemon, vocabulary, tokenizer):
    def observed(spec, texts, writer, text, observer):
        with mc.connect(daemon.target, vocabulary) as client:
            world = World(client, tokenizer, spec)
            if text:
                world.write(writer, text)
            return world.observe(observer, texts)

    return observed


@pytest.mark.parametrize("name", CASES)
def test_users_without_a_tenant_cannot_tell_which_value_another_wrote(after, name):
    spec, texts = CASES[name]
    first, second = (after(spec, texts, "", text, "") for text in texts)
    assert first == second
    assert first[0][0]


@pytest.mark.parametrize("observer", ["b", ""])
def test_a_named_tenants_traffic_shows_to_nobody_else(after, observer):
    spec, texts = CASES["a large enum"]
    assert after(spec, texts, "a", texts[0], observer) == after(spec, texts, "a", "", observer)


def test_a_named_tenant_learns_its_values_and_the_unnamed_one_its_keys(after):
    spec, texts = CASES["an enum"]
    assert after(spec, texts, "a", texts[0], "a")[0][1].startswith('{"diagnosis": "hiv positive"')
    assert after(spec, texts, "", texts[0], "")[0][1] == '{"diagnosis": "'


def test_an_empty_string_is_a_value_too(after, tokenizer):
    spec, texts = mc.JsonSchema(record({"type": "string"})), documents("")
    _, _, unlikely = after(spec, texts, "", texts[0], "")[0]
    assert tokenizer.decode(unlikely) == '{"diagnosis":'


def test_the_unnamed_tenant_learns_which_tool_is_called(after):
    tools = [*TOOLS, {"name": "discharge", "parameters": closed()}]
    spec, texts = mc.Tools(tools, "required", format="hermes"), [call("flu")]
    assert after(spec, texts, "", texts[0], "")[0][1].endswith(
        '"file", "arguments": {"diagnosis": "'
    )
