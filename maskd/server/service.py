"""The four calls of the protocol."""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Any, NoReturn

import grpc
from google.protobuf.message import Message

from maskd.grammar.spec import Refused
from maskd.server import wire
from maskd.server.cache import GrammarCache
from maskd.server.child import BadTokenizer, ChildLost
from maskd.server.local_socket import LocalSocket
from maskd.server.pool import Pool
from maskd.server.rows import Rows
from maskd.server.session import Broken, Session
from maskd.server.settings import Settings
from maskd.server.tokenizers import Tokenizers
from maskd_client._proto import maskd_pb2 as pb
from maskd_client._table import CUDA_IPC, SHARED_MEMORY
from maskd_client._version import PROTOCOL_VERSION, __version__

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
# A session's responses, and then how it ended.
Outbox = asyncio.Queue[pb.SessionResponse | Exception | None]

# A status message travels in a header, whose size gRPC limits.
_MAX_STATUS_CHARS = 600


class MaskService:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cache = GrammarCache(settings)
        self._tokenizers = Tokenizers(settings, self._cache)
        self._outboxes: set[Outbox] = set()

    def end_sessions(self) -> None:
        for outbox in self._outboxes:
            outbox.put_nowait(Broken("it is shutting down"))

    def close(self) -> None:
        self._tokenizers.close()

    async def Handshake(
        self, request: pb.HandshakeRequest, context: Context
    ) -> pb.HandshakeResponse:
        if request.protocol_version != PROTOCOL_VERSION:
            await _abort(
                context,
                grpc.StatusCode.FAILED_PRECONDITION,
                f"the client speaks protocol {request.protocol_version}, "
                f"and maskd {__version__} speaks {PROTOCOL_VERSION}",
            )
        log.info("a client of version %.40r connected", request.client_version)
        offered = (SHARED_MEMORY, CUDA_IPC) if self._settings.cuda else (SHARED_MEMORY,)
        shared = [name for name in offered if name in request.capabilities]
        return pb.HandshakeResponse(daemon_version=__version__, capabilities=shared)

    async def RegisterTokenizer(
        self, request: pb.RegisterTokenizerRequest, context: Context
    ) -> pb.RegisterTokenizerResponse:
        await _check(request, context)
        if not request.HasField("tokenizer"):
            pool = await self._pool(request.tokenizer_id, context)
            return pb.RegisterTokenizerResponse(tokenizer_id=pool.tokenizer_id)
        try:
            tokenizer_id = await self._tokenizers.register(request.tokenizer)
        except (wire.Malformed, BadTokenizer) as error:
            await _abort(context, grpc.StatusCode.INVALID_ARGUMENT, f"bad tokenizer: {error}")
        except ChildLost as error:
            await _abort(context, grpc.StatusCode.INTERNAL, f"a worker did not start: {error}")
        return pb.RegisterTokenizerResponse(tokenizer_id=tokenizer_id)

    async def Compile(self, request: pb.CompileRequest, context: Context) -> pb.CompileResponse:
        await _check(request, context)
        pool = await self._pool(request.tokenizer_id, context)
        try:
            async with self._cache.get(pool, wire.read_spec(request.grammar)) as entry:
                grammar = pb.CompiledGrammar(id=entry.id, backend=entry.compiled.backend)
                grammar.unenforced.extend(map(wire.write_problem, entry.compiled.unenforced))
                return pb.CompileResponse(grammar=grammar)
        except Refused as refusal:
            return pb.CompileResponse(refusal=wire.write_problem(refusal.problem))
        except ChildLost as error:
            await _abort(context, grpc.StatusCode.INTERNAL, str(error))

    async def Session(self, requests: AsyncIterator[pb.SessionRequest], context: Context) -> None:
        first = await anext(aiter(requests), pb.SessionRequest())
        await _check(first, context)
        if not first.HasField("start"):
            await _abort(context, grpc.StatusCode.INVALID_ARGUMENT, "a session begins with start")
        pool = await self._pool(first.start.tokenizer_id, context)
        outbox: Outbox = asyncio.Queue()
        rows, put = Rows(first.start, pool.vocab.width, self._settings), outbox.put_nowait
        session = Session(first.start, pool, self._cache, rows, put, put)
        local = LocalSocket(session, put)
        if rows.started.table_path:
            try:
                rows.started.socket_path = local.listen(rows.started.table_path)
            except OSError as error:
                log.warning("could not create a socket beside the mask table: %s", error)

        async def read() -> None:
            try:
                if first.start.HasField("cuda_table"):
                    await rows.open_on_gpu(first.start.cuda_table)
                put(pb.SessionResponse(started=rows.started))
                async for request in requests:
                    session.handle(request)
                session.when_idle(lambda: outbox.put_nowait(None))
            except Exception as error:
                outbox.put_nowait(error)

        reader = asyncio.create_task(read())
        self._outboxes.add(outbox)
        try:
            while isinstance(item := await outbox.get(), pb.SessionResponse):
                await context.write(item)
        finally:
            self._outboxes.remove(outbox)
            reader.cancel()
            local.close()
            session.close()
        if isinstance(item, wire.Malformed):
            await _abort(context, grpc.StatusCode.INVALID_ARGUMENT, str(item))
        if isinstance(item, Broken):
            await _abort(context, grpc.StatusCode.UNAVAILABLE, str(item))
        if item is not None:
            raise item

    async def _pool(self, tokenizer_id: str, context: Context) -> Pool:
        pool = self._tokenizers.find(tokenizer_id)
        if pool is None:
            await _abort(context, grpc.StatusCode.NOT_FOUND, "unknown tokenizer: register it")
        return pool


async def _check(request: Message, context: Context) -> None:
    try:
        wire.refuse_unknown_fields(request)
    except wire.Malformed as error:
        await _abort(context, grpc.StatusCode.INVALID_ARGUMENT, str(error))


async def _abort(context: Context, code: grpc.StatusCode, message: str) -> NoReturn:
    await context.abort(code, message[:_MAX_STATUS_CHARS])
