"""A daemon that belongs to one program."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator

_EXIT_TIMEOUT = 15.0


@contextlib.contextmanager
def private_daemon(*flags: str) -> Iterator[str]:
    """Runs a daemon on a socket of its own, and yields the target to connect to.

    `flags` are those of `maskd serve`. The daemon ends with the block, or with this
    process. Raises DaemonUnavailable if it cannot start.
    """
    with started(*flags) as (target, _):
        yield target


@contextlib.contextmanager
def started(*flags: str) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """As `private_daemon`, with its process."""
    # Imported late: workers fork from a process that imports this package, and gRPC must
    # stay out of it.
    from maskd_client import DaemonUnavailable
    from maskd_client._transport.targets import private_folder

    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder := private_folder("maskd-"), ignore_errors=True)
        target = f"unix:{folder}/maskd.sock"
        command = [sys.executable, "-P", "-m", "maskd", "serve", "--listen", target]
        daemon = subprocess.Popen(
            [*command, "--exit-with-stdin", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"MASKD_LOG_LEVEL": "warning", **os.environ},
            # Ctrl-C is for the program, which then leaves the block in good order.
            start_new_session=True,
        )
        assert daemon.stdin is not None
        assert daemon.stdout is not None
        try:
            if not daemon.stdout.readline():
                raise DaemonUnavailable(
                    f"the daemon exited with status {daemon.wait()}; its reason is on stderr"
                )
            yield target, daemon
        finally:
            daemon.send_signal(signal.SIGINT)
            try:
                daemon.wait(_EXIT_TIMEOUT)
            except subprocess.TimeoutExpired:
                daemon.kill()
                daemon.wait()
            daemon.stdin.close()
            daemon.stdout.close()
