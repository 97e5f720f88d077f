"""A daemon process for a test. Engines' environments import this too, so it needs only psutil."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


class Daemon:
    """`maskd serve` as an operator would run it, with its log in a file."""

    def __init__(self, *flags, env=None, listen=1, python=sys.executable):
        self._folder = tempfile.TemporaryDirectory(prefix="maskd-")
        self.folder = Path(self._folder.name)
        self.target = f"unix:{self.folder}/d.sock"
        command = [python, "-m", "maskd", "serve", "--listen", self.target]
        self._command = [*command, "--table-dir", self.folder, "--log-level", "debug", *flags]
        self._env, self._listen = env, listen
        self.start()

    def start(self):
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(
                self._command, stdout=subprocess.PIPE, stderr=log, env=self._env, text=True
            )
        with self.process.stdout:
            self.addresses = [self.process.stdout.readline().strip() for _ in range(self._listen)]

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def log(self):
        return (self.folder / "log").read_text()

    def open_sequences(self):
        command = [self._command[0], "-m", "maskd", "status", "--json", "--target", self.target]
        return json.loads(subprocess.check_output(command))[0]["open_sequences"]

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def workers(self, aside=None):
        """`aside` chooses by whether they hold grammars that were set aside, and so are nice."""
        started = {int(pid) for pid in re.findall(r"worker (\d+) started", self.log())}
        found, usual = [], psutil.Process(self.process.pid).nice()
        for child in self.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.pid in started and aside in (None, child.nice() > usual):
                    found.append(child)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)
        with contextlib.suppress(psutil.Error):
            psutil.Process(self.process.pid).resume()
        self.process.wait(30)
        self._folder.cleanup()


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def learn(client):
    """Waits until its cache has every state that it has asked for. A busy machine delays them."""
    assert client._session.fetcher.settle(200)
