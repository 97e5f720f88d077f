"""Setting a connection up: the channel, the handshake, the tokenizer and the transport."""

from __future__ import annotations

import hashlib
import logging
from typing import TYPE_CHECKING

import grpc

from maskd_client import _errors
from maskd_client._errors import DaemonError, DaemonUnavailable, UsageError
from maskd_client._links import GrpcLink, Link, SocketLink
from maskd_client._proto import maskd_pb2 as pb
from maskd_client._stream import Stream
from maskd_client._table import Table
from maskd_client._version import PROTOCOL_VERSION, __version__
from maskd_client._vocabulary import Vocabulary

if TYPE_CHECKING:
    from maskd_client._proto.maskd_pb2_grpc import MaskServiceStub

log = logging.getLogger("maskd_client")

SHARED_MEMORY = "shared_memory"

# A daemon that has just started is still importing its grammar libraries.
_REGISTER_TIMEOUT = 120.0


def open_channel(target: str) -> grpc.Channel:
    options = {
        "grpc.max_send_message_length": -1,
        "grpc.max_receive_message_length": -1,
        # Notice a starting daemon promptly; the default backs off for seconds.
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 500,
        "grpc.use_local_subchannel_pool": 1,
        "grpc.enable_http_proxy": 0,
        # A step is never retried by gRPC, and being ready to costs CPU time.
        "grpc.enable_retries": 0,
    }
    return grpc.insecure_channel(target, options=list(options.items()))


def handshake(stub: MaskServiceStub, target: str, timeout: float) -> pb.HandshakeResponse:
    request = pb.HandshakeRequest(
        protocol_version=PROTOCOL_VERSION, client_version=__version__, capabilities=[SHARED_MEMORY]
    )
    try:
        return stub.Handshake(request, timeout=timeout, wait_for_ready=True)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            raise DaemonUnavailable(
                f"no daemon answered at {target} within {timeout:g} s; "
                f"start one with `maskd serve --listen {target}`"
            ) from None
        raise _errors.from_rpc(error, target) from None


def register(stub: MaskServiceStub, target: str, vocabulary: Vocabulary, width: int) -> str:
    """Returns the tokenizer's id. Uploads it only if the daemon lacks it."""
    try:
        tokenizer = pb.Tokenizer(
            tokens=vocabulary.tokens[:width],
            special_tokens=sorted(t for t in vocabulary.special_tokens if t < width),
            vocab_size=width,
            tokenizer_json=vocabulary.tokenizer_json or "",
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"bad vocabulary: {error}") from error
    digest = hashlib.sha256(tokenizer.SerializeToString(deterministic=True)).hexdigest()
    try:
        try:
            request = pb.RegisterTokenizerRequest(tokenizer_id=digest)
            return stub.RegisterTokenizer(request, timeout=_REGISTER_TIMEOUT).tokenizer_id
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.NOT_FOUND:
                raise
        request = pb.RegisterTokenizerRequest(tokenizer=tokenizer)
        return stub.RegisterTokenizer(request, timeout=_REGISTER_TIMEOUT).tokenizer_id
    except grpc.RpcError as error:
        raise _errors.from_rpc(error, target) from None


def open_stream(
    stub: MaskServiceStub, target: str, start: pb.Start, width: int, timeout: float, transport: str
) -> Stream:
    """Tries shared memory if `start` asks for it, and falls back to inline under "auto"."""
    step_timeout = start.step_timeout_ms / 1000
    reason = "the daemon does not offer it"
    if start.shared_memory:
        session = GrpcLink(stub, target, start, timeout)
        try:
            if not session.started.table_path:
                raise OSError("the daemon could not create its table; see its log")
            table = Table(session.started, width)
        except OSError as error:
            session.close()
            reason = str(error)
        else:
            return Stream(_cheapest_link(session, target), table, width, step_timeout)
    if transport == SHARED_MEMORY:
        raise DaemonError(f"shared memory does not work with the daemon at {target}: {reason}")
    if transport == "auto":
        log.info("masks travel inline, since shared memory does not work: %s", reason)
    start.shared_memory = False
    session = GrpcLink(stub, target, start, timeout)
    return Stream(session, Table(session.started, width), width, step_timeout)


def _cheapest_link(session: GrpcLink, target: str) -> Link:
    try:
        return SocketLink(session, target)
    except OSError as error:
        log.info("steps travel over gRPC, since the local socket does not work: %s", error)
        return session
