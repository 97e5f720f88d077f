"""The daemon as a client in another language would see it: generated stubs alone."""

import queue

import grpc
import pytest
from daemons import eventually
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from maskd_client._wire.proto import maskd_pb2 as pb
from maskd_client._wire.proto.maskd_pb2_grpc import MaskServiceStub

A, B, C, STOP = range(4)
UNKNOWN_FIELD = b"\xf8\x07\x01"


@pytest.fixture(scope="module")
def channel(daemon):
    with grpc.insecure_channel(daemon.target) as opened:
        yield opened


@pytest.fixture(scope="module")
def stub(channel):
    return MaskServiceStub(channel)


@pytest.fixture(scope="module")
def tokenizer_id(stub):
    tokenizer = pb.Tokenizer(tokens=[b"a", b"b", b"c", b"$"], special_tokens=[STOP], vocab_size=4)
    return stub.RegisterTokenizer(pb.RegisterTokenizerRequest(tokenizer=tokenizer)).tokenizer_id


@pytest.fixture(scope="module")
def grammar_id(stub, tokenizer_id):
    request = pb.CompileRequest(tokenizer_id=tokenizer_id, grammar=pb.Grammar(regex="[ab]c+"))
    return stub.Compile(request).grammar.id


class Session:
    def __init__(self, stub, tokenizer_id, grammar_id, **start):
        self.requests, self.grammar_id = queue.Queue(), grammar_id
        self.requests.put(pb.SessionRequest(start=pb.Start(tokenizer_id=tokenizer_id, **start)))
        self.responses = stub.Session(iter(self.requests.get, None))
        self.started = next(self.responses).started

    def open(self, sequence, **fields):
        return pb.Open(
            **{"sequence": sequence, "grammar_id": self.grammar_id, "stop_tokens": [STOP]} | fields
        )

    def step(self, edits, release=(), close=(), **fields):
        """`edits` maps each sequence to (keep, append)."""
        step = pb.Step(
            sequences=edits,
            keep=[keep for keep, _ in edits.values()],
            append_counts=[len(append) for _, append in edits.values()],
            append=[token for _, append in edits.values() for token in append],
            **fields,
        )
        self.requests.put(
            pb.SessionRequest(step=step, release_steps=release, close_sequences=close)
        )
        return next(self.responses).reply


@pytest.fixture
def connect(stub, tokenizer_id, grammar_id):
    sessions = []
    yield (
        lambda **start: (
            sessions.append(Session(stub, tokenizer_id, grammar_id, **start)) or sessions[-1]
        )
    )
    for session in sessions:
        session.requests.put(None)
        # A live call that the garbage collector cancels can deadlock inside grpcio.
        session.responses.cancel()


def codes(reply):
    return {f.sequence: pb.FailureCode.Name(f.code)[len("FAILURE_CODE_") :] for f in reply.failures}


def test_health_and_reflection(channel):
    health = health_pb2_grpc.HealthStub(channel)
    for service in ("", "maskd.v1.MaskService"):
        request = health_pb2.HealthCheckRequest(service=service)
        eventually(
            lambda r=request: health.Check(r).status == health_pb2.HealthCheckResponse.SERVING
        )
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "maskd.v1.MaskService" in database.get_services()
    assert database.FindFileContainingSymbol("maskd.v1.Step").name == "maskd/v1/maskd.proto"


def test_the_handshake_agrees_on_capabilities_and_refuses_a_newer_protocol(stub):
    request = pb.HandshakeRequest(protocol_version=1, capabilities=["shared_memory", "telepathy"])
    assert stub.Handshake(request).capabilities == ["shared_memory"]
    with pytest.raises(grpc.RpcError, match="speaks protocol 3"):
        stub.Handshake(pb.HandshakeRequest(protocol_version=3))


def test_an_unknown_option_is_refused(stub, tokenizer_id):
    request = pb.CompileRequest(tokenizer_id=tokenizer_id, grammar=pb.Grammar(regex="a"))
    request.grammar.MergeFromString(UNKNOWN_FIELD)
    with pytest.raises(grpc.RpcError, match="does not know"):
        stub.Compile(request)


def test_an_unknown_tokenizer_is_not_found(stub):
    with pytest.raises(grpc.RpcError) as caught:
        stub.Compile(pb.CompileRequest(tokenizer_id="none", grammar=pb.Grammar(regex="a")))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_a_mask_is_sent_once_and_then_named_by_row(connect):
    session = connect()
    first = session.step({1: (0, []), 2: (0, [])}, opens=[session.open(1), session.open(2)]).masks
    assert list(first.positions) == [0, 0]
    assert [(write.row, write.mask) for write in first.writes] == [(0, b"\x03\0\0\0")]
    second = session.step({1: (0, []), 2: (0, [A, C])}, id=1).masks
    assert list(second.positions) == [0, 1]
    assert [(write.row, write.mask) for write in second.writes] == [(1, b"\x0c\0\0\0")]


