"""A client's steps across its connections: sends each, and hands each reply to its step."""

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
from maskd_client._masks.state_cache import StateCache
from maskd_client._transport.capabilities import for_unfair_daemon
from maskd_client._transport.connection import Connection, Options, log
from maskd_client._transport.drafting import Drafter
from maskd_client._transport.held import HeldGrammars
from maskd_client._transport.learner import Learner
from maskd_client._transport.reconnect import Keeper
from maskd_client._wire.layout import FAIR_STEPS, STATES
from maskd_client._wire.proto import maskd_pb2 as pb

# How long a close waits for a step to travel with, which saves a message.
_CLOSE_DELAY = 0.05
INHERITED = "this client was made before os.fork(); connect again in the child process"

_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
_never_closed: list[Connection | None] = []


def _disown_all() -> None:
    for dispatcher in list(_dispatchers):
        dispatcher.disown()


os.register_at_fork(after_in_child=_disown_all)


class Listener(Protocol):
    """Its methods are called with the dispatcher's lock held."""

    deadline: float
    leases: list[object]

    def on_reply(self, reply: pb.StepReply, masks: list[Mask | None] | None) -> None:
        """`masks` is None until the step's last reply."""

    def resend(self) -> None:
        """There is a new connection, which knows nothing of its step."""

    def abort(self, error: MaskdError) -> None:
        """No more replies will come."""


class _Lease:
    """While it exists, the daemon leaves a step's rows in the GPU table alone."""

    def __init__(self, step: int, released: deque[int]) -> None:
        self._step, self._released = step, released

    def __del__(self) -> None:
        self._released.append(self._step)


class Dispatcher:
    """Whichever thread waits first reads the replies, its own and those of the others.

    While `connection` is None, steps wait for the next one until the recovery deadline, and
    after that fail at once.
    """

    def __init__(self, keeper: Keeper, width: int, options: Options) -> None:
        first = keeper.first()
        self.connection: Connection | None = first
        self.table, self.daemon_version = first.table, first.daemon.daemon_version
        self.width, self.options = width, options
        self.cache = StateCache(options.state_cache_bytes, width)
        self.learner = Learner(self.cache, lambda: self.connection)
        self.drafter = Drafter()
        # Compiled grammars by their source. A new daemon may not hold them.
        self.grammars = HeldGrammars()
        self._has_states = STATES in first.daemon.capabilities
        self._has_fair_steps = FAIR_STEPS in first.daemon.capabilities
        self.lock = threading.Lock()
        self._keeper = keeper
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
        self._alarm: queue.SimpleQueue[bool] = queue.SimpleQueue()
        threading.Thread(target=self._send_closes, name="maskd-closes", daemon=True).start()
        keeper.start(self)
        _dispatchers.add(self)

    def send(self, request: pb.SessionRequest, listener: Listener) -> None:
        """Numbers the request's step and sends it. Call with the lock held."""
        if self._outage is not None and time.monotonic() >= self._recover_by:
            listener.abort(self._outage)
            return
        step = request.step.id = next(self._step_ids)
        self._listeners[step] = listener
        if not self._has_fair_steps:
            for_unfair_daemon(request.step)
        self._send(request)

    def wait(self, listener: Listener, done: Callable[[], bool]) -> None:
        """Returns once `done`, which an abort also makes true. Call without the lock."""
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
        with self.lock:
            if self._closed:
                connection.close(politely=True)
                return
            old, listeners = self.connection, list(self._listeners.values())
            log.info("moved to the daemon at %s", connection.target)
            self.connection, self.table, self._outage = connection, connection.table, None
            daemon = connection.daemon.daemon_version, STATES in connection.daemon.capabilities
            if daemon != (self.daemon_version, self._has_states):
                # Another version may give other masks.
                self.cache.clear()
            self.daemon_version, self._has_states = daemon
            self._has_fair_steps = FAIR_STEPS in connection.daemon.capabilities
            self.grammars.clear()
            self._listeners.clear()
            self._closes.clear()
            for listener in listeners:
                listener.resend()
            self._changed.notify_all()
        if old is not None:
            old.close(politely=True)

    def expect_connection(self) -> None:
        """A daemon has answered, and now loads the tokenizer. The recovery deadline starts anew."""
        with self.lock:
            # Once only, or a daemon that crashes while it loads would be awaited for ever.
            if self.connection is None and self._may_extend and not self._closed:
                self._may_extend = False
                self._recover_by = time.monotonic() + self.options.recovery_timeout

    def lose(self, connection: Connection, error: MaskdError) -> None:
        with self.lock:
            self._lose(connection, error)

    def close_sequence(self, sequence: int) -> None:
        """Takes no lock, so a finalizer may call it."""
        if self.connection is not None:
            self._closes.append(sequence)
            if not self._close_due:
                self._close_due = True
                self._alarm.put(True)

    def close(self) -> None:
        if self.is_inherited:
            return
        with self.lock:
            connection, self.connection, self._closed = self.connection, None, True
            self._outage, self._recover_by = UsageError("the client is closed"), 0.0
            self._keeper.stop()
            self.learner.close()
            self._alarm.put(False)
            self._give_up()
        if connection is not None:
            connection.close(politely=True)

    def disown(self) -> None:
        """In a forked child. The sockets are the parent's too, so they are never touched."""
        _never_closed.append(self.connection)
        # Another of the parent's threads may have held them.
        self.lock, self.cache.lock = threading.Lock(), threading.Lock()
        self._changed = threading.Condition(self.lock)
        self.connection, self._closed, self.is_inherited = None, True, True
        self._outage, self._recover_by = UsageError(INHERITED), 0.0
        with self.lock:
            self._give_up()

    def _send(self, request: pb.SessionRequest) -> None:
        while self._closes:
            request.close_sequences.append(self._closes.popleft())
        while self._released:
            request.release_steps.append(self._released.popleft())
        if self.connection is not None:
            self.connection.link.send(request)

    def _send_closes(self) -> None:
        while self._alarm.get():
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
            # A caller that comes late may find its reply waiting, so reading goes first.
            progressed = self._read(connection, remaining)
        if not remaining and not progressed and not done():
            self.lose(connection, self._too_late())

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
                self._lose(connection, self._too_late())
        return False

    def _too_late(self) -> MaskdError:
        timeout = self.options.step_timeout
        return DeadlineExceeded(f"the daemon did not answer a step in {timeout:g} s")

    def _stop_reading(self) -> None:
        """After an exception. A reply may be half read, and the table then stale."""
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
                # The table holds copies, so the daemon may reuse the rows at once.
                self._released.append(step)
            else:
                self._listeners[step].leases.append(_Lease(step, self._released))
        self._listeners[step].on_reply(reply, masks)
        if masks is not None:
            del self._listeners[step]

    def _lose(self, connection: Connection, error: MaskdError) -> None:
        if connection is self.connection:
            log.warning("%s; reconnecting", error)
            _metrics.count("disconnects")
            self.connection, self._outage = None, error
            self._recover_by = time.monotonic() + self.options.recovery_timeout
            self._may_extend = True
            connection.close(politely=False)
            self._keeper.wake()
            self._changed.notify_all()
            if not self.options.recovery_timeout:
                self._give_up()

    def _wait_for_recovery(self, deadline: float) -> None:
        self._changed.wait(max(0.0, min(deadline, self._recover_by) - time.monotonic()))
        if self.connection is None and time.monotonic() >= self._recover_by:
            self._give_up()

    def _give_up(self) -> None:
        assert self._outage is not None
        while self._listeners:
            self._listeners.popitem()[1].abort(self._outage)
        self._changed.notify_all()
