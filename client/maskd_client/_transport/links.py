"""The two ways that a session's messages travel: its gRPC stream, or its local socket."""

from __future__ import annotations

import contextlib
import os
import queue
import select
import socket
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import grpc

from maskd_client import _errors
from maskd_client._errors import DaemonUnavailable, DeadlineExceeded, MaskdError
from maskd_client._wire.frames import frame, take_frames
from maskd_client._wire.proto import maskd_pb2 as pb

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

Callback = Callable[[], None]

_READ_SIZE = 1 << 16
# How often a waiting reader checks for bytes that another thread could not send.
_POLL_SECONDS = 0.05


class Link(Protocol):
    """One thread at a time may send, and one at a time may receive."""

    def send(self, request: pb.SessionRequest) -> None:
        """Never blocks or raises; a broken link shows in `receive`."""

    def receive(self, timeout: float) -> list[pb.SessionResponse]:
        """Returns what has arrived; it may return nothing before the timeout. Raises MaskdError."""

    def watch(self, loop: AbstractEventLoop, callback: Callback) -> Callback:
        """Runs `callback` on the loop when data arrives. Returns a function that stops this."""

    def close(self) -> None: ...


class GrpcLink:
    def __init__(
        self,
        call: Callable[[Iterator[pb.SessionRequest]], Any],
        target: str,
        start: pb.Start,
        timeout: float,
        on_end: Callable[[], None],
    ) -> None:
        """Begins the session. Raises MaskdError."""
        self.ended: MaskdError | None = None
        self._target, self._on_end = target, on_end
        self._outbox: queue.SimpleQueue[pb.SessionRequest | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[pb.SessionResponse | MaskdError] = queue.SimpleQueue()
        self._watchers: list[Callback] = []
        self._outbox.put(pb.SessionRequest(start=start))
        self._call = call(iter(self._outbox.get, None))
        # A gRPC read cannot time out, so it gets a thread.
        self._reader = threading.Thread(target=self._read, name="maskd-replies", daemon=True)
        self._reader.start()
        try:
            responses = self.receive(timeout)
            if not responses:
                raise DeadlineExceeded(f"the daemon at {target} began no session in {timeout:g} s")
        except BaseException:
            self.close()
            raise
        self.started = responses[0].started

    def send(self, request: pb.SessionRequest) -> None:
        self._outbox.put(request)

    def receive(self, timeout: float) -> list[pb.SessionResponse]:
        try:
            item = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return []
        if isinstance(item, MaskdError):
            raise item
        return [item]

    def watch(self, loop: AbstractEventLoop, callback: Callback) -> Callback:
        self._watchers.append(watcher := partial(call_on, loop, callback))
        return partial(self._watchers.remove, watcher)

    def finish(self, timeout: float) -> bool:
        """Ends the session cleanly. True if the daemon has released all of its resources."""
        self._outbox.put(None)
        self._reader.join(timeout)
        return not self._reader.is_alive() and self._call.code() == grpc.StatusCode.OK

    def close(self) -> None:
        self._outbox.put(None)
        self._call.cancel()
        self._inbox.put(DaemonUnavailable(f"left the daemon at {self._target}"))

    def _read(self) -> None:
        try:
            for response in self._call:
                self._inbox.put(response)
                for watcher in self._watchers.copy():
                    watcher()
            self.ended = DaemonUnavailable(f"the daemon at {self._target} hung up")
        except grpc.RpcError as error:
            self.ended = _errors.from_rpc(error, self._target)
        self._inbox.put(self.ended)
        self._on_end()


class SocketLink:
    """Costs the engine a fraction of gRPC's CPU time, since no other thread takes part."""

    def __init__(self, session: GrpcLink, target: str) -> None:
        """Raises OSError. The session lasts as long as its gRPC stream, so that stays open."""
        self._session, self._target = session, target
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        try:
            self._socket.connect(session.started.socket_path)
        except OSError:
            self._socket.close()
            raise
        self._poll = select.poll()
        self._sending = threading.Lock()
        self._unsent = bytearray()
        self._received = bytearray()

    def send(self, request: pb.SessionRequest) -> None:
        self._flush(frame(request))

    def receive(self, timeout: float) -> list[pb.SessionResponse]:
        try:
            if self._unsent:
                self._flush(b"")
            self._poll.register(self._socket, select.POLLIN | select.POLLOUT * bool(self._unsent))
            if not self._poll.poll(1000 * min(timeout, _POLL_SECONDS)):
                return []
            while len(data := self._socket.recv(_READ_SIZE)) == _READ_SIZE:
                self._received += data
            if not data:
                raise ConnectionError("it hung up")
            self._received += data
        except BlockingIOError:
            pass
        except (OSError, ValueError) as error:
            raise DaemonUnavailable(f"lost the daemon at {self._target}: {error}") from None
        return [pb.SessionResponse.FromString(body) for body in take_frames(self._received)]

    def watch(self, loop: AbstractEventLoop, callback: Callback) -> Callback:
        try:
            # A duplicate, since another thread may close the socket while the loop watches it.
            descriptor = os.dup(self._socket.fileno())
        except OSError:
            return lambda: None
        loop.add_reader(descriptor, callback)

        def stop() -> None:
            loop.remove_reader(descriptor)
            os.close(descriptor)

        return stop

    def close(self) -> None:
        self._session.close()
        # Shutting down wakes a thread that is receiving; closing alone would not.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _flush(self, data: bytes) -> None:
        with self._sending:
            self._unsent += data
            # If the socket is full, the rest is sent later. `receive` reports a broken one.
            try:  # noqa: SIM105 (a context manager is slow for every step)
                del self._unsent[: self._socket.send(self._unsent)]
            except OSError:
                pass


def call_on(loop: AbstractEventLoop, callback: Callback) -> None:
    """Schedules the callback from any thread. Does nothing if the loop has closed."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(callback)
