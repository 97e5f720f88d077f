"""A Unix socket next to the shared mask table, which carries a session's messages without gRPC.

grpcio passes each message through several threads, which costs the engine about 0.4 ms of CPU a
step, several times what this costs. Here a step has also really been sent when `step` returns, with
no wait for another thread to get the GIL.
"""

import asyncio
import os
import socket
from collections.abc import Callable
from pathlib import Path

from maskd.server import wire
from maskd.server.access import Access
from maskd.server.masks.shared_file import SOCKET_SUFFIX
from maskd.server.step.session import Session
from maskd.server.transport import outlet
from maskd_client._wire.frames import frame, take_frames
from maskd_client._wire.proto import maskd_pb2 as pb


class LocalSocket(asyncio.Protocol):
    """Accepts one connection, which from then on carries the session's responses."""

    def __init__(
        self,
        session: Session,
        on_end: Callable[[Exception | None], None],
        max_unread: int,
        max_request: int,
    ) -> None:
        self._max_unread, self._max_request = max_unread, max_request
        self._session, self._on_end = session, on_end
        self._received = bytearray()
        self._transport: asyncio.Transport | None = None
        self._accepting: asyncio.Task[None] | None = None

    def listen(self, table_path: str, access: Access) -> str:
        """Returns the socket's path. Raises OSError."""
        path = table_path + SOCKET_SUFFIX
        listener = socket.socket(socket.AF_UNIX)

        def stop_listening(_: object = None) -> None:
            listener.close()
            Path(path).unlink(missing_ok=True)

        try:
            listener.bind(path)
            # Setting the mode after `bind` is safe, since nobody can connect before `listen`.
            os.chmod(path, 0o600)
            access.share(path, 0o060)
            listener.listen()
        except OSError:
            stop_listening()
            raise
        listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept(listener))
        self._accepting.add_done_callback(stop_listening)
        return path

    def close(self) -> None:
        if self._accepting is not None:
            self._accepting.cancel()
        if self._transport is not None:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        self._session.send = self._send

    def data_received(self, data: bytes) -> None:
        self._received += data
        try:
            for body in take_frames(self._received):
                self._session.handle(body)
            if len(self._received) > self._max_request:
                raise wire.Malformed(f"a request is longer than {self._max_request} bytes")
        except wire.Malformed as error:
            self._on_end(error)
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_end(None)

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        connection, _ = await loop.sock_accept(listener)
        await loop.connect_accepted_socket(lambda: self, connection)

    def _send(self, response: pb.SessionResponse) -> None:
        if self._transport is not None and not self._transport.is_closing():
            if self._transport.get_write_buffer_size() > self._max_unread:
                self._on_end(outlet.unread(self._max_unread))
                self.close()
                return
            self._transport.write(frame(response))
