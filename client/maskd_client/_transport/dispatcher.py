"""Sends a client's steps and routes each reply to its step, across reconnections."""

from __future__ import annotations

import itertools
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Protocol

from maskd_client import _metrics
from maskd_client._errors import DaemonError, DeadlineExceeded, MaskdError, UsageError
from maskd_client._masks.mask import Mask
from maskd_client._transport.connection import Connection, Options, logger
from maskd_client._transport.reconnect import Reconnector
from maskd_client._wire.proto import maskd_pb2 as pb

# Closing a sequence waits this long for a step to travel with, which saves a message.
_CLOSE_DELAY = 0.05
INHERITED = "this client was made before os.fork(); connect again in the child process"

_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
_inherited_connections: list[Connection | None] = []


def _detach_all() -> None:
    for dispatcher in list(_dispatchers):
        dispatcher.detach_after_fork()


os.register_at_fork(after_in_child=_detach_all)


class Listener(Protocol):
    """A step that awaits replies. Its methods are called with the dispatcher's lock held."""

    deadline: float
    leases: list[object]

    def on_reply(self, reply: pb.StepReply, masks: list[Mask | None] | None) -> None:
        """`masks` is None until the step's last reply."""

    def resend(self) -> None:
        """Called after a reconnection: the new session knows nothing of this step."""

    def abort(self, error: MaskdError) -> None:
        """No more replies will come."""


class Owner(Protocol):
    def on_new_daemon(self, is_other_version: bool) -> None:
        """Called with the dispatcher's lock held, before any step is sent again."""

    def after_fork(self) -> None:
        """Called in a forked child, where a lock may be held by a thread that is gone."""


class _Lease:
    """While a lease exists, the daemon does not reuse its step's table rows on the GPU."""

    def __init__(self, step: int, released: deque[int]) -> None:
        self._step, self._released = step, released

    def __del__(self) -> None:
        self._released.append(self._step)


