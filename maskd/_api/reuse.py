"""What `generate` keeps between calls: a private daemon, and the last model and client."""

import atexit
import contextlib
import os
import subprocess
import threading
import weakref
from typing import Any

import maskd_client as mc
from maskd._api import models
from maskd._api.daemon import started


class Connection:
    """Closes its client once neither the cache nor a running call holds it."""

    def __init__(self, client: mc.Client, key: tuple[Any, ...]) -> None:
        self.client, self.key = client, key
        self.close = weakref.finalize(self, _close, client, os.getpid())


def _close(client: mc.Client, owner: int) -> None:
    if os.getpid() == owner:
        client.close()


def _versions(source: models.Checkpoint) -> list[tuple[int, ...]]:
    """Changes when a folder gets new weights, or when its name comes to mean another folder."""
    stats = [file.stat() for file in source.files()]
    return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in stats]


class Kept:
    def __init__(self) -> None:
        self._lock, self._cleanup = threading.Lock(), contextlib.ExitStack()
        self._daemon: tuple[str, subprocess.Popen[bytes]] | None = None
        self._tokenizer: tuple[Any, Any] | None = None
        self._model: tuple[Any, Any] | None = None
        self._connection: Connection | None = None

    def target(self) -> str:
        """The private daemon's address. A daemon that has died is started again."""
        with self._lock:
            if self._daemon is None or self._daemon[1].poll() is not None:
                self.close()
                self._daemon = self._cleanup.enter_context(started())
                # Registered last, so that it runs before the daemon's folder is removed.
                atexit.register(lambda: kept().close())
            return self._daemon[0]

    def tokenizer(self, source: models.Checkpoint, say: models.Say) -> Any:
        key = source.name, source.revision, _versions(source)
        with self._lock:
            if self._tokenizer is None or self._tokenizer[0] != key:
                self._tokenizer = key, models.load_tokenizer(source, say)
            return self._tokenizer[1]

    def model(self, source: models.Checkpoint, say: models.Say) -> Any:
        key = source, _versions(source)
        with self._lock:
            if self._model is None or self._model[0] != key:
                # Two models may not fit in memory.
                self._model = None
                self._model = key, models.load_model(source, say)
            return self._model[1]

    def connection(self, target: str, model: Any, tokenizer: Any, is_private: bool) -> Connection:
        # The client holds the tokenizer, so its id is not used again.
        width, stops = models.logits_width(model), models.stop_tokens(model, tokenizer)
        key = target, id(tokenizer), len(tokenizer), width, stops
        with self._lock:
            if self._connection is None or self._connection.key != key:
                client = models.connect(target, model, tokenizer, is_private)
                self._connection = Connection(client, key)
                if is_private:
                    # Closed explicitly: a traceback may keep the client alive, and it would try to
                    # reconnect.
                    self._cleanup.callback(self._connection.close)
            return self._connection

    def forget(self, connection: Connection) -> None:
        with self._lock:
            if self._connection is connection:
                self._connection = None

    def close(self) -> None:
        self._connection = self._daemon = None
        self._cleanup.close()


# By process: a forked child must neither use nor stop what its parent keeps.
_kept: dict[int, Kept] = {}


def kept() -> Kept:
    return _kept.setdefault(os.getpid(), Kept())
