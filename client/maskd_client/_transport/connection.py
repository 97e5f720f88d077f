"""Setting a connection up: the channel, the handshake, the tokenizer and the transport."""

from __future__ import annotations

import contextlib
import logging
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import grpc

from maskd_client import _errors
from maskd_client._errors import DaemonError, UsageError
from maskd_client._masks.table import Table
from maskd_client._transport.credentials import Credentials, for_call, for_channel
from maskd_client._transport.links import GrpcLink, Link, SocketLink
from maskd_client._transport.targets import Address
from maskd_client._version import PROTOCOL_VERSION, __version__
from maskd_client._wire.layout import CUDA_IPC, INLINE, SHARED_MEMORY
from maskd_client._wire.proto import maskd_pb2 as pb
from maskd_client._wire.proto import maskd_pb2_grpc

if TYPE_CHECKING:
    from maskd_client._masks.device.exported import ExportedTable

logger = logging.getLogger("maskd_client")

# A daemon that has just started may still be importing its grammar libraries.
_REGISTER_TIMEOUT = 120.0
_CUDA_CLOSE_TIMEOUT = 2.0
_MAX_PING_TIMEOUT = 5.0
_HEALTH = "/grpc.health.v1.Health/Check"
# A serialized HealthCheckResponse with status SERVING, to avoid depending on
# grpcio-health-checking.
_SERVING = b"\x08\x01"
_CHANNEL_OPTIONS: dict[str, int | str] = {
    "grpc.max_send_message_length": -1,
    "grpc.max_receive_message_length": -1,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.enable_http_proxy": 0,
    # gRPC never retries a step, but with retries on it would spend CPU time preparing to.
    "grpc.enable_retries": 0,
}


def _current_gpu() -> int | None:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda.current_device() if cuda is not None and cuda.is_initialized() else None


@dataclass(frozen=True)
class Options:
    """The arguments of `connect`, checked."""

    timeout: float
    step_timeout: float
    recovery_timeout: float
    transport: str
    cuda_ipc: bool
    table_rows: int | None
    state_cache_bytes: int
    credentials: Credentials | None
    # Read at `connect`, since a reconnection runs on a thread whose current GPU is the first.
    gpu_index: int | None = field(default_factory=_current_gpu)


class Tokenizer(NamedTuple):
    message: pb.Tokenizer
    id: str


