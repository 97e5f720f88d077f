"""The bounded queue of a session's responses to its gRPC stream, and how the session ended."""

import asyncio
from collections import deque

from maskd.server.wire import Overloaded
from maskd_client._wire.proto import maskd_pb2 as pb

# The memory that Python needs to hold even an empty response.
_OVERHEAD_BYTES = 1024


class Outlet:
    def __init__(self, max_bytes: int) -> None:
        self.ended: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        self._max_bytes, self._bytes = max_bytes, 0
        self._responses: deque[tuple[pb.SessionResponse | None, int]] = deque()
        self._ready = asyncio.Event()

    def put(self, item: pb.SessionResponse | Exception | None) -> None:
        """None ends the session after the responses before it. An error ends it at once."""
        if not isinstance(item, Exception) and self._bytes > self._max_bytes:
            item = unread(self._max_bytes)
        if isinstance(item, Exception):
            self.end(item)
        else:
            size = _OVERHEAD_BYTES + (item.ByteSize() if item else 0)
            self._responses.append((item, size))
            self._bytes += size
            self._ready.set()

    def end(self, error: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)

    async def get(self) -> pb.SessionResponse | None:
        while not self._responses:
            self._ready.clear()
            await self._ready.wait()
        response, size = self._responses.popleft()
        self._bytes -= size
        return response


def unread(max_bytes: int) -> Overloaded:
    return Overloaded(f"the client has left over {max_bytes} bytes unread (twice --table-bytes)")