def test_a_row_is_reused_only_after_its_step_is_released(connect):
    session = connect(table_rows=1)
    session.step({1: (0, [])}, id=1, opens=[session.open(1)])
    pinned = session.step({1: (0, [A])}, id=2).masks
    assert (list(pinned.positions), list(pinned.overflow)) == ([1], [b"\x04\0\0\0"])
    freed = session.step({1: (1, [])}, id=3, release=[1]).masks
    assert (list(freed.positions), freed.writes[0].mask) == ([0], b"\x04\0\0\0")


def test_the_shared_file_has_the_layout_that_the_protocol_gives(connect):
    session = connect(shared_memory=True, table_rows=2)
    with open(session.started.table_path, "rb") as file:
        [write] = session.step({1: (0, [])}, opens=[session.open(1)]).masks.writes
        data = file.read()
    words = [int.from_bytes(data[at : at + 8], "little") for at in (0, 8, 16)]
    assert words == [session.started.table_epoch, write.version, 0]
    assert (write.mask, data[64:68]) == (b"", b"\x03\0\0\0")


def test_a_jumping_step_has_two_replies(connect):
    session = connect()
    first = session.step({1: (0, [])}, opens=[session.open(1)], jump=True)
    second = next(session.responses).reply
    assert [(r.HasField("spans"), r.HasField("masks")) for r in (first, second)] == [
        (True, False),
        (False, True),
    ]


def test_drafts_without_parents_are_chains(connect):
    session = connect()
    masks = session.step(
        {1: (0, [])}, opens=[session.open(1)], draft_counts=[4], draft_tokens=[A, C, A, C]
    ).masks
    assert (list(masks.valid), list(masks.positions)) == ([2], [0, 1, 2, -1, -1])


def test_the_daemon_checks_budgets_and_markers_itself(connect):
    session, source = connect(), pb.Grammar(regex="abc", steerable=True)
    opens = [session.open(1, max_tokens=9), session.open(2, reasoning=pb.Reasoning(budget=1))]
    opens.append(session.open(3, reasoning=pb.Reasoning(token=STOP)))
    opens += [
        pb.Open(sequence=n, source=source, stop_tokens=[STOP], max_tokens=n - 1) for n in (4, 5)
    ]
    reply = session.step(dict.fromkeys(range(1, 6), (0, [])), opens=opens)
    assert codes(reply) == dict.fromkeys((1, 2, 3), "INVALID_EDIT") | {4: "GRAMMAR"}


def test_each_bad_sequence_fails_alone(connect):
    session = connect()
    opens = [session.open(n) for n in (1, 3, 4, 5)]
    opens += [session.open(6, grammar_id="none"), session.open(7, stop_tokens=[9])]
    opens.append(pb.Open(sequence=8, source=pb.Grammar(regex="("), stop_tokens=[STOP]))
    edits = {1: (0, [A]), 2: (0, []), 3: (0, [C]), 4: (0, [99]), 5: (3, [])}
    reply = session.step(edits | dict.fromkeys((6, 7, 8), (0, [])), opens=opens)
    assert codes(reply) == {
        2: "UNKNOWN_SEQUENCE",
        3: "TOKEN_REJECTED",
        4: "TOKEN_REJECTED",
        5: "INVALID_EDIT",
        6: "UNKNOWN_GRAMMAR",
        7: "INVALID_EDIT",
        8: "GRAMMAR",
    }
    assert list(reply.masks.positions) == [0] + [-1] * 7
    assert codes(session.step({1: (1, [C]), 3: (0, [])}, close=[1])) == {3: "UNKNOWN_SEQUENCE"}
    assert codes(session.step({1: (2, [])})) == {1: "UNKNOWN_SEQUENCE"}


def test_a_session_cannot_reach_the_sequences_of_another(connect):
    mine, theirs = connect(), connect()
    theirs.step({1: (0, [A])}, opens=[theirs.open(1)])
    assert codes(mine.step({1: (1, [])}, close=[1])) == {1: "UNKNOWN_SEQUENCE"}
    assert codes(theirs.step({1: (1, [C])})) == {}


@pytest.mark.parametrize(
    "step",
    [
        pb.Step(sequences=[1]),
        pb.Step(sequences=[1, 1], keep=[0, 0], append_counts=[0, 0]),
        pb.Step(sequences=[1], keep=[0], append_counts=[2], append=[1]),
        pb.Step(sequences=[1], keep=[0], append_counts=[0], draft_counts=[0], jump=True),
        pb.Step(opens=[pb.Open(sequence=1)]),
        pb.Step.FromString(UNKNOWN_FIELD),
    ],
)
def test_a_malformed_step_ends_only_its_own_stream(connect, step):
    session, other = connect(), connect()
    session.requests.put(pb.SessionRequest(step=step))
    with pytest.raises(grpc.RpcError) as caught:
        next(session.responses)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert codes(other.step({1: (0, [])}, opens=[other.open(1)])) == {}


def test_half_closing_still_answers_the_last_step(connect):
    session = connect()
    step = pb.Step(sequences=[1], keep=[0], append_counts=[0], opens=[session.open(1)])
    session.requests.put(pb.SessionRequest(step=step))
    session.requests.put(None)
    assert [list(response.reply.masks.positions) for response in session.responses] == [[0]]
