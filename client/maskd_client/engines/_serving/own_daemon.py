"""The daemon that an engine starts for itself, when no MASKD_TARGET names one.

The engine's first process starts it and restarts it, and its other processes inherit the address.
The daemon reads a pipe that only that first process holds, and stops when the pipe closes.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import subprocess
import threading
import time

from maskd_client import UsageError
from maskd_client._transport import targets
from maskd_client._transport.connection import logger
from maskd_client.engines._serving.options import Options

VARIABLE = "MASKD_OWN_DAEMON"

# These describe the engine, and would give the daemon its libraries or its identity.
_NOT_PASSED = ("PYTHONPATH", "PYTHONHOME", "PROMETHEUS_MULTIPROC_DIR", "OTEL_SERVICE_NAME")
_MISSING = (
    "MASKD_TARGET names no daemon, and there is no `maskd` on PATH to start one. To install it "
    "in an environment of its own, run this in a clone of maskd: "
    "`uv tool install . --excludes daemon-only.txt`, or `pipx install .`, which adds torch"
)
_STEADY_SECONDS = 10.0
_MAX_PAUSE_SECONDS = 30.0
_EXIT_SECONDS = 10.0

_starting = threading.Lock()


def target_for(options: Options) -> str:
    """Starts a daemon, unless the operator has named one or this engine has one. Raises UsageError.

    Call it before the engine starts its other processes.
    """
    if options.target:
        return options.target
    with _starting:
        path = os.environ.get(VARIABLE, "").removeprefix("unix:")
        # A process on another machine inherits the address, but cannot see its folder.
        if not os.path.isdir(os.path.dirname(path)):
            os.environ[VARIABLE] = _Keeper(["--cuda"] * (options.transport == "cuda_ipc")).target
        return os.environ[VARIABLE]


class _Keeper:
    def __init__(self, flags: list[str]) -> None:
        if (program := shutil.which("maskd")) is None:
            raise UsageError(_MISSING)
        self._folder = targets.private_folder(targets.OF_AN_ENGINE)
        self.target = f"unix:{self._folder}/maskd.sock"
        self._command = [os.path.abspath(program), "serve", f"--listen={self.target}"]
        self._command += ["--exit-with-stdin", *flags]
        self._variables = {k: v for k, v in os.environ.items() if k not in _NOT_PASSED}
        self._reading, self._writing = os.pipe()
        self._is_over, self._owner = threading.Event(), os.getpid()
        # A forked process that outlived the engine would otherwise keep the daemon alive.
        os.register_at_fork(after_in_child=self._close_pipe)
        if problem := self._start():
            self._close_pipe()
            shutil.rmtree(self._folder, ignore_errors=True)
            raise UsageError(f"{program} could not start a daemon: {problem}")
        atexit.register(self._stop)
        threading.Thread(target=self._keep, name="maskd-daemon", daemon=True).start()

    def _start(self) -> str | None:
        """Returns once it listens, or with the reason why it does not."""
        try:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            self._process = subprocess.Popen(
                self._command,
                stdin=self._reading,
                stdout=subprocess.PIPE,
                env=self._variables,
                # Ctrl-C is for the engine, whose last requests still need their masks.
                start_new_session=True,
            )
        except OSError as error:
            return str(error)
        assert self._process.stdout is not None
        with self._process.stdout as addresses:
            if addresses.readline():
                return None
        return f"it exited with status {self._process.wait()}, and its reason is in this log"

    def _keep(self) -> None:
        pause, problem = 0.0, None
        while True:
            began = time.monotonic()
            problem = problem or f"it exited with status {self._process.wait()}"
            if time.monotonic() - began > _STEADY_SECONDS:
                pause = 0.0
            if self._is_over.wait(pause):
                return
            logger.warning("starting maskd's daemon again: %s", problem)
            # One that keeps dying must not take a core for its starts.
            pause, problem = min(_MAX_PAUSE_SECONDS, 2 * pause + 0.25), self._start()

    def _close_pipe(self) -> None:
        if not self._is_over.is_set():
            self._is_over.set()
            os.close(self._writing)

    def _stop(self) -> None:
        if os.getpid() == self._owner:
            self._close_pipe()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            self._process.kill()
            shutil.rmtree(self._folder, ignore_errors=True)
