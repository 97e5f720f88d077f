"""A child process, and talking to it from the event loop."""

import asyncio
import contextlib
import os
import signal
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

import psutil

from maskd.worker.messages import INCOMPLETE, frame, unframe


class ChildLost(Exception):
    """The child process ended before it answered."""


class Stuck(ChildLost):
    """The daemon cannot start a process, so its clients should use another."""

    def __init__(self) -> None:
        super().__init__("it cannot start a process")


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


class BadTokenizer(Exception):
    """A child process could not use the tokenizer."""


class Link(asyncio.Protocol):
    """The server's end of a socket to a child process.

    Replies resolve the futures of `ask` in order, unless `on_message` is replaced.
    """

    def __init__(self) -> None:
        self.on_message: Callable[[Any], None] = self._answer
        self.on_lost: Callable[[], None] = lambda: None
        self.lost = False
        self._buffer = bytearray()
        self._answers: deque[asyncio.Future[Any]] = deque()

    @classmethod
    async def pair(cls) -> tuple["Link", socket.socket]:
        """Returns a new link, and the socket to hand to the child."""
        ours, theirs = socket.socketpair()
        return (await asyncio.get_running_loop().create_connection(cls, sock=ours))[1], theirs

    def send(self, message: object) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(message))

    def expect(self) -> asyncio.Future[Any]:
        """A future for the next unclaimed reply. It raises ChildLost if the child ends first."""
        answer = asyncio.get_running_loop().create_future()
        if self.lost:
            answer.set_exception(ChildLost())
        else:
            self._answers.append(answer)
        return answer

    def ask(self, message: object) -> asyncio.Future[Any]:
        self.send(message)
        return self.expect()

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        while (message := unframe(self._buffer)) is not INCOMPLETE:
            self.on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        for answer in self._answers:
            if not answer.done():
                answer.set_exception(ChildLost())
        self._answers.clear()
        self.on_lost()

    def _answer(self, message: Any) -> None:
        answer = self._answers.popleft()
        if not answer.done():
            answer.set_result(message)


class Child:
    def __init__(self, pid: int, links: list[Link]) -> None:
        self.pid, self.links = pid, links
        self._killed = False

    def cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            return float(sum(psutil.Process(self.pid).cpu_times()[:2]))
        return 0.0

    def kill_if_stopped(self) -> None:
        if is_stopped(self.pid):
            self.kill()

    def kill(self) -> None:
        # A child that has ended is not signalled, since its pid may have been reused.
        if not self._killed and not self.links[0].lost:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self._killed = True
        for link in self.links:
            link.close()
