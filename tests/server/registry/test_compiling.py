import pytest
from daemons import Daemon, eventually
from support import PERSON, allowed, sample, slow_grammar

import maskd_client as mc
from maskd_client._wire.proto import maskd_pb2 as pb

CACHE_BYTES = 700_000


def numbered(n):
    return mc.Regex(f"{n} [a-m]{{1,3}} [0-9]")


@pytest.fixture(scope="module")
def small():
    flags = ["--workers=1", "--compilers=2", "--compile-timeout=3", f"--cache-bytes={CACHE_BYTES}"]
    with Daemon(*flags) as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture(scope="module")
def client(small, tokenizer):
    with mc.connect(small.target, tokenizer, state_cache_bytes=0) as connected:
        yield connected


def test_identical_compiles_run_once_for_all_clients(small, client):
    with mc.connect(small.target, client.vocabulary) as other:
        futures = [c.compile_async(mc.JsonSchema(PERSON)) for c in [client, other] * 8]
        [grammar] = {future.result() for future in futures}
    assert client.compile(mc.JsonSchema(PERSON), backend=grammar.backend) == grammar
    assert small.log().count(f'grammar="{grammar.id[:12]}"') == 1


def test_a_slow_compile_holds_up_nothing_and_is_refused_at_the_timeout(client):
    grammar = client.compile(numbered(0))
    future = client.compile_async(slow_grammar(0), backend="xgrammar")
    sample(client, grammar, seed=0)
    client.compile(mc.Regex("another"))
    assert not future.done()
    with pytest.raises(mc.GrammarError, match="--compile-timeout"):
        future.result()
    assert client.compile(mc.Regex("and another"))
    # Compiling it again would take longer than this caller waits.
    with pytest.raises(mc.GrammarError, match="--compile-timeout"):
        client.compile(slow_grammar(0), backend="xgrammar", timeout=2)


def test_the_callers_own_timeout_is_a_typed_error(client):
    with pytest.raises(mc.DeadlineExceeded):
        client.compile(slow_grammar(1), backend="xgrammar", timeout=0.2)


def test_an_evicted_grammar_still_opens_and_one_in_use_stays(small, client):
    evicted, in_use = (client.compile(numbered(n), backend="xgrammar") for n in (1, 2))
    expected = sample(client, evicted, seed=0).tokens
    seq = client.open(in_use)
    before = allowed(client, seq)
    fillers = iter(range(3, 1000))

    def evict():
        client.compile(numbered(next(fillers)), backend="xgrammar")
        return f'evicted grammar="{evicted.id[:12]}"' in small.log()

    eventually(evict)
    assert sample(client, evicted, seed=0, jump=True).tokens == expected
    assert allowed(client, seq.fork()) == before
    assert f'evicted grammar="{in_use.id[:12]}"' not in small.log()


def test_a_grammar_larger_than_the_cache_is_refused(client):
    with pytest.raises(mc.GrammarError, match="--cache-bytes"):
        client.compile(mc.Choice([f"{n:x} {n}" for n in range(3000)]), backend="xgrammar")


def test_only_a_grammar_that_is_too_costly_to_try_in_a_worker_is_compiled_twice(small, client):
    client.compile(numbered(5000))
    assert "could not load" not in small.log()
    name = r"[a-z]{1,64}|[a-z]{1,31}\.[a-z]{1,31}|[a-z]{1,15}(\.[a-z]{1,15}){2,3}"
    long, short = (f"[a-z]([a-z-]{{0,{most}}}[a-z])?" for most in (61, 28))
    address = rf"^({name})@({long}(\.{long}){{1,2}}|{short}(\.{short}){{3,7}})$"
    costly = {"type": "string", "pattern": address, "minLength": 300, "maxLength": 301}
    seq = client.open(client.compile(mc.JsonSchema(costly), backend="llguidance"))
    assert small.log().count("could not load") == 1
    assert {client.vocabulary.tokens[token][:1] for token in allowed(client, seq)} == {b'"'}


@pytest.mark.slow
def test_slow_compiles_of_one_tenant_hold_up_no_new_schema(vocabulary):
    with Daemon("--compilers=2") as daemon, mc.connect(daemon.target, vocabulary) as client:
        slow = [client.compile_async(slow_grammar(10 + n), "xgrammar") for n in range(3)]
        eventually(
            lambda: (
                client._session.dispatcher.connection.stub.Status(
                    pb.StatusRequest()
                ).queued_compiles
            )
        )
        for n in range(3):
            assert client.compile(numbered(n), timeout=60)
        assert not any(future.done() for future in slow)
        for future in slow:
            future.cancel()
