"""A serving engine's client. The engine may start before its daemon does."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any

import maskd_client as mc
from maskd_client import _metrics
from maskd_client._transport.connection import logger
from maskd_client.engines._serving import own_daemon, senders
from maskd_client.engines._serving.options import Options
from maskd_client.engines._serving.tokenizers import as_vocabulary

_CONNECT_SECONDS = 3.0


class Service:
    def __init__(
        self,
        options: Options,
        tokenizer: Any,
        width: int,
        stop_tokens: Iterable[int] | None = None,
        compiles_only: bool = False,
    ) -> None:
        """Raises for a bad setting. If no daemon answers, keeps connecting in the background."""
        self.options, self.width = options, width
        self.target = own_daemon.target_for(options)
        self.client: mc.Client | None = None
        self.is_closed = False
        _metrics.is_shadow = options.shadow
        # Before it connects, so that an engine with no daemon reports that.
        if "prometheus_client" in sys.modules:
            _metrics.publish(_metrics.to_prometheus)
        self._dial = partial(
            mc.connect,
            self.target,
            as_vocabulary(tokenizer),
            width,
            stop_tokens,
            timeout=_CONNECT_SECONDS,
            step_timeout=options.step_timeout,
            recovery_timeout=options.recovery_timeout,
            transport="inline" if compiles_only else options.transport,  # type: ignore[arg-type]
            state_cache_bytes=options.state_cache_bytes,
            table_rows=0 if compiles_only else None,
        )
        try:
            self.client = self._connect()
        except (mc.DaemonUnavailable, mc.Overloaded) as error:
            logger.warning("maskd serves no constrained requests until it can connect: %s", error)
            threading.Thread(target=self._keep_trying, name="maskd-connect", daemon=True).start()

    def describe(self) -> str:
        """For the engine's log, at start-up."""
        mode = "only judges the stock backend's outputs" if self.options.shadow else "is on"
        whose = "the daemon" if self.options.target else "a daemon of its own"
        return f"maskd {mode}, with {whose} at {self.target} and {self.options.describe()}"

    @property
    def is_connected(self) -> bool:
        return self.client is not None and self.client.address is not None

    def compile(
        self,
        spec_for: Callable[[Options], mc.Spec],
        extra: Mapping[str, Any] | None = None,
        request_id: str = "",
        salt: str | None = None,
        may_steer: bool = True,
        name: str = "",
    ) -> Future[mc.Grammar]:
        """Every error is left in the future.

        `extra` holds a request's extra arguments, and `salt` is its salt for the prefix cache.
        """
        failed: Future[mc.Grammar] = Future()
        try:
            options = self.options.for_request(extra)
            # With MASKD_FALLBACK, a request does not wait for a daemon to come back.
            if self.client is None or (options.fallback and not self.is_connected):
                raise mc.DaemonUnavailable(f"no daemon answers at {self.target}")
            names: dict[str, Any] = {
                "tenant": senders.tenant_of(options, extra, salt),
                "name": name,
                "request_id": request_id,
            }
            start = partial(self.client.compile_async, spec_for(options), options.backend, **names)
            return _steerable_or_not(start) if options.steer and may_steer else start()
        except mc.MaskdError as error:
            failed.set_exception(error)
            return failed

    def may_fall_back(self, error: BaseException | None) -> bool:
        """Never for a refused grammar, which the engine's backend would silently under-enforce."""
        return self.options.fallback and isinstance(error, mc.DaemonError) and not self.is_connected

    def close(self) -> None:
        self.is_closed = True
        if self.client is not None:
            self.client.close()

    def _connect(self) -> mc.Client:
        client = self._dial()
        client._session.is_shadow = self.options.shadow
        return client

    def _keep_trying(self) -> None:
        while self.client is None and not self.is_closed:
            try:
                self.client = self._connect()
                logger.warning("connected to maskd at %s", self.client.address)
            except mc.MaskdError as error:
                if not isinstance(error, mc.DaemonUnavailable):
                    logger.warning("could not connect to maskd: %s", error)
                    time.sleep(_CONNECT_SECONDS)
        if self.is_closed:
            self.close()


def _steerable_or_not(start: Callable[..., Future[mc.Grammar]]) -> Future[mc.Grammar]:
    """Compiles a grammar as steerable, or else plainly. Its output may then be cut off as usual."""
    result: Future[mc.Grammar] = Future()

    def follow(compiling: Future[mc.Grammar], is_last: bool) -> None:
        result.add_done_callback(lambda _: compiling.cancel())
        compiling.add_done_callback(lambda _: finish(compiling, is_last))

    def finish(compiled: Future[mc.Grammar], is_last: bool) -> None:
        with contextlib.suppress(InvalidStateError):
            try:
                if not is_last and isinstance(compiled.exception(), mc.GrammarError):
                    follow(start(), is_last=True)
                else:
                    result.set_result(compiled.result())
            except Exception as error:
                result.set_exception(error)

    follow(start(steerable=True), is_last=False)
    return result
