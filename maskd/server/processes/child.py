"""Starting a child process, and talking to it from the event loop."""

import asyncio
import logging
import multiprocessing
import pickle
import socket
from collections import deque
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from maskd.worker import main
from maskd.worker.messages import HEADER, frame

log = logging.getLogger(__name__)

# A process that has used gRPC must not fork, so children fork from a clean helper.
context = multiprocessing.get_context("forkserver")


class ChildLost(Exception):
    """The child process ended before it answered."""


class BadTokenizer(Exception):
    """A child process could not use the tokenizer."""


class Link(asyncio.Protocol):
    """The server's end of a socket to a child. By default, replies answer `ask` in order."""

    def __init__(self) -> None:
        self.on_message: Callable[[Any], None] = self._answer
        self.on_lost: Callable[[], None] = lambda: None
        self.lost = False
        self._buffer = bytearray()
        self._answers: deque[asyncio.Future[Any]] = deque()

    def send(self, message: object) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(message))

    def expect(self) -> asyncio.Future[Any]:
        """The next reply that nobody else awaits. The future raises ChildLost."""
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
        buffer = self._buffer
        buffer += data
        while len(buffer) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            message = pickle.loads(memoryview(buffer)[HEADER.size : end])
            del buffer[:end]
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
    def __init__(self, process: BaseProcess, links: list[Link]) -> None:
        self._process = process
        self.links = links

    @classmethod
    async def start(cls, target: Callable[..., None], sockets: int, *args: object) -> "Child":
        """Calls `target(*sockets, *args)` in a new process, and waits until it is ready."""
        loop = asyncio.get_running_loop()
        links, theirs = [], []
        for _ in range(sockets):
            ours, other = socket.socketpair()
            links.append((await loop.create_connection(Link, sock=ours))[1])
            theirs.append(other)
        quiet = not log.isEnabledFor(logging.DEBUG)
        process = context.Process(target=main.run_child, args=(quiet, target, *theirs, *args))
        child = cls(process, links)
        ready = links[-1].expect()

        def launch() -> None:
            try:
                child._process.start()
            finally:
                for other in theirs:
                    other.close()

        try:
            await asyncio.to_thread(launch)
            if (reason := await ready) is not None:
                raise BadTokenizer(reason)
        except BaseException as error:
            ready.cancel()
            child.kill()
            if isinstance(error, OSError | EOFError):
                raise ChildLost(f"could not start a process: {error}") from error
            raise
        return child

    @property
    def pid(self) -> int | None:
        return self._process.pid

    def kill(self) -> None:
        if self._process.pid is not None:
            self._process.kill()
        for link in self.links:
            link.close()


def kill_all() -> None:
    """They ignore SIGTERM, which is all that multiprocessing sends at exit before it waits."""
    for process in multiprocessing.active_children():
        process.kill()


async def warm_up() -> None:
    """Has the fork server import the grammar libraries before the first client needs them."""
    process = context.Process(target=main.warm_up, daemon=True)
    await asyncio.to_thread(process.start)