class Connection:
    """A session with one daemon, over the best transport that works."""

    def __init__(
        self,
        address: Address,
        tokenizer: Tokenizer,
        options: Options,
        on_answer: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        """Raises MaskdError, at once if nothing listens there."""
        self.address, self.target = address, address.dial
        self._options, self._on_end = options, on_end
        self._width = tokenizer.message.vocab_size
        self._credentials = options.credentials if address.host else None
        self._ping_timeout = 1 + min(options.step_timeout, _MAX_PING_TIMEOUT)
        self._channel = open_channel(address, self._credentials)
        self._health: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(
            _HEALTH
        )
        self.stub = maskd_pb2_grpc.MaskServiceStub(self._channel)
        try:
            self.daemon = self._handshake()
            on_answer()
            self.tokenizer_id = self._register(tokenizer)
            self._start = pb.Start(
                tokenizer_id=self.tokenizer_id,
                table_rows=options.table_rows,
                step_timeout_ms=math.ceil(options.step_timeout * 1000),
            )
            self._session, self.table = self._best_session()
        except BaseException:
            self._channel.close()
            raise
        self.link = self._cheapest_link()
        logger.debug("connected to maskd %s at %s", self.daemon.daemon_version, self.target)

    def metadata(self) -> tuple[tuple[str, str], ...]:
        return for_call(self._credentials)

    def ping(self) -> bool:
        """False if the daemon is draining. Raises MaskdError if it is gone or frozen."""
        if self._session.ended is not None:
            raise self._session.ended
        return self._check_health()

    def close(self, wait: bool) -> None:
        """With `wait`, lets the daemon close its CUDA IPC handle first. A frozen one cannot."""
        if wait and self.table.exported is not None:
            _end_cuda_session(self._session, self.table.exported)
        self.link.close()
        self.table.close()
        self._channel.close()

    def _handshake(self) -> pb.HandshakeResponse:
        request = pb.HandshakeRequest(
            protocol_version=PROTOCOL_VERSION,
            client_version=__version__,
            capabilities=[CUDA_IPC],
        )
        timeout = min(self._options.timeout, self._ping_timeout)
        try:
            return self.stub.Handshake(request, timeout=timeout, metadata=self.metadata())
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                raise DaemonError(
                    f"the daemon at {self.target} is too old for maskd_client {__version__}; "
                    f"upgrade the daemon first ({error.details()})"
                ) from None
            raise _errors.from_rpc(error, self.target) from None

    def _check_health(self) -> bool:
        try:
            return bool(self._health(b"", timeout=self._ping_timeout) == _SERVING)
        except grpc.RpcError as error:
            raise _errors.from_rpc(error, self.target) from None
        except ValueError:
            raise UsageError("the connection is closed") from None

    def _register(self, tokenizer: Tokenizer) -> str:
        """Uploads the tokenizer only if the daemon lacks it."""
        try:
            try:
                return self._call_register(pb.RegisterTokenizerRequest(tokenizer_id=tokenizer.id))
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.NOT_FOUND:
                    raise
            return self._call_register(pb.RegisterTokenizerRequest(tokenizer=tokenizer.message))
        except grpc.RpcError as error:
            raise _errors.from_rpc(error, self.target) from None

    def _call_register(self, request: pb.RegisterTokenizerRequest) -> str:
        method = self.stub.RegisterTokenizer
        call = method.future(request, timeout=_REGISTER_TIMEOUT, metadata=self.metadata())
        while True:
            try:
                return call.result(timeout=1).tokenizer_id
            except grpc.FutureTimeoutError:
                self._check_health()

    def _best_session(self) -> tuple[GrpcLink, Table]:
        session = None
        if self._options.transport != INLINE:
            try:
                session, table = self._shared_memory_session()
            except OSError as error:
                self._fall_back_from(SHARED_MEMORY, "shared memory", error)
        if session is None:
            self._start.shared_memory = False
            session = self._begin_session()
            table = Table(session.started, self._width)
        if self._options.cuda_ipc:
            try:
                better = self._cuda_ipc_session(session.started.table_rows)
            except OSError as error:
                self._fall_back_from(CUDA_IPC, "CUDA IPC", error)
            else:
                session.close()
                table.close()
                return better
        return session, table

    def _shared_memory_session(self) -> tuple[GrpcLink, Table]:
        self._start.shared_memory = True
        with contextlib.ExitStack() as undo:
            session = self._begin_session()
            undo.callback(session.close)
            if not session.started.table_path:
                raise OSError("the daemon could not create its table; see its log")
            table = Table(session.started, self._width)
            undo.pop_all()
        return session, table

    def _cuda_ipc_session(self, table_rows: int) -> tuple[GrpcLink, Table]:
        if CUDA_IPC not in self.daemon.capabilities:
            raise OSError("the daemon was started without --cuda")
        try:
            from maskd_client._masks.device.exported import ExportedTable
        except ImportError as error:
            raise OSError(f"it needs torch: {error}") from None
        exported = ExportedTable(table_rows, self._width, self._options.gpu_index)
        self._start.cuda_table.CopyFrom(exported.offer)
        with contextlib.ExitStack() as undo:
            session = self._begin_session()
            undo.callback(_end_cuda_session, session, exported)
            exported.probe(session.started)
            table = Table(session.started, self._width, exported)
            undo.pop_all()
        return session, table

    def _fall_back_from(self, transport: str, name: str, error: OSError) -> None:
        if isinstance(error, DaemonError):
            raise error
        message = f"{name} does not work with the daemon at {self.target}: {error}"
        if self._options.transport == transport:
            raise DaemonError(message) from None
        logger.info("%s", message)

    def _begin_session(self) -> GrpcLink:
        call = partial(self.stub.Session, metadata=self.metadata())
        return GrpcLink(call, self.target, self._start, self._options.timeout, self._on_end)

    def _cheapest_link(self) -> Link:
        if self._session.started.table_path:
            try:
                return SocketLink(self._session, self.target)
            except OSError as error:
                logger.info(
                    "steps travel over gRPC, since the local socket does not work: %s", error
                )
        return self._session


def open_channel(address: Address, credentials: Credentials | None) -> grpc.Channel:
    options = list(_CHANNEL_OPTIONS.items())
    if credentials is None:
        return grpc.insecure_channel(address.dial, options)
    # The client dials an IP address, but the certificate must be checked against the host name.
    options.append(("grpc.ssl_target_name_override", address.host))
    return grpc.secure_channel(address.dial, for_channel(credentials), options)


def _end_cuda_session(session: GrpcLink, exported: ExportedTable) -> None:
    if session.finish(_CUDA_CLOSE_TIMEOUT):
        exported.closed_by_daemon()
    session.close()
