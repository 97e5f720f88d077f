"""The released client against today's daemon, and today's client against the released daemon."""

import os
import subprocess
import sys

import pytest
from daemons import Daemon
from support import MODEL, ROOT, closed, passes

import maskd_client as mc
from maskd._bytewise import connect_bytewise

pytestmark = pytest.mark.packaging

RELEASED = "3c22afa"
# Prints a digest of every mask and span on seeded walks. Later rounds would be in cached states.
PROGRAM = """
import hashlib, json, sys, time
import numpy as np, tokenizers
import maskd_client as mc

target, model, person = sys.argv[1:]
schema = json.load(open(person))
tool = {"type": "function", "function": {"name": "add_person", "parameters": schema}}
specs = [mc.JsonSchema(schema), mc.Regex("[a-z]{2,9} at (home|work)"), mc.Choice(["a b", "c"])]
digest = hashlib.sha256()
with mc.connect(target, tokenizers.Tokenizer.from_pretrained(model), stop_tokens=[2]) as client:
    for seed in range(6):
        random = np.random.default_rng(seed)
        seqs = [client.open(client.compile(spec), max_tokens=90) for spec in specs]
        while not all(seq.finished for seq in seqs):
            step = client.step(seqs, jump=seed % 2)
            logits = random.random((len(seqs), client.vocab_size))
            step.apply(logits)
            digest.update(repr(step.forced()).encode() + step.bitmask().tobytes())
            for seq, row in zip(seqs, logits):
                seq.accept([row.argmax()])
        assert not any(seq.error for seq in seqs)
        time.sleep(0.3)
    call = client.open(client.compile(mc.Tools([tool], "required")))
    client.step([call], jump=True).wait()
    assert call.error is None and call.tokens
print(mc.__version__, digest.hexdigest())
"""


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    released = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASED], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks commit {RELEASED}")
    subprocess.run(["tar", "-x", "-C", released], input=archive.stdout, check=True)
    return [
        # Without the safe path, `python -m maskd` would find the checkout first.
        os.environ | {"PYTHONPATH": f"{tree}:{tree}/client", "PYTHONSAFEPATH": "1"}
        for tree in (released, ROOT)
    ]


def test_each_client_gets_the_same_masks_and_spans_from_each_daemon(trees):
    results = []
    for daemons_tree in trees:
        with Daemon(env=daemons_tree) as daemon:
            arguments = [PROGRAM, daemon.target, MODEL, ROOT / "examples/person.json"]
            for tree in trees:
                output = subprocess.check_output([sys.executable, "-c", *arguments], env=tree)
                results.append(output.split())
            assert ("deriver" in daemon.log()) == (daemons_tree is trees[1])
    versions, digests = map(set, zip(*results, strict=True))
    assert (len(versions), len(digests)) == (2, 1)


def test_only_an_explicit_key_order_is_refused_by_the_released_daemon(trees, bytewise):
    tools = [{"name": "f", "parameters": closed(a={"const": 1}, b={"const": 2})}]
    calls = [
        f'<tool_call>\n{{"name": "f", "arguments": {{{members}}}}}\n</tool_call>'
        for members in ('"a": 1, "b": 2', '"b": 2, "a": 1')
    ]
    default, explicit = mc.Tools(tools, "required"), mc.Tools(tools, "required", key_order="any")
    with Daemon(env=trees[0]) as released, connect_bytewise(released.target) as client:
        for spec in (default, mc.Tools(tools, "required", key_order="schema")):
            assert [passes(client, client.compile(spec), call) for call in calls] == [True, False]
        with pytest.raises(mc.GrammarError, match="upgrade the daemon"):
            client.compile(explicit)
        # As after a failover: grammars of today's daemon are replayed on the released one.
        seqs = [client.open(bytewise.compile(spec, "xgrammar")) for spec in (default, explicit)]
        client.step(seqs).wait()
        client.step(seqs[:1]).wait()
        assert [type(seq.error) for seq in seqs] == [type(None), mc.GrammarError]
        alone = client.open(bytewise.compile(explicit))
        client.step([alone]).wait()
        assert isinstance(alone.error, mc.GrammarError)
