"""The main functions of the child processes.

Each first sends None once it is ready, or the reason why it cannot use the tokenizer.
The server imports this module to name them, so the libraries are imported inside.
"""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import socket
import threading

from maskd.backends.base import Backend, Compiled, Vocab
from maskd.grammar.spec import Refused, Spec
from maskd.worker.messages import Forget, Load, Pipe

# Imported once by the fork server, so that a child starts in milliseconds, not seconds.
PRELOAD = ["maskd.backends.xgrammar", "maskd.worker.worker", __name__]

_COMPILER_NICENESS = 10


def warm_up() -> None:
    """Does nothing; once it has run, the fork server has finished its imports."""


def run_worker(
    steps: socket.socket, loads: socket.socket, vocab: Vocab, busy_with: ctypes.c_uint64
) -> None:
    from maskd.backends.xgrammar import XgrammarBackend
    from maskd.worker.worker import Worker

    _follow_the_server()
    pipe, load_pipe = Pipe(steps), Pipe(loads)
    try:
        backend, worker = XgrammarBackend(vocab), Worker(vocab, busy_with)
    except Exception as error:
        load_pipe.send(str(error))
        return
    # A collection that walks torch's and the vocabulary's objects would stall a step.
    gc.freeze()

    def load_grammars() -> None:
        # A thread and a socket of its own keep loading off the step path.
        with contextlib.suppress(EOFError, ConnectionError):
            load_pipe.send(None)
            while True:
                load: Load = load_pipe.receive()
                try:
                    worker.grammars[load.grammar] = backend.load(load.compiled)
                except Exception as error:
                    load_pipe.send(repr(error))
                else:
                    load_pipe.send(None)

    threading.Thread(target=load_grammars, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            message = pipe.receive()
            if isinstance(message, Forget):
                worker.forget(message)
            else:
                for reply in worker.run(message):
                    pipe.send(reply)


def run_compiler(requests: socket.socket, vocab: Vocab) -> None:
    from maskd.backends.xgrammar import XgrammarBackend

    _follow_the_server()
    # Steps come first when cores are scarce.
    os.nice(_COMPILER_NICENESS)
    pipe, backend = Pipe(requests), XgrammarBackend(vocab)
    gc.freeze()
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send(None)
        while True:
            pipe.send(_compile(backend, pipe.receive()))


def _compile(backend: Backend, spec: Spec) -> Compiled | Refused:
    if spec.backend not in ("", "xgrammar"):
        return Refused(f"unknown backend {spec.backend!r}; use 'auto' or 'xgrammar'")
    try:
        return backend.compile(spec)
    except Refused as refusal:
        return refusal
    except RecursionError:
        return Refused("the grammar is nested too deeply")


def _follow_the_server() -> None:
    """Leaves Ctrl-C to the server, and dies with it even while native code is running."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    server = multiprocessing.parent_process()
    assert server is not None

    def wait() -> None:
        server.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
