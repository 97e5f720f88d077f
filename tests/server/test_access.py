import os
import stat
import sys

import grpc
import pytest
import trustme
from daemons import Daemon
from support import BYTES, allowed

import maskd_client as mc
from maskd.cli.main import main
from maskd.server.access import Access
from maskd.server.settings import Settings
from maskd_client._wire.proto import maskd_pb2 as pb
from maskd_client._wire.proto.maskd_pb2_grpc import MaskServiceStub

GROUP = 4242 if os.geteuid() == 0 else os.getegid()


def issue(folder, name, authority=None):
    """Writes NAME.crt and NAME.key, and the authority's NAME.ca."""
    authority = authority or trustme.CA()
    leaf = authority.issue_cert("localhost")
    leaf.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
    leaf.private_key_pem.write_to_path(folder / f"{name}.key")
    authority.cert_pem.write_to_path(folder / f"{name}.ca")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    for name in ("server", "client", "stranger"):
        issue(folder, name)
    (folder / "tokens").write_bytes(b"\xef\xbb\xbfold-secret\r\nnew-secret\r\n")
    (folder / "token").write_text("new-secret\n")
    (folder / "wrong").write_text("new-secre\n")
    return folder


def tls_daemon(files, *flags):
    tls = [f"--tls-cert={files}/server.crt", f"--tls-key={files}/server.key"]
    return Daemon("--listen=localhost:0", *tls, *flags, listen=2)


@pytest.fixture(scope="module")
def guarded(files):
    with tls_daemon(
        files, f"--token-file={files}/tokens", f"--group={GROUP}", "--log-level=info"
    ) as running:
        yield running


def works(daemon, **files):
    credentials = mc.Credentials(**files) if files else None
    with mc.connect(daemon.addresses[1], BYTES, timeout=1.5, credentials=credentials) as client:
        return bool(allowed(client, client.open(client.compile(mc.Regex("a")))))


def test_a_token_admits_over_tls_and_the_socket_needs_none(guarded, files, monkeypatch):
    mc.connect(guarded.target, BYTES).close()
    assert works(guarded, ca_file=files / "server.ca", token_file=files / "token")
    monkeypatch.setenv("MASKD_CA_FILE", f"{files}/server.ca")
    monkeypatch.setenv("MASKD_TOKEN_FILE", f"{files}/tokens")
    assert works(guarded)


def test_strangers_stay_out(guarded, files):
    with pytest.raises(mc.DaemonError, match="valid bearer token"):
        works(guarded, ca_file=files / "server.ca", token_file=files / "wrong")
    with pytest.raises(mc.DaemonUnavailable):
        works(guarded)
    with pytest.raises(mc.DaemonUnavailable):
        works(guarded, ca_file=files / "stranger.ca", token_file=files / "token")
    trust = grpc.ssl_channel_credentials((files / "server.ca").read_bytes())
    with grpc.secure_channel(guarded.addresses[1], trust) as channel:
        stub = MaskServiceStub(channel)
        for method in pb.DESCRIPTOR.services_by_name["MaskService"].methods:
            request = getattr(pb, method.input_type.name)()
            with pytest.raises(grpc.RpcError) as refusal:
                list(
                    getattr(stub, method.name)(
                        iter([request]) if method.client_streaming else request
                    )
                )
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_certificates_and_tokens_reload(guarded, files):
    mine = {"ca_file": files / "server.ca", "token_file": files / "token"}
    (files / "server.key").write_text("half written")
    assert works(guarded, **mine)
    (files / "before.ca").write_bytes((files / "server.ca").read_bytes())
    issue(files, "server")
    assert works(guarded, **mine)
    with pytest.raises(mc.DaemonUnavailable):
        works(guarded, **mine | {"ca_file": files / "before.ca"})
    (files / "tokens").write_text("newer-secret")
    with pytest.raises(mc.DaemonError, match="valid bearer token"):
        works(guarded, **mine)


def test_client_certificates(files):
    with tls_daemon(files, f"--tls-client-ca={files}/client.ca") as daemon:
        trust = {"ca_file": files / "server.ca"}
        assert works(daemon, **trust, cert_file=files / "client.crt", key_file=files / "client.key")
        for shown in (
            {},
            {"cert_file": files / "stranger.crt", "key_file": files / "stranger.key"},
        ):
            with pytest.raises(mc.DaemonUnavailable):
                works(daemon, **trust, **shown)


def test_files_belong_to_the_group_and_a_table_in_use_has_no_name(guarded):
    with mc.connect(guarded.target, BYTES) as client:
        [table] = guarded.folder.glob("*.table")
        for path, mode in ((table, 0o640), (guarded.folder / "d.sock", 0o660)):
            assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_gid) == (mode, GROUP)
        allowed(client, client.open(client.compile(mc.Regex("a"))))
        assert not list(guarded.folder.glob("*.table*"))


def test_grammars_and_outputs_stay_out_of_the_log(guarded):
    secret = [BYTES.tokens.index(bytes([byte])) for byte in b"hush"]
    with mc.connect(guarded.target, BYTES) as client:
        for spec in (mc.Regex("hush("), mc.Ebnf("root ::= hush"), mc.JsonSchema({"type": "hush"})):
            with pytest.raises(mc.GrammarError):
                client.compile(spec)
        seq = client.open(client.compile(mc.Ebnf('root ::= "hush"')))
        seq.accept(secret * 2)
        client.step([seq]).wait()
        assert seq.error
    assert "compiled in" in guarded.log()
    assert "hush" not in guarded.log()


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--listen=0.0.0.0:0"], "or --insecure"),
        (
            ["--listen=0.0.0.0:0", "--tls-cert={}/client.crt", "--tls-key={}/client.key"],
            "--token-file",
        ),
        (["--token-file={}/token"], "in clear text"),
        (["--tls-cert={}/client.crt"], "go together"),
        (["--tls-cert={}/client.crt", "--tls-key={}/stranger.key"], "cannot use the TLS"),
        (["--group=no-such-group"], "no group"),
        (["--cuda"], "--cuda: "),
    ],
)
def test_a_daemon_that_would_be_open_or_broken_does_not_start(
    files, capsys, monkeypatch, flags, reason
):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert main(["serve", *(flag.format(files) for flag in flags)]) == 1
    assert reason in capsys.readouterr().err


def test_insecure_lets_the_daemon_leave_loopback():
    assert Access(Settings(insecure=True)).may_leave_loopback
    assert not Access(Settings()).may_leave_loopback
