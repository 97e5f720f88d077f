"""Getting the scheduler's counts to the process that serves /metrics."""

import atexit
import contextlib
import json
import os
import shutil
import socket
import threading
from collections.abc import Mapping
from functools import cache

from maskd_client import _metrics
from maskd_client._transport.targets import private_folder

_VARIABLE = "MASKD_VLLM_RELAY"
# So many fit in a datagram, however long their labels are.
_SERIES_AT_ONCE = 32


@cache
def listen() -> None:
    """Call it before the scheduler's process starts, which inherits the address."""
    _metrics.publish(_metrics.to_prometheus)
    folder = private_folder("maskd-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    receiver = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    receiver.bind(f"{folder}/counts")
    os.environ[_VARIABLE] = receiver.getsockname()

    def receive() -> None:
        while True:
            _metrics.to_prometheus(json.loads(receiver.recv(1 << 16)))

    threading.Thread(target=receive, name="maskd-relay", daemon=True).start()


def send() -> None:
    """Publishes the counts of a scheduler's or a worker's process.

    With several API servers there is no relay, and vLLM gathers every process's counters.
    """
    address = os.environ.get(_VARIABLE)

    def relay(added: Mapping[str, float]) -> None:
        series = list(added.items())
        sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        with sender, contextlib.suppress(OSError):
            for start in range(0, len(series), _SERIES_AT_ONCE):
                some = dict(series[start : start + _SERIES_AT_ONCE])
                sender.sendto(json.dumps(some).encode(), address or "")

    _metrics.publish(relay if address else _metrics.to_prometheus)
