"""A worker's memory grows with the job, comes back, and has a limit."""

import json

import psutil
import pytest
from daemons import Daemon, eventually
from support import PERSON, PERSON_TEXT, allowed, closed, encode

import maskd_client as mc
from maskd.worker.memory import resident_bytes

pytestmark = pytest.mark.slow

MB = 1 << 20
SET = mc.JsonSchema({"type": "array", "items": {"type": "integer"}, "uniqueItems": True})
LONG = {"type": "string", "maxLength": 262_144}
WRITE = mc.Tools([{"name": "f", "parameters": closed(text=LONG)}], "required", format="hermes")
# A spec, a size, and the start of an output of that size.
JOBS = {
    "items": (SET, 100, lambda n: json.dumps(list(range(n)))[:-1]),
    "keys": (
        mc.JsonSchema({"type": "object"}, key_order="any"),
        100,
        lambda n: json.dumps({f"key{i}": i for i in range(n)})[:-1],
    ),
    "characters": (
        WRITE,
        200,
        lambda n: '<tool_call>\n{"name": "f", "arguments": {"text": "' + "word " * n,
    ),
}


def resident(processes):
    return sum(resident_bytes(process.pid) for process in processes)


def largest_worker(daemon):
    """A busy machine may move the sequence to a new worker, which starts at the same size."""
    return max(resident([worker]) for worker in daemon.workers())


def write(client, grammar, tokens):
    """Asks for every mask, and leaves the sequence open."""
    seq = client.open(grammar, spans=False)
    for start in range(0, len(tokens), 200):
        client.step([seq], drafts=[part := tokens[start : start + 200]]).wait()
        if seq.error is not None:
            break
        seq.accept(part)
    client.step([seq]).wait()
    return seq


@pytest.fixture(scope="module")
def own():
    with Daemon("--workers=1", "--log-level=info") as running:
        yield running


@pytest.mark.parametrize("name", JOBS)
def test_memory_grows_with_the_job_and_is_given_back(own, vocabulary, tokenizer, name):
    spec, size, text = JOBS[name]
    with mc.connect(own.target, vocabulary, state_cache_bytes=0) as client:
        grammar = client.compile(spec)
        write(client, grammar, encode(tokenizer, text(20))).close()
        before = largest_worker(own)
        small = write(client, grammar, encode(tokenizer, text(size)))
        first = largest_worker(own) - before
        small.close()
        large = write(client, grammar, encode(tokenizer, text(10 * size)))
        assert (small.error, large.error) == (None, None)
        grown = largest_worker(own) - before
        # Freed pages are used again, which hides a megabyte or two of the first.
        assert grown < 15 * (first + 2 * MB)
        large.close()
        # Pages that hold anything else stay.
        eventually(lambda: largest_worker(own) - before < max(16 * MB, grown / 3), 20)


def test_the_sequence_that_passes_the_limit_fails_alone(vocabulary, tokenizer):
    with (
        Daemon("--workers=1", "--worker-memory=40M") as daemon,
        mc.connect(daemon.target, vocabulary, state_cache_bytes=0) as client,
    ):
        healthy = [client.open(client.compile(mc.JsonSchema(PERSON))) for _ in range(8)]
        for seq in healthy:
            seq.accept(encode(tokenizer, PERSON_TEXT)[:5])
        expected, hog = allowed(client, healthy[0]), client.open(client.compile(WRITE))
        hog.accept(encode(tokenizer, JOBS["characters"][2](1)[:-1]))
        while hog.error is None:
            assert len(hog.tokens) < 20_000
            hog.accept(encode(tokenizer, " word"))
            client.step([*healthy[:4], hog, *healthy[4:]]).wait()
        assert isinstance(hog.error, mc.GrammarError)
        assert "40 MiB (--worker-memory)" in str(hog.error)
        assert [(allowed(client, seq), seq.error) for seq in healthy] == [(expected, None)] * 8
        assert write(client, client.compile(WRITE), hog.tokens[:100]).error is None
        assert "a worker ended" not in daemon.log()


def test_grammars_take_what_the_cache_counts(vocabulary):
    def use(numbers):
        for n in numbers:
            schema = closed(**{f"key{n}": {"type": "string", "maxLength": 10 + n}})
            with client.open(client.compile(mc.JsonSchema(schema))) as seq:
                client.step([seq]).wait()

    with (
        Daemon("--workers=1", "--cache-bytes=32M", "--log-level=info") as daemon,
        mc.connect(daemon.target, vocabulary, state_cache_bytes=0) as client,
    ):
        use(range(10))
        holders = [psutil.Process(daemon.process.pid), *daemon.workers()]
        before = resident(holders)
        use(range(10, 1200))
        assert 32 / 1.5 < (resident(holders) - before) / MB < 32 * 1.5
