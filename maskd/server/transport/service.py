"""The gRPC service: one method for each call of the protocol."""

import asyncio
import contextlib
import heapq
import logging
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc

from maskd.grammar.spec import Refused, Spec
from maskd.server import metrics, senders, tracing, wire
from maskd.server.access import Access
from maskd.server.masks.delivery import MaskDelivery
from maskd.server.processes.child import BadTokenizer, ChildLost, Stuck
from maskd.server.processes.tokenizer_processes import TokenizerProcesses
from maskd.server.processes.worker_handle import GrammarUse
from maskd.server.registry.grammars import GrammarCache, hash_of
from maskd.server.registry.tokenizers import Tokenizers, UnknownTokenizer
from maskd.server.settings import Settings
from maskd.server.step.session import Session, Unavailable
from maskd.server.transport import states
from maskd.server.transport.local_socket import LocalSocket
from maskd.server.transport.outlet import Outlet
from maskd_client._version import PROTOCOL_VERSION, __version__
from maskd_client._wire.layout import CUDA_IPC, MAX_NAME_CHARS, SHARED_MEMORY
from maskd_client._wire.proto import maskd_pb2 as pb

logger = logging.getLogger(__name__)

# Every daemon has these. A client of protocol 1 uses only what the handshake confirms.
_CAPABILITIES = [SHARED_MEMORY, "states", "key_order", "tool_formats", "substring", "fair_steps"]

SERVICE = pb.DESCRIPTOR.services_by_name["MaskService"]

Context = grpc.aio.ServicerContext[Any, Any]

# A status message travels in a header, whose size gRPC limits.
_MAX_STATUS_CHARS = 600
_MIN_UNREAD_BYTES = 16 << 20
_COSTLIEST = 10
# The most that a compile request may hold besides its grammar.
_MAX_ENVELOPE_BYTES = 64 << 10


class _ProtocolMismatch(Exception):
    pass


class _Unauthenticated(Exception):
    pass


_STATUS: dict[type[Exception], grpc.StatusCode] = {
    wire.Malformed: grpc.StatusCode.INVALID_ARGUMENT,
    BadTokenizer: grpc.StatusCode.INVALID_ARGUMENT,
    wire.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    UnknownTokenizer: grpc.StatusCode.NOT_FOUND,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
    Stuck: grpc.StatusCode.UNAVAILABLE,
    ChildLost: grpc.StatusCode.INTERNAL,
    _ProtocolMismatch: grpc.StatusCode.FAILED_PRECONDITION,
    _Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
}


