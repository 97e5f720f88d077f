"""A session: sends steps, and hands each reply to the step that it answers."""

from __future__ import annotations

import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from maskd_client._connection import Connection
from maskd_client._errors import DaemonError, DeadlineExceeded, MaskdError, UsageError
from maskd_client._mask import Mask
from maskd_client._proto import maskd_pb2 as pb

# How long a close waits for a step to travel with, which saves a message.
_CLOSE_DELAY = 0.05


class Listener(Protocol):
    """Its methods are called with the stream's lock held."""

    deadline: float
    leases: list[object]

    def on_reply(self, reply: pb.StepReply, masks: list[Mask | None] | None) -> None:
        """`masks` is None until the step's last reply."""

    def abort(self, error: MaskdError) -> None:
        """No more replies will come."""


class _Lease:
    """While it exists, the daemon leaves a step's rows in the GPU table alone."""

    def __init__(self, step: int, released: deque[int]) -> None:
        self._step, self._released = step, released

    def __del__(self) -> None:
        self._released.append(self._step)


class Stream:
    """Whichever thread waits first reads the replies, its own and those of the others."""

    def __init__(self, connection: Connection, width: int, step_timeout: float) -> None:
        self.connection, self.table = connection, connection.table
        self.width, self.step_timeout = width, step_timeout
        self.lock = threading.Lock()
        self._link = connection.link
        self._read_ended = threading.Condition(self.lock)
        self._reading = False
        self._error: MaskdError | None = None
        self._step_ids = itertools.count(1)
        self._listeners: dict[int, Listener] = {}
        self._released: deque[int] = deque()
        self._closes: deque[int] = deque()
        self._close_due = False
        self._alarm: queue.SimpleQueue[bool] = queue.SimpleQueue()
        threading.Thread(target=self._send_closes, name="maskd-closes", daemon=True).start()

    def send(self, request: pb.SessionRequest, listener: Listener) -> None:
        """Numbers the request's step and sends it. Call with the lock held."""
        if self._error is not None:
            listener.abort(self._error)
            return
        step = request.step.id = next(self._step_ids)
        self._listeners[step] = listener
        self._send(request)

    def wait(self, listener: Listener, done: Callable[[], bool]) -> None:
        """Returns once `done`, aborting the listener at its deadline. Call with the lock held."""
        while not done():
            remaining = max(0.0, listener.deadline - time.monotonic())
            # A caller that comes late may find its reply waiting, so reading goes first.
            progressed = (
                self._read_ended.wait(remaining) if self._reading else self._read(remaining)
            )
            if not remaining and not progressed:
                timeout = self.step_timeout
                listener.abort(
                    DeadlineExceeded(f"the daemon did not answer a step in {timeout:g} s")
                )

    def close_sequence(self, sequence: int) -> None:
        """Takes no lock, so a finalizer may call it."""
        if self._error is None:
            self._closes.append(sequence)
            if not self._close_due:
                self._close_due = True
                self._alarm.put(True)

    def close(self) -> None:
        with self.lock:
            self._fail(UsageError("the client is closed"))

    def _send(self, request: pb.SessionRequest) -> None:
        while self._closes:
            request.close_sequences.append(self._closes.popleft())
        while self._released:
            request.release_steps.append(self._released.popleft())
        self._link.send(request)

    def _send_closes(self) -> None:
        while self._alarm.get():
            time.sleep(_CLOSE_DELAY)
            self._close_due = False
            with self.lock:
                if self._closes and self._error is None:
                    self._send(pb.SessionRequest())

    def _read(self, timeout: float) -> bool:
        try:
            responses = self._receive_unlocked(timeout)
            for response in responses:
                self._deliver(response.reply)
        except MaskdError as error:
            self._fail(error)
        except Exception as error:
            self._fail(DaemonError(f"could not read the daemon's reply: {error!r}"))
        except BaseException:
            # A reply may be half read, and the table then stale.
            self._fail(DaemonError("the connection was interrupted while it waited for a step"))
            raise
        else:
            return bool(responses)
        return True

    def _receive_unlocked(self, timeout: float) -> list[pb.SessionResponse]:
        self._reading = True
        self.lock.release()
        try:
            return self._link.receive(timeout)
        finally:
            self.lock.acquire()
            self._reading = False
            self._read_ended.notify_all()

    def _deliver(self, reply: pb.StepReply) -> None:
        step, masks = reply.step, None
        if reply.HasField("masks"):
            masks = self.table.read(reply.masks)
            if self.table.exported is None:
                # The table holds copies, so the daemon may reuse the rows at once.
                self._released.append(step)
            else:
                self._listeners[step].leases.append(_Lease(step, self._released))
        self._listeners[step].on_reply(reply, masks)
        if masks is not None:
            del self._listeners[step]

    def _fail(self, error: MaskdError) -> None:
        if self._error is None:
            self._error = error
            self.connection.close()
            self._alarm.put(False)
            while self._listeners:
                self._listeners.popitem()[1].abort(error)
