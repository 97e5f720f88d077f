"""The server's handle on the process that forks a tokenizer's workers, compilers and deriver."""

import asyncio
import contextlib
import logging
import multiprocessing
import pickle
import socket
from multiprocessing.process import BaseProcess

from maskd.server.processes.child import BadTokenizer, Child, ChildLost, Link, Stuck, is_stopped
from maskd.tokens.vocab import Vocab
from maskd.worker import main
from maskd.worker.messages import Order, Progress

logger = logging.getLogger(__name__)

# A process that has used gRPC must not fork, so forkers are started by the fork server.
_context = multiprocessing.get_context("forkserver")
# A fork takes milliseconds, so a forker that takes this long is frozen.
_FORK_TIMEOUT = 5.0
_TICK = 0.1


class Forker:
    """Loading a tokenizer takes up to a second, so the forker does it once for all its children."""

    def __init__(self, vocab: Vocab, slots: int) -> None:
        self.progress = _context.RawArray(Progress, slots)
        self._vocab = vocab
        self._starting = asyncio.Lock()
        self._running: tuple[BaseProcess, Link, socket.socket] | None = None
        self._closed = False
        self._recovery: asyncio.Task[None] | None = None

    @property
    def is_stuck(self) -> bool:
        """From when it was found frozen until another has started."""
        return self._recovery is not None and not self._recovery.done()

    async def fork(self, order: Order, sockets: int = 1) -> Child:
        """Starts a child process with this many links to it. Raises BadTokenizer or ChildLost."""
        try:
            return await self._fork(order, sockets)
        except Stuck:
            raise
        except ChildLost:
            # The forker may just have been killed. The second attempt starts a new one.
            return await self._fork(order, sockets)

    def close(self) -> None:
        self._closed = True
        if self._recovery is not None:
            self._recovery.cancel()
        self._stop()

    async def _fork(self, order: Order, sockets: int) -> Child:
        orders = await self._started()
        with contextlib.ExitStack() as undo:
            links, theirs = [], []
            for _ in range(sockets):
                link, other = await Link.pair()
                undo.callback(link.close)
                links.append(link)
                theirs.append(undo.enter_context(other))
            try:
                socket.send_fds(orders, [pickle.dumps(order)], [s.fileno() for s in theirs])
                for other in theirs:
                    other.close()
                pid = await self._answer(links[-1].expect())
            except (OSError, ChildLost) as error:
                if self._running is not None and self._running[2] is orders:
                    self._stop()
                if isinstance(error, TimeoutError):
                    if not self.is_stuck:
                        logger.error("the process that starts all others is frozen; replacing it")
                        self._recovery = asyncio.create_task(self._recover())
                    raise Stuck from None
                raise ChildLost(f"could not start a process: {error!r}") from error
            undo.pop_all()
        return Child(pid, links)

    async def _answer(self, pid: asyncio.Future[int]) -> int:
        """Raises TimeoutError if the forker is frozen. A pause of the whole daemon is one tick."""
        try:
            for _ in range(round(_FORK_TIMEOUT / _TICK)):
                if (await asyncio.wait([pid], timeout=_TICK))[0]:
                    return pid.result()
                if self._running is not None and is_stopped(self._running[0].pid or 0):
                    break
            raise TimeoutError
        finally:
            pid.cancel()

    async def _recover(self) -> None:
        while True:
            with contextlib.suppress(BadTokenizer, ChildLost):
                await self._started()
                return
            await asyncio.sleep(_FORK_TIMEOUT)

    async def _started(self) -> socket.socket:
        async with self._starting:
            if self._running is None or self._running[1].lost:
                self._stop()
                try:
                    await self._start()
                except BaseException as error:
                    self._stop()
                    if isinstance(error, OSError | EOFError):
                        raise ChildLost(f"could not start a process: {error}") from error
                    raise
            if self._running is None:
                raise ChildLost("the daemon has unloaded this tokenizer")
            return self._running[2]

    async def _start(self) -> None:
        if self._closed:
            return
        link, their_link = await Link.pair()
        orders, their_orders = socket.socketpair(type=socket.SOCK_DGRAM)
        orders.setblocking(False)
        quiet = not logger.isEnabledFor(logging.DEBUG)
        process = _context.Process(
            target=main.run_forker,
            args=(their_link, their_orders, self._vocab, self.progress, quiet),
        )
        self._running, ready = (process, link, orders), link.expect()

        def launch() -> None:
            with their_link, their_orders:
                process.start()

        try:
            await asyncio.to_thread(launch)
            if (reason := await ready) is not None:
                raise BadTokenizer(reason)
        finally:
            ready.cancel()

    def _stop(self) -> None:
        if self._running is not None:
            (process, link, orders), self._running = self._running, None
            # Once it has ended, another process may have its id.
            if process.is_alive():
                process.kill()
            link.close()
            orders.close()


def kill_all() -> None:
    """Kills the forkers. They ignore SIGTERM, so multiprocessing would wait for them at exit."""
    for process in multiprocessing.active_children():
        process.kill()


async def warm_up() -> None:
    """Returns once the fork server has imported what the children need."""
    await asyncio.to_thread(_context.Process(target=main.warm_up, daemon=True).start)
