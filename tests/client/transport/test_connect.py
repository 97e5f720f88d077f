import os
import re
import socket
import stat

import pytest
from daemons import eventually
from support import NON_ASCII, sample

import maskd_client as mc
from maskd_client._api import client as api
from maskd_client._masks import table as mask_table
from maskd_client._transport import links
from maskd_client._wire.proto import maskd_pb2 as pb


def test_no_daemon_is_a_typed_error_that_says_what_to_do(tmp_path, vocabulary):
    with pytest.raises(mc.DaemonUnavailable, match=r"no daemon answered.*maskd serve"):
        mc.connect(f"unix:{tmp_path}/none.sock", vocabulary, timeout=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transport": "pigeon"}, "transport"),
        ({"stop_tokens": [10**6]}, "out of range"),
        ({"stop_tokens": []}, "no stop token"),
        ({"vocab_size": 0}, "vocab_size"),
        ({"vocab_size": 10**9}, "vocab_size"),
        ({"step_timeout": 0}, "positive"),
        ({"tokenizer": "gpt2"}, "not str"),
        ({"tokenizer": mc.Vocabulary([b"a", b"b"], [1], [], "{}")}, "bad tokenizer"),
    ],
)
def test_bad_arguments_are_named(daemon, vocabulary, options, message):
    with pytest.raises(mc.UsageError, match=message):
        mc.connect(daemon.target, **{"tokenizer": vocabulary} | options)


def test_tcp_gives_the_same_tokens(daemon, client, vocabulary):
    grammar = client.compile(mc.JsonSchema(NON_ASCII))
    with mc.connect(daemon.addresses[1], vocabulary, transport="inline") as remote:
        assert (client.transport, remote.transport) == ("shared_memory", "inline")
        assert sample(remote, grammar, 1).tokens == sample(client, grammar, 1).tokens


def test_a_tokenizer_is_uploaded_once(daemon, client, vocabulary, monkeypatch):
    real = api.describe
    # The daemon would refuse this one, were it sent.
    empty = pb.Tokenizer(vocab_size=client.vocab_size)
    monkeypatch.setattr(api, "describe", lambda *a: real(*a)._replace(message=empty))
    with mc.connect(daemon.target, vocabulary) as other:
        assert other.compile(mc.Json()).exact


def test_a_table_out_of_reach_means_inline_or_an_error(daemon, vocabulary, person, monkeypatch):
    # As on another machine, where the path names some other file.
    real = mask_table._map
    monkeypatch.setattr(mask_table, "_map", lambda path, epoch: real(path, epoch ^ 1))
    with pytest.raises(mc.DaemonError, match="is not the daemon's mask table"):
        mc.connect(daemon.target, vocabulary, transport="shared_memory")
    with mc.connect(daemon.target, vocabulary) as client:
        assert client.transport == "inline"
        assert client.step([client.open(person)], jump=True).bitmask().any()


def test_shared_memory_works_without_the_local_socket(daemon, client, vocabulary, monkeypatch):
    def refuse(*_):
        raise PermissionError

    assert isinstance(client._session.dispatcher.connection.link, links.SocketLink)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    grammar = client.compile(mc.JsonSchema(NON_ASCII))
    with mc.connect(daemon.target, vocabulary, transport="shared_memory") as other:
        assert sample(other, grammar, 1).tokens == sample(client, grammar, 1).tokens


def test_a_table_is_private_and_ends_with_its_connection(daemon, client, vocabulary):
    before = set(daemon.folder.glob("*.table"))
    with mc.connect(daemon.target, vocabulary, table_rows=10):
        [table] = set(daemon.folder.glob("*.table")) - before
        assert stat.S_IMODE(os.stat(table).st_mode) == 0o600
        assert os.stat(table).st_size == 128 + 10 * 6144
    eventually(lambda: not list(daemon.folder.glob(f"{table.name}*")))


@pytest.mark.parametrize("transport", ["shared_memory", "inline"])
def test_closes_are_sent_when_no_step_follows(daemon, vocabulary, person, transport):
    with mc.connect(daemon.target, vocabulary, transport=transport) as client:
        seqs = [client.open(person) for _ in range(13)]
        client.step(seqs).wait()
        seqs[0].close()
        del seqs[1]
        eventually(lambda: not client._session.dispatcher._closes)
        # A round trip on another call lets the daemon read the closes before the hang-up.
        client.compile(mc.Json())
        seen = len(daemon.log())
    eventually(lambda: re.search("ended with 11 sequences open", daemon.log()[seen:]))


def test_a_closed_client_refuses_work(daemon, vocabulary, person):
    client = mc.connect(daemon.target, vocabulary)
    seq = client.open(person)
    step = client.step([seq])
    client.close()
    step.wait()
    assert isinstance(seq.error, mc.UsageError)
    with pytest.raises(mc.UsageError, match="closed"):
        client.compile(mc.Json())


def test_a_grammar_belongs_to_its_tokenizer(daemon, sentencepiece, person):
    with mc.connect(daemon.target, sentencepiece) as other, pytest.raises(mc.UsageError):
        other.open(person)
