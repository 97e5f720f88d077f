"""Daemons are upgraded before clients: the released client must work with today's daemon."""

import os
import subprocess
import sys

import pytest
from daemons import Daemon
from support import BYTES, MODEL, ROOT

import maskd_client as mc

pytestmark = pytest.mark.packaging

RELEASED = "f7a585d"
# Prints a digest of every mask and span on seeded walks. Later rounds would be in cached states.
PROGRAM = """
import hashlib, json, sys, time
import numpy as np, tokenizers
import maskd_client as mc

target, model, person = sys.argv[1:]
schema = json.load(open(person))
tool = {"type": "function", "function": {"name": "add_person", "parameters": schema}}
specs = [mc.JsonSchema(schema), mc.Regex("[a-z]{2,9} at (home|work)"), mc.Substring("a b c")]
digest = hashlib.sha256()
tokenizer = tokenizers.Tokenizer.from_pretrained(model)
with mc.connect(target, tokenizer, stop_tokens=[2]) as client:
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
    # By default it asks for any key order in tool calls, by a number of its own.
    call = client.open(client.compile(mc.Tools([tool], "required")))
    call.accept(tokenizer.encode('<tool_call>\\n{"name": "add_person", "arguments": {"job').ids)
    client.step([call]).wait()
    assert call.error is None
    # It does not watch keys, so a warm cache must not let one repeat.
    for _ in range(3):
        seq = client.open(client.compile(mc.JsonSchema({"type": "object"})))
        for token in tokenizer.encode('{"a": 1, "b": 2, "a').ids:
            client.step([seq]).wait()
            seq.accept([token])
            time.sleep(0.03)
        logits = np.zeros(client.vocab_size)
        client.step([seq]).apply(logits)
        is_released = client._dispatcher.daemon_version == mc.__version__
        assert is_released or logits[tokenizer.token_to_id('":')] < 0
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


def test_the_released_client_gets_the_same_masks_and_spans_from_each_daemon(trees):
    results = []
    for daemons_tree in trees:
        with Daemon(env=daemons_tree) as daemon:
            arguments = [PROGRAM, daemon.target, MODEL, ROOT / "examples/person.json"]
            output = subprocess.check_output([sys.executable, "-c", *arguments], env=trees[0])
            results.append(output.decode().split())
            assert "deriver" in daemon.log()
    assert results[0] == results[1]
    assert results[0][0] != mc.__version__


def test_todays_client_refuses_the_released_daemon_when_it_connects(trees):
    with (
        Daemon(env=trees[0]) as released,
        pytest.raises(mc.DaemonError, match="upgrade the daemon first"),
    ):
        mc.connect(released.target, BYTES)
