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
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from maskd.backends.base import Compiled, Vocab
from maskd.grammar.spec import Refused, Spec
from maskd.worker.messages import Forget, Load, Pipe

# Imported once by the fork server, so that a child starts in milliseconds, not seconds.
PRELOAD = ["maskd.backends.compile", "maskd.worker.worker", __name__]

_COMPILER_NICENESS = 10
_LOADERS = 16
# Lowering takes some ten frames for each level of a schema.
_RECURSION_LIMIT = 10_000
# llguidance recurses once per member of an object. Only what is touched takes memory.
_STACK_BYTES = 256 << 20


def warm_up() -> None:
    """Does nothing; once it has run, the fork server has finished its imports."""


def run_worker(
    steps: socket.socket, loads: socket.socket, vocab: Vocab, busy_with: ctypes.c_uint64
) -> None:
    from maskd.backends.compile import load_backends
    from maskd.worker.worker import Worker

    _follow_the_server()
    pipe, load_pipe = Pipe(steps), Pipe(loads)
    try:
        backends, worker = load_backends(vocab), Worker(vocab, busy_with)
    except Exception as error:
        load_pipe.send(str(error))
        return
    # A collection that walks torch's and the vocabulary's objects would stall a step.
    gc.freeze()
    threading.stack_size(_STACK_BYTES)
    answering = threading.Lock()

    def load_grammar(load: Load) -> None:
        reason = None
        try:
            worker.load(load, backends[load.compiled.backend])
        except Exception as error:
            reason = repr(error)
        with answering, contextlib.suppress(ConnectionError):
            load_pipe.send((load.grammar, reason))

    def load_grammars() -> None:
        # A socket and threads of their own keep loads off the step path, and off each other's.
        with contextlib.suppress(EOFError, ConnectionError):
            threads = ThreadPoolExecutor(_LOADERS)
            load_pipe.send(None)
            while True:
                threads.submit(load_grammar, load_pipe.receive())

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
    from maskd.backends.compile import compile_spec, load_backends

    _follow_the_server()
    # Steps come first when cores are scarce.
    os.nice(_COMPILER_NICENESS)
    sys.setrecursionlimit(_RECURSION_LIMIT)
    pipe, backends = Pipe(requests), load_backends(vocab)
    # Whatever is set up on first use should not fall on a user's grammar.
    with contextlib.suppress(Refused):
        compile_spec(Spec("json_schema", '{"type": "string"}'), backends)
    gc.freeze()

    def answer(spec: Spec) -> Compiled | Refused:
        try:
            return compile_spec(spec, backends)
        except Refused as refusal:
            return refusal
        except RecursionError:
            return Refused("the grammar is nested too deeply")

    threading.stack_size(_STACK_BYTES)
    with contextlib.suppress(EOFError, ConnectionError), ThreadPoolExecutor(1) as thread:
        pipe.send(None)
        while True:
            pipe.send(thread.submit(answer, pipe.receive()).result())


def _follow_the_server() -> None:
    """Leaves Ctrl-C to the server, and dies with it even while native code is running."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    server = multiprocessing.parent_process()
    assert server is not None

    def wait() -> None:
        server.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