class MaskService:
    def __init__(self, settings: Settings, access: Access) -> None:
        self.started, self.draining = time.monotonic(), False
        self.sessions: dict[Session, Outlet] = {}
        self.cache = GrammarCache(settings)
        self.tokenizers = Tokenizers(settings, self.cache)
        self.settings, self._access = settings, access

    @property
    def busy(self) -> bool:
        return self.cache.compiling or any(session.busy for session in self.sessions)

    @property
    def is_stuck(self) -> bool:
        return any(processes.is_stuck for processes in self.tokenizers.by_id.values())

    def end_stuck_sessions(self) -> None:
        """Their clients then replay their steps elsewhere, and do not wait for them to expire."""
        for session, outlet in self.sessions.items():
            if session.processes.cannot_step:
                outlet.end(Stuck())

    def end_sessions(self) -> None:
        for outlet in self.sessions.values():
            outlet.end(Unavailable("it is shutting down"))

    def status(self, costliest: bool = False) -> pb.StatusResponse:
        """Also runs on the metrics thread, so it changes nothing and iterates only over copies."""
        now, cache = time.monotonic(), self.cache
        tokenizers, sessions = list(self.tokenizers.by_id.values()), list(self.sessions)
        status = pb.StatusResponse(
            version=__version__,
            uptime_seconds=now - self.started,
            draining=self.draining,
            connections=len(sessions),
            open_sequences=sum(len(session.sequences.held) for session in sessions),
            tokenizers=len(tokenizers),
            workers=sum(len(processes.workers) for processes in tokenizers),
            queued_compiles=sum(processes.compilers.queued for processes in tokenizers),
            grammars=len(cache.entries),
            cache_bytes=cache.size,
            cache_limit_bytes=self.settings.cache_bytes,
        )
        for use, record in cache.quarantine.current().items():
            status.quarantined.add(
                id=use.grammar_id, seconds_left=record.until - now, tenant=use.tenant
            )
        aside = {use.grammar_id for processes in tokenizers for use in list(processes.aside)}
        entries = list(cache.entries.values()) if costliest else []
        for entry in heapq.nlargest(
            _COSTLIEST, entries, key=lambda e: e.compile_seconds + e.step_seconds
        ):
            status.costliest.add(
                id=entry.id,
                backend=entry.compiled.backend,
                bytes=entry.size,
                compile_seconds=entry.compile_seconds,
                step_seconds=entry.step_seconds,
                set_aside=entry.id in aside,
            )
        if costliest:
            held = (each for session in sessions for each in session.sequences.held.values())
            senders.describe(status, (each.sender for each in held))
        return status

    def handler(self) -> grpc.GenericRpcHandler:
        """Requests arrive as bytes, so that an unauthenticated caller's are never parsed."""
        handlers = {}
        for method in SERVICE.methods:
            streams = method.client_streaming
            make: Any = (
                grpc.stream_stream_rpc_method_handler
                if streams
                else grpc.unary_unary_rpc_method_handler
            )
            serialize = getattr(pb, method.output_type.name).SerializeToString
            handlers[method.name] = make(getattr(self, method.name), response_serializer=serialize)
        return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)

    async def Handshake(self, data: bytes, context: Context) -> pb.HandshakeResponse:
        async with self._call(context):
            request = wire.parse(pb.HandshakeRequest, data, allow_unknown=True)
            if not 1 <= request.protocol_version <= PROTOCOL_VERSION:
                raise _ProtocolMismatch(
                    f"the client speaks protocol {request.protocol_version}, "
                    f"and maskd {__version__} speaks 1 to {PROTOCOL_VERSION}"
                )
            if self.draining:
                raise Unavailable("it is draining")
            if self.is_stuck:
                raise Stuck
        logger.info("a client of version %.40r connected", request.client_version)
        offered = _CAPABILITIES + [CUDA_IPC] * self.settings.cuda
        shared = [name for name in offered if name in request.capabilities]
        return pb.HandshakeResponse(
            daemon_version=__version__,
            capabilities=shared,
            max_grammar_bytes=self.settings.max_grammar_bytes,
        )

    async def RegisterTokenizer(
        self, data: bytes, context: Context
    ) -> pb.RegisterTokenizerResponse:
        async with self._call(context):
            request = wire.parse(pb.RegisterTokenizerRequest, data)
            if request.HasField("tokenizer"):
                tokenizer_id = await self.tokenizers.register(request.tokenizer)
            else:
                tokenizer_id = self.tokenizers.get(request.tokenizer_id).tokenizer_id
            return pb.RegisterTokenizerResponse(tokenizer_id=tokenizer_id)

    async def Compile(self, data: bytes, context: Context) -> pb.CompileResponse:
        async with self._call(context):
            request, began = pb.CompileRequest(), time.monotonic()
            grammar_id = backend = cause = ""
            try:
                # Refuse an oversized grammar before parsing, which would copy it twice more.
                if len(data) > self.settings.max_grammar_bytes + _MAX_ENVELOPE_BYTES:
                    wire.check_size(len(data), self.settings)
                request = wire.parse(pb.CompileRequest, data)
                processes = self.tokenizers.get(request.tokenizer_id)
                spec = wire.read_spec(request.grammar, self.settings)
                try:
                    grammar = await self._compile(processes, spec, request.tenant[:MAX_NAME_CHARS])
                except Refused:
                    grammar_id = hash_of(processes, spec)
                    raise
                grammar_id, backend = grammar.id, grammar.backend
                senders.compiled(senders.of(request), grammar_id)
                return pb.CompileResponse(grammar=grammar)
            except Refused as refused:
                cause = senders.refused(senders.of(request), grammar_id, refused.problem)
                return pb.CompileResponse(refusal=wire.write_problem(refused.problem))
            finally:
                about = senders.of(request).about(grammar_id, cause)
                tracing.record("maskd.compile", began, about | {"backend": backend})

    async def _compile(
        self, processes: TokenizerProcesses, spec: Spec, tenant: str
    ) -> pb.CompiledGrammar:
        async with self.cache.get(processes, spec, tenant) as entry:
            if refusal := self.cache.quarantine.refusal(GrammarUse(entry.id, tenant)):
                raise Refused(refusal, "quarantine")
            grammar = pb.CompiledGrammar(id=entry.id, backend=entry.compiled.backend)
            grammar.min_tokens = entry.compiled.min_tokens
            grammar.unenforced.extend(map(wire.write_problem, entry.compiled.unenforced))
            return grammar

    async def Derive(self, data: bytes, context: Context) -> pb.DeriveResponse:
        async with self._call(context):
            request = wire.parse(pb.DeriveRequest, data)
            processes = self.tokenizers.get(request.tokenizer_id)
            return await states.derive(request, processes, self.cache, self.settings)

    async def Status(self, data: bytes, context: Context) -> pb.StatusResponse:
        async with self._call(context):
            wire.parse(pb.StatusRequest, data)
            return self.status(costliest=True)

    async def Session(self, requests: AsyncIterator[bytes], context: Context) -> None:
        async with self._call(context):
            first = wire.parse(pb.SessionRequest, await anext(aiter(requests), b""))
            if not first.HasField("start"):
                raise wire.Malformed("a session begins with start")
            processes, limit = (
                self.tokenizers.get(first.start.tokenizer_id),
                self.settings.max_connections,
            )
            if len(self.sessions) >= limit:
                raise wire.Overloaded(f"it has {limit} connections (--max-connections)")
            await self._run_session(first.start, processes, requests, context)

    async def _run_session(
        self,
        start: pb.Start,
        processes: TokenizerProcesses,
        requests: AsyncIterator[bytes],
        context: Context,
    ) -> None:
        # Send the metadata now. If the first write sent it, gRPC would fail an abort that raced
        # with that write.
        await context.send_initial_metadata(())
        max_unread = max(_MIN_UNREAD_BYTES, 2 * self.settings.table_bytes)
        outlet = Outlet(max_unread)
        delivery = MaskDelivery(start, processes.vocab.width, self.settings, self._access)
        session = Session(start, processes, self.cache, self.settings, delivery, outlet.put)
        local = LocalSocket(session, outlet.end, max_unread, wire.max_bytes(self.settings))
        if delivery.started.table_path:
            try:
                delivery.started.socket_path = local.listen(
                    delivery.started.table_path, self._access
                )
            except OSError as error:
                logger.warning("could not create a socket beside the mask table: %s", error)

        async def read() -> None:
            try:
                if start.HasField("cuda_table"):
                    await delivery.open_on_gpu(start.cuda_table)
                outlet.put(pb.SessionResponse(started=delivery.started))
                async for request in requests:
                    session.handle(request)
                session.when_idle(lambda: outlet.put(None))
            except Exception as error:
                outlet.end(error)

        async def write() -> None:
            # A write to a client that has gone fails; one to a client that does not read blocks.
            with contextlib.suppress(Exception):
                while (response := await outlet.get()) is not None:
                    await context.write(response)
            outlet.end(None)

        tasks = asyncio.create_task(read()), asyncio.create_task(write())
        self.sessions[session] = outlet
        try:
            if cause := await outlet.ended:
                raise cause
        finally:
            del self.sessions[session]
            for task in tasks:
                task.cancel()
            local.close()
            session.close()

    @contextlib.asynccontextmanager
    async def _call(self, context: Context) -> AsyncIterator[None]:
        """Checks the caller, and turns errors into statuses."""
        try:
            if not self._access.admits(context.peer(), context.invocation_metadata() or ()):
                raise _Unauthenticated("it needs a valid bearer token")
            yield
        except tuple(_STATUS) as error:
            code = _STATUS[type(error)]
            if counter := metrics.rejections.get(code.name.lower()):
                counter.inc()
            await context.abort(code, str(error)[:_MAX_STATUS_CHARS])
