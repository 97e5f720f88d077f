"""A long list's tools are compiled as an output comes to them, and no mask shows it."""

import json
import random

import numpy as np
import pytest
from daemons import learn
from support import BYTES, closed, tokens_of
from twins import Twins

import maskd_client as mc
from maskd.backends.compile import Backends, compile_spec
from maskd.backends.llguidance import backend, lazy_tools, pieces
from maskd.grammar.arguments import lower as arguments
from maskd.grammar.spec import Spec
from maskd.tokens.vocab import Vocab

# Tokens that run from before a name, or from within one, into the arguments.
LONG = [b"t{a:", b"t{b:", b"all:put{b:", b"l{}", b"_all{", b'": {"a', b'": {"b', b"<|tool_call>"]
VOCAB = Vocab([*BYTES.tokens[:256], *LONG], frozenset(), 256 + len(LONG), "")
TOOLS = [
    {"name": "get", "parameters": closed(a={"type": "boolean"})},
    {"name": "get_all"},
    {"name": "put", "parameters": closed(b={"enum": [1, 2]})},
    {"name": "set", "parameters": closed(b={"const": 3})},
]


def compiled(tools, family="qwen_3"):
    text = json.dumps([json.dumps(tools), '"required"', True, family, ""])
    return compile_spec(Spec("tools", text), VOCAB, Backends(VOCAB), 100)


@pytest.mark.parametrize("family", ["gemma_4", "qwen_3"])
@pytest.mark.parametrize("most_at_once", [0, 1 << 20])
def test_masks_are_those_of_the_whole_grammar(monkeypatch, family, most_at_once):
    library, rng = backend.LlguidanceBackend(VOCAB), random.Random(0)
    whole = library.load(compiled(TOOLS, family))
    monkeypatch.setattr(backend, "_MAX_EAGER_BYTES", 0)
    monkeypatch.setattr(lazy_tools, "_MAX_WHOLE_BYTES", most_at_once)
    asleep, taken = library.load(compiled(TOOLS, family)), set()
    assert isinstance(asleep, lazy_tools.LazyToolGrammar)
    for _ in range(30):
        ours, theirs, length = asleep.matcher(), whole.matcher(), 0
        while not theirs.can_end():
            assert (ours.raw_mask(), ours.forced_bytes()) == (
                theirs.raw_mask(),
                theirs.forced_bytes(),
            )
            allowed = tokens_of(np.frombuffer(theirs.raw_mask(), np.uint8)).tolist()
            taken.add(token := rng.choice([*allowed, allowed[-1]]))
            assert (ours.accept(token), theirs.accept(token)) == (True, True)
            length += 1
            if rng.random() < 0.1:
                back, ours = rng.randint(1, min(length, 4)), ours.fork()
                ours.rollback(back)
                theirs.rollback(back)
                length -= back
        assert ours.can_end()
    assert sum(token >= 256 for token in taken) >= 2


def test_only_a_changed_tool_is_lowered_and_written_again(monkeypatch):
    tools = [{"name": f"t{n}", "parameters": closed(**{f"once{n}": {}})} for n in range(9)]
    compiled(tools[:-1])
    seen, lower, before = [], arguments.lower, pieces._of_part.cache_info().misses
    monkeypatch.setattr(arguments, "lower", lambda *given: seen.append(given[0]) or lower(*given))
    compiled(tools[1:])
    assert (seen, pieces._of_part.cache_info().misses) == ([tools[-1]["parameters"]], before + 1)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen_3_coder", "hermes", "gemma_4"])
def test_calls_and_the_text_before_them_get_cached_states(daemon, client, vocabulary, family):
    text = {"type": "string", "maxLength": 3000}
    tools = [{"name": f"tool_{n}", "parameters": closed(**{f"a{n}": text})} for n in range(200)]
    openings = [
        (mc.Tools(tools, "required", format=family), "auto", {}),
        (mc.Tools(tools, format=family), "auto", {"reasoning": mc.Reasoning("</think>")}),
        (mc.Tools(tools[:2], format=family), "auto", {}),
    ]
    with mc.connect(daemon.target, vocabulary, state_cache_bytes=0) as plain:
        Twins(client, plain, openings).run(0, 40)
        learn(client)
        twins = Twins(client, plain, openings)
        twins.run(0, 40)
    assert twins.hits > 5 * twins.misses
