"""The main functions of the child processes.

Each first sends None once it is ready, or the reason why it cannot use the tokenizer.
The server imports this module to name them, so the libraries are imported inside.
"""

import contextlib
import gc
import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from maskd.backends.base import Compiled
from maskd.grammar.spec import Refused, Spec
from maskd.tokens.vocab import Vocab
from maskd.worker import confine
from maskd.worker.messages import CompilerLimits, Forget, Load, Pipe, Progress

# Imported once by the fork server, so that a child starts in milliseconds, not seconds.
PRELOAD = [
    "maskd.backends.compile",
    "maskd.worker.worker",
    "maskd.worker.deriver.deriver",
    __name__,
]

OUT_OF_MEMORY = "compiling ran out of memory (--compile-memory)"

_COMPILER_NICENESS = 10
_DERIVER_NICENESS = 10
# A compiler is replaced once it has kept this much, so that a limit means the same for all.
_MAX_KEPT_BYTES = 256 << 20
# So is the deriver. Its graphs are then derived again as clients ask for them.
_MAX_DERIVER_BYTES = 768 << 20
_LOADERS = 16
# Lowering takes some ten frames for each level of a schema.
_RECURSION_LIMIT = 10_000
# llguidance recurses once per member of an object. Only what is touched takes memory.
_STACK_BYTES = 256 << 20


def warm_up() -> None:
    """Does nothing; once it has run, the fork server has finished its imports."""


def run_child(quiet: bool, target: Callable[..., None], *args: object) -> None:
    confine.follow_the_server()
    if quiet:
        confine.silence()
    target(*args)


def run_worker(
    steps: socket.socket, loads: socket.socket, vocab: Vocab, progress: Progress
) -> None:
    from maskd.backends.compile import load_backends
    from maskd.worker.worker import Worker

    pipe, load_pipe = Pipe(steps), Pipe(loads)
    try:
        backends, worker = load_backends(vocab), Worker(vocab, progress)
    except Exception as error:
        load_pipe.send(f"bad tokenizer: {error}")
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
            reason = type(error).__name__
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


def run_compiler(requests: socket.socket, vocab: Vocab, limits: CompilerLimits) -> None:
    """Answers each Spec with its result, and whether this process should now be replaced."""
    from maskd.backends.compile import compile_spec, load_backends

    # Steps come first when cores are scarce.
    os.nice(_COMPILER_NICENESS)
    sys.setrecursionlimit(_RECURSION_LIMIT)
    pipe, backends = Pipe(requests), load_backends(vocab)

    def answer(spec: Spec) -> Compiled | Refused:
        try:
            return compile_spec(spec, vocab, backends, limits.nesting)
        except Refused as refusal:
            return refusal
        except RecursionError:
            return Refused("the grammar is nested too deeply")
        except MemoryError:
            return Refused(OUT_OF_MEMORY)
        # The libraries raise all kinds of things on odd input.
        except Exception as error:
            return Refused(f"the compiler failed on this grammar: {error!r:.300}")

    threading.stack_size(_STACK_BYTES)
    with contextlib.suppress(EOFError, ConnectionError), ThreadPoolExecutor(1) as thread:
        # Whatever is set up on first use should not fall on a user's grammar.
        thread.submit(answer, Spec("json_schema", '{"type": "string"}')).result()
        gc.freeze()
        confine.limit_growth(limits.memory)
        grown = confine.data_bytes() + min(_MAX_KEPT_BYTES, limits.memory // 4)
        pipe.send(None)
        while True:
            result = thread.submit(answer, pipe.receive()).result()
            pipe.send((result, confine.data_bytes() > grown))


def run_deriver(requests: socket.socket, vocab: Vocab, memory: int) -> None:
    """Answers each Derive with its result, and whether this process should now be replaced."""
    from maskd.worker.deriver.deriver import Deriver

    os.nice(_DERIVER_NICENESS)
    sys.setrecursionlimit(_RECURSION_LIMIT)
    pipe = Pipe(requests)
    threading.stack_size(_STACK_BYTES)
    with contextlib.suppress(EOFError, ConnectionError), ThreadPoolExecutor(1) as thread:
        deriver = thread.submit(Deriver, vocab).result()
        gc.freeze()
        # A backend is set up on first use, and must not count against a small --compile-memory.
        confine.limit_growth(_MAX_DERIVER_BYTES + memory)
        grown = confine.data_bytes() + _MAX_DERIVER_BYTES
        pipe.send(None)
        while True:
            result = thread.submit(deriver.answer, pipe.receive()).result()
            pipe.send((result, confine.data_bytes() > grown))
