"""The session's gRPC stream: one thread sends, another hands replies to their steps."""

from __future__ import annotations

import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

import grpc

from maskd_client import _errors
from maskd_client._errors import DaemonError, DeadlineExceeded, MaskdError, UsageError
from maskd_client._mask import Mask
from maskd_client._proto import maskd_pb2 as pb
from maskd_client._table import Table

if TYPE_CHECKING:
    from maskd_client._proto.maskd_pb2_grpc import MaskServiceStub

# How long a close waits for a step to travel with, which saves a message.
_CLOSE_DELAY = 0.05


class Listener(Protocol):
    def on_reply(self, reply: pb.StepReply, masks: list[Mask | None] | None) -> None:
        """`masks` is None until the step's last reply."""

    def abort(self, error: MaskdError) -> None:
        """No more replies will come."""


class Stream:
    def __init__(
        self, stub: MaskServiceStub, target: str, start: pb.Start, width: int, timeout: float
    ) -> None:
        """Raises MaskdError, or OSError if the shared table cannot be mapped."""
        self.width = width
        self.step_timeout = start.step_timeout_ms / 1000
        self._target = target
        self._step_ids = itertools.count(1)
        self._lock = threading.Lock()
        self._listeners: dict[int, Listener] = {}
        self._error: MaskdError | None = None
        self._answered: deque[int] = deque()
        # A request, the number of a sequence to close, or None to end the stream.
        self._outbox: queue.SimpleQueue[pb.SessionRequest | int | None] = queue.SimpleQueue()
        self._outbox.put(pb.SessionRequest(start=start))
        self._call = stub.Session(self._requests())
        try:
            self.table = Table(self._await_start(timeout), width)
        except BaseException:
            self._hang_up()
            raise
        self._reader = threading.Thread(target=self._read, name="maskd-replies", daemon=True)
        self._reader.start()

    def send(self, request: pb.SessionRequest, listener: Listener) -> None:
        """Numbers the request's step and queues it. Never blocks or raises."""
        step = request.step.id = next(self._step_ids)
        with self._lock:
            error = self._error
            if error is None:
                self._listeners[step] = listener
                self._outbox.put(request)
                return
        listener.abort(error)

    def close_sequence(self, sequence: int) -> None:
        """Takes no lock, so a finalizer may call it."""
        if self._error is None:
            self._outbox.put(sequence)

    def close(self) -> None:
        self._fail(UsageError("the client is closed"))
        if threading.current_thread() is not self._reader:
            self._reader.join()

    def _await_start(self, timeout: float) -> pb.Started:
        timer = threading.Timer(timeout, self._call.cancel)
        timer.start()
        try:
            return next(self._call).started
        except grpc.RpcError as error:
            if self._call.cancelled():
                raise DeadlineExceeded(f"the daemon at {self._target} began no session") from None
            raise _errors.from_rpc(error, self._target) from None
        finally:
            timer.cancel()

    def _requests(self) -> Iterator[pb.SessionRequest]:
        closes: list[int] = []
        due = 0.0
        while True:
            try:
                item = self._outbox.get(timeout=max(0, due - time.monotonic()) if closes else None)
            except queue.Empty:
                item = pb.SessionRequest()
            if item is None:
                return
            if isinstance(item, int):
                if not closes:
                    due = time.monotonic() + _CLOSE_DELAY
                closes.append(item)
                continue
            if closes:
                item.close_sequences.extend(closes)
                closes.clear()
            while self._answered:
                item.release_steps.append(self._answered.popleft())
            yield item

    def _read(self) -> None:
        try:
            for response in self._call:
                self._deliver(response.reply)
            self._fail(_errors.DaemonUnavailable(f"the daemon at {self._target} hung up"))
        except grpc.RpcError as error:
            self._fail(_errors.from_rpc(error, self._target))
        except Exception as error:
            self._fail(DaemonError(f"could not read the daemon's reply: {error!r}"))
        finally:
            self.table.close()

    def _deliver(self, reply: pb.StepReply) -> None:
        step = reply.step
        masks = None
        if reply.HasField("masks"):
            masks = self.table.read(reply.masks)
            # The table holds copies, so the daemon may reuse the rows at once.
            self._answered.append(step)
        listener = self._listeners.get(step)
        if listener is not None:
            listener.on_reply(reply, masks)
            if masks is not None:
                self._listeners.pop(step, None)

    def _fail(self, error: MaskdError) -> None:
        with self._lock:
            if self._error is not None:
                return
            self._error = error
            listeners, self._listeners = self._listeners, {}
        self._hang_up()
        for listener in list(listeners.values()):
            listener.abort(error)

    def _hang_up(self) -> None:
        self._outbox.put(None)
        self._call.cancel()
