"""Python code that may take very long, run so that a worker's other sequences do not wait.

A thread would not do, since a regular expression holds the GIL while it backtracks.
"""

import contextlib
import gc
import os
import pickle
import select
import signal
from collections.abc import Callable, Generator, Iterator
from typing import NoReturn, TypeVar

from maskd.worker.messages import Pause

# The CPU time that a call gets in the worker itself. A fork costs about as much.
_INLINE_SECONDS = 0.005
_MAX_PROCESSES = 8
# So that one grammar's outputs leave room for those of others.
_MAX_OF_ONE_OWNER = 2
_NICENESS = 10

_Result = TypeVar("_Result")


class OutOfTime(BaseException):
    """Not an Exception, which the interrupted code might catch."""


class Offload:
    def __init__(self) -> None:
        # The owner of each process.
        self._owners: list[object] = []
        self._is_timed = False

    def run(
        self,
        call: Callable[[], _Result],
        owner: object,
        seconds: float,
        wait: Callable[[], Iterator[Pause]],
    ) -> Generator[Pause, None, _Result]:
        """Tries `call` here, and then in a forked process, yielding from `wait` meanwhile.

        Raises OutOfTime after `seconds` of CPU time. The result must be small enough for one
        write to a pipe, 4 KB. Only the main thread may run this.
        """
        # Python would ignore the interruption if it came during a collection's callbacks.
        gc.disable()
        try:
            with contextlib.suppress(OutOfTime):
                return self._briefly(call)
        finally:
            gc.enable()
        owners = self._owners
        while len(owners) >= _MAX_PROCESSES or owners.count(owner) >= _MAX_OF_ONE_OWNER:
            yield from wait()
        reading, writing = os.pipe()
        with open(reading, "rb") as answer:
            with open(writing, "wb"):
                if not (pid := os.fork()):
                    _answer(call, seconds, writing)
            ended = select.poll()
            ended.register(answer, select.POLLIN)
            owners.append(owner)
            try:
                while not ended.poll(0):
                    yield from wait()
            finally:
                owners.remove(owner)
                # Its job was dropped. The kernel reaps it, as the forker ignores SIGCHLD.
                if not ended.poll(0):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            if not (data := os.read(reading, select.PIPE_BUF)):
                raise OutOfTime
        result: _Result = pickle.loads(data)
        return result

    def _briefly(self, call: Callable[[], _Result]) -> _Result:
        signal.signal(signal.SIGVTALRM, self._interrupt)
        self._is_timed = True
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, _INLINE_SECONDS)
            return call()
        finally:
            self._is_timed = False
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def _interrupt(self, *_: object) -> None:
        # The handler may run late, after the call has returned.
        if self._is_timed:
            self._is_timed = False
            raise OutOfTime


def _answer(call: Callable[[], object], seconds: float, pipe: int) -> NoReturn:
    try:
        # The server learns of a worker's end when its sockets close, so no copy may stay open.
        os.closerange(3, pipe)
        os.closerange(pipe + 1, os.sysconf("SC_OPEN_MAX"))
        os.nice(_NICENESS)
        # They would write to the progress of the worker, which is in shared memory.
        gc.callbacks.clear()
        # This signal's default action ends the process, even inside native code.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        os.write(pipe, pickle.dumps(call()))
    finally:
        os._exit(0)