class Dispatcher:
    """The first thread to wait reads the replies for all waiting threads.

    While `connection` is None, steps wait for the next one until the recovery deadline, and after
    that fail at once.
    """

    def __init__(self, reconnector: Reconnector, options: Options, owner: Owner) -> None:
        first = reconnector.first()
        self.connection: Connection | None = first
        self.table, self.daemon_version = first.table, first.daemon.daemon_version
        self.options, self._owner = options, owner
        self.lock = threading.Lock()
        self._reconnector = reconnector
        self._changed = threading.Condition(self.lock)
        # The thread that is reading replies.
        self._reader: int | None = None
        self._outage: MaskdError | None = None
        self._recover_by, self._may_extend = 0.0, False
        self._closed = self.is_inherited = False
        self._step_ids = itertools.count(1)
        self._listeners: dict[int, Listener] = {}
        self._released: deque[int] = deque()
        self._closes: deque[int] = deque()
        self._close_due = False
        self._wake_closer: queue.SimpleQueue[bool] = queue.SimpleQueue()
        threading.Thread(target=self._send_closes, name="maskd-closes", daemon=True).start()
        reconnector.start(self)
        _dispatchers.add(self)

    def send(self, request: pb.SessionRequest, listener: Listener) -> None:
        """Numbers the request's step and sends it. Call with the lock held."""
        if self._outage is not None and time.monotonic() >= self._recover_by:
            listener.abort(self._outage)
            return
        step = request.step.id = next(self._step_ids)
        self._listeners[step] = listener
        self._send(request)

    def wait(self, listener: Listener, done: Callable[[], bool]) -> None:
        """Returns once `done()` is true, as it is after an abort. Call without the lock."""
        try:
            while not done():
                self._wait_once(listener, done)
        except BaseException:
            self._stop_reading()
            raise

    def poll(self) -> None:
        """Delivers the replies that have arrived, and enforces the deadlines. Never waits."""
        try:
            while self._poll_once():
                pass
        except BaseException:
            self._stop_reading()
            raise

    def wait_for_connection(self, deadline: float) -> Connection:
        """Raises MaskdError at the deadline, or at the recovery deadline."""
        with self.lock:
            while self.connection is None:
                assert self._outage is not None
                if time.monotonic() >= min(deadline, self._recover_by):
                    raise type(self._outage)(str(self._outage))
                self._wait_for_recovery(deadline)
            return self.connection

    def adopt(self, connection: Connection) -> None:
        """Switches to a new connection, and resends the steps in flight."""
        with self.lock:
            if self._closed:
                connection.close(wait=True)
                return
            old, listeners = self.connection, list(self._listeners.values())
            logger.info("moved to the daemon at %s", connection.target)
            self.connection, self.table, self._outage = connection, connection.table, None
            self._owner.on_new_daemon(connection.daemon.daemon_version != self.daemon_version)
            self.daemon_version = connection.daemon.daemon_version
            self._listeners.clear()
            self._closes.clear()
            for listener in listeners:
                listener.resend()
            self._changed.notify_all()
        if old is not None:
            old.close(wait=True)

    def expect_connection(self) -> None:
        """Restarts the recovery deadline: a daemon has answered, and is loading the tokenizer."""
        with self.lock:
            # Only once per outage, or a daemon that crashes while loading would be awaited for
            # ever.
            if self.connection is None and self._may_extend and not self._closed:
                self._may_extend = False
                self._recover_by = time.monotonic() + self.options.recovery_timeout

    def lose(self, connection: Connection, error: MaskdError) -> None:
        """Drops a failed connection and starts recovery, unless it was already replaced."""
        with self.lock:
            self._lose(connection, error)

    def close_sequence(self, sequence: int) -> None:
        """Takes no lock, so a finalizer may call it."""
        if self.connection is not None:
            self._closes.append(sequence)
            if not self._close_due:
                self._close_due = True
                self._wake_closer.put(True)

    def close(self) -> None:
        with self.lock:
            connection, self.connection, self._closed = self.connection, None, True
            self._outage, self._recover_by = UsageError("the client is closed"), 0.0
            self._reconnector.stop()
            self._wake_closer.put(False)
            self._abort_steps()
        if connection is not None:
            connection.close(wait=True)

    def detach_after_fork(self) -> None:
        """Called in a forked child, which must never use or close its parent's sockets."""
        _inherited_connections.append(self.connection)
        # Another thread of the parent may have held the lock during the fork.
        self.lock = threading.Lock()
        self._owner.after_fork()
        self._changed = threading.Condition(self.lock)
        self.connection, self._closed, self.is_inherited = None, True, True
        self._outage, self._recover_by = UsageError(INHERITED), 0.0
        with self.lock:
            self._abort_steps()

    def _send(self, request: pb.SessionRequest) -> None:
        while self._closes:
            request.close_sequences.append(self._closes.popleft())
        while self._released:
            request.release_steps.append(self._released.popleft())
        if self.connection is not None:
            self.connection.link.send(request)

    def _send_closes(self) -> None:
        while self._wake_closer.get():
            time.sleep(_CLOSE_DELAY)
            self._close_due = False
            with self.lock:
                if self._closes:
                    self._send(pb.SessionRequest())

    def _wait_once(self, listener: Listener, done: Callable[[], bool]) -> None:
        with self.lock:
            if done():
                return
            if (connection := self.connection) is None:
                self._wait_for_recovery(self._recover_by)
                return
            remaining = max(0.0, listener.deadline - time.monotonic())
            if is_reader := self._reader is None:
                self._reader = threading.get_ident()
            else:
                progressed = self._changed.wait(remaining or _CLOSE_DELAY)
        if is_reader:
            # Read before checking the deadline: a late caller's reply may already be there.
            progressed = self._read(connection, remaining)
        if not remaining and not progressed and not done():
            self.lose(connection, self._timeout_error())

    def _poll_once(self) -> bool:
        with self.lock:
            if (connection := self.connection) is None:
                self._wait_for_recovery(0)
            if connection is None or self._reader is not None:
                return False
            self._reader = threading.get_ident()
        if self._read(connection, 0):
            return True
        with self.lock:
            now = time.monotonic()
            if any(listener.deadline < now for listener in self._listeners.values()):
                self._lose(connection, self._timeout_error())
        return False

    def _timeout_error(self) -> MaskdError:
        timeout = self.options.step_timeout
        return DeadlineExceeded(f"the daemon did not answer a step in {timeout:g} s")

    def _stop_reading(self) -> None:
        """Drops the connection if its reader was interrupted: a half-read reply may have left the
        mask table stale.
        """
        with self.lock:
            if self._reader == threading.get_ident():
                self._reader = None
                if self.connection is not None:
                    self._lose(self.connection, DaemonError("a step was interrupted"))
                self._changed.notify_all()

    def _read(self, connection: Connection, timeout: float) -> bool:
        progressed = True
        try:
            responses = connection.link.receive(timeout)
            with self.lock:
                for response in responses:
                    if connection is self.connection:
                        self._deliver(response.reply)
            progressed = bool(responses)
        except MaskdError as error:
            self.lose(connection, error)
        except Exception as error:
            self.lose(connection, DaemonError(f"could not read the daemon's reply: {error!r}"))
        with self.lock:
            self._reader = None
            self._changed.notify_all()
        return progressed

    def _deliver(self, reply: pb.StepReply) -> None:
        step, masks = reply.step, None
        if reply.HasField("masks"):
            masks = self.table.read(reply.masks)
            if self.table.exported is None:
                # The client has copied the masks, so the daemon may reuse their table rows.
                self._released.append(step)
            else:
                self._listeners[step].leases.append(_Lease(step, self._released))
        self._listeners[step].on_reply(reply, masks)
        if masks is not None:
            del self._listeners[step]

    def _lose(self, connection: Connection, error: MaskdError) -> None:
        if connection is self.connection:
            logger.warning("%s; reconnecting", error)
            _metrics.count("disconnects")
            self.connection, self._outage = None, error
            self._recover_by = time.monotonic() + self.options.recovery_timeout
            self._may_extend = True
            connection.close(wait=False)
            self._reconnector.wake()
            self._changed.notify_all()
            if not self.options.recovery_timeout:
                self._abort_steps()

    def _wait_for_recovery(self, deadline: float) -> None:
        self._changed.wait(max(0.0, min(deadline, self._recover_by) - time.monotonic()))
        if self.connection is None and time.monotonic() >= self._recover_by:
            self._abort_steps()

    def _abort_steps(self) -> None:
        assert self._outage is not None
        while self._listeners:
            self._listeners.popitem()[1].abort(self._outage)
        self._changed.notify_all()
