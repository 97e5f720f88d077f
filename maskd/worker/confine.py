"""What every child process does to itself before it touches a grammar."""

import contextlib
import multiprocessing
import os
import resource
import signal
import threading
from pathlib import Path


def die_with_server() -> None:
    """Ignores SIGINT and SIGTERM, and exits when the server does, even from inside native code."""
    # A service manager may signal the whole group, and the server needs its workers to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    server = multiprocessing.parent_process()
    assert server is not None

    def wait() -> None:
        server.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def silence() -> None:
    """The libraries print pieces of grammars and outputs, which must stay out of the log."""
    with open(os.devnull, "w") as null:
        os.dup2(null.fileno(), 1)
        os.dup2(null.fileno(), 2)


def data_bytes() -> int:
    """The memory that RLIMIT_DATA counts, or 0 where the system does not say."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    return 0


def limit_growth(allowed: int) -> None:
    if used := data_bytes():
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        soft = used + allowed if hard == resource.RLIM_INFINITY else min(used + allowed, hard)
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # If the container runs out first, the kernel should pick this process.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
