"""Keeping a client connected: finding a daemon, watching it, and moving to another."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable
from typing import Protocol, cast

from maskd_client._errors import DaemonUnavailable, DeadlineExceeded, MaskdError, Overloaded
from maskd_client._transport import targets
from maskd_client._transport.connection import Connection, Options, Tokenizer, logger

_RETRY_SECONDS = (0.02, 0.05, 0.1, 0.25)
_PING_SECONDS = 1.0
REBALANCE_SECONDS = 30.0

Choose = Callable[[list[targets.Address]], list[targets.Address]]


class ConnectionUser(Protocol):
    """The dispatcher, as the reconnector sees it. Its methods take its own lock."""

    connection: Connection | None

    def adopt(self, connection: Connection) -> None: ...

    def lose(self, connection: Connection, error: MaskdError) -> None: ...

    def expect_connection(self) -> None: ...


class Reconnector:
    """Pings the daemon on a thread. Moves to another if it dies, drains or is outranked."""

    def __init__(self, target: str, tokenizer: Tokenizer, options: Options) -> None:
        self.target = target
        self._names, self._salt = targets.split(target), os.urandom(8)
        self._tokenizer, self._options = tokenizer, options
        self._wake = threading.Event()
        self._stopped = False

    def first(self) -> Connection:
        """Waits for a daemon to answer. Raises MaskdError."""
        timeout = self._options.timeout
        deadline = time.monotonic() + timeout
        for attempt in itertools.count():
            try:
                return self._dial()
            except (DaemonUnavailable, DeadlineExceeded) as error:
                if time.monotonic() >= deadline:
                    raise DaemonUnavailable(
                        f"no daemon answered at {self.target} within {timeout:g} s; "
                        f"start one with `maskd serve --listen {self._names[0]}` ({error})"
                    ) from None
            time.sleep(_backoff(attempt))
        raise AssertionError

    def start(self, user: ConnectionUser) -> None:
        threading.Thread(target=self._watch, args=[user], name="maskd-keeper", daemon=True).start()

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _watch(self, user: ConnectionUser) -> None:
        failures, rebalanced, last_warning = 0, time.monotonic(), ""
        while True:
            self._wake.wait(_backoff(failures - 1) if failures else _PING_SECONDS)
            self._wake.clear()
            if self._stopped:
                return
            current, wanted = user.connection, cast(Choose, list)
            if current is not None:
                failures = 0
                try:
                    serving = current.ping()
                except MaskdError as error:
                    user.lose(current, error)
                    continue
                if serving and time.monotonic() < rebalanced + REBALANCE_SECONDS:
                    continue
                rebalanced = time.monotonic()
                wanted = _ranked_above(current) if serving else _other_than(current)
            try:
                user.adopt(self._dial(wanted, user.expect_connection))
                failures, last_warning = 0, ""
            except Exception as error:
                failures += current is None
                if not isinstance(error, DaemonUnavailable) and last_warning != str(error):
                    logger.warning("could not connect to maskd: %s", last_warning := str(error))

    def _dial(
        self, wanted: Choose = list, on_answer: Callable[[], None] = lambda: None
    ) -> Connection:
        error: MaskdError = DaemonUnavailable("the target resolves to no address")
        for address in wanted(targets.resolve(self._names, self._salt)):
            try:
                return Connection(address, self._tokenizer, self._options, on_answer, self.wake)
            except (DaemonUnavailable, DeadlineExceeded, Overloaded) as failure:
                if not isinstance(error, Overloaded):
                    error = failure
        raise error


def _other_than(current: Connection) -> Choose:
    return lambda addresses: [address for address in addresses if address != current.address]


def _ranked_above(current: Connection) -> Choose:
    return lambda addresses: list(itertools.takewhile(current.address.__ne__, addresses))


def _backoff(attempt: int) -> float:
    return _RETRY_SECONDS[min(attempt, len(_RETRY_SECONDS) - 1)]
