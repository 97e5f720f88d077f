"""The main functions of the child processes.

Each first sends None once it is ready, or the reason why it cannot use the tokenizer.
The server imports this module to name them, so the libraries are imported inside.
"""

import contextlib
import gc
import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from maskd.backends.base import Compiled
from maskd.grammar.spec import Refused, Spec
from maskd.tokens.vocab import Vocab
from maskd.worker import confine
from maskd.worker.messages import Compile, CompilerLimits, Forget, Load, Pipe, Progress

# Imported once by the fork server, so that a child starts in milliseconds, not seconds.
PRELOAD = [
    "maskd.backends.compile",
    "maskd.worker.worker",
    "maskd.worker.deriver.deriver",
    __name__,
]

OUT_OF_MEMORY = "compiling ran out of memory (--compile-memory)"

# Steps come first when cores are scarce.
_NICENESS = 10
# A compiler is replaced once it has kept this much, so that a limit means the same for all.
_MAX_KEPT_BYTES = 256 << 20
# So is the deriver. Its graphs are then derived again as clients ask for them.
_MAX_DERIVER_BYTES = 768 << 20
_COMPILER_GC_THRESHOLD = 100_000
# Any value of each type, and the formats that are both common and slow to set up.
_VALUES: dict[str, Any] = {
    "any": {},
    "whole": {"type": "integer"},
    "short": {"type": "string", "maxLength": 99},
}
_VALUES |= {name: {"type": "string", "format": name} for name in ("uri", "uuid", "date-time")}
_TOOL = {"name": "f", "parameters": {"properties": _VALUES}}
_SOME_TOOLS = json.dumps([json.dumps([_TOOL]), "", True, "hermes", ""])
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
    receiving, answering = threading.Lock(), threading.Lock()

    def load_grammar(load: Load) -> None:
        reason = None
        try:
            worker.load(load, backends[load.compiled.backend])
        except Exception as error:
            reason = type(error).__name__
        with answering, contextlib.suppress(ConnectionError):
            load_pipe.send((load.grammar, reason))

    def load_grammars() -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                with receiving:
                    load = load_pipe.receive()
                load_grammar(load)

    # A socket and threads of their own keep loads off the step path, and off each other's.
    for _ in range(_LOADERS):
        threading.Thread(target=load_grammars, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        load_pipe.send(None)
        while True:
            message = pipe.receive()
            if isinstance(message, Forget):
                worker.forget(message)
            else:
                for reply in worker.run(message):
                    pipe.send(reply)


def run_compiler(requests: socket.socket, vocab: Vocab, limits: CompilerLimits) -> None:
    from maskd.backends.compile import compile_spec, load_backends

    def answer(request: Compile) -> Compiled | Refused:
        try:
            return compile_spec(request.spec, vocab, backends, limits.nesting, request.may_defer)
        except Refused as refusal:
            return refusal
        except RecursionError:
            return Refused("the grammar is nested too deeply")
        except MemoryError:
            return Refused(OUT_OF_MEMORY)
        # The libraries raise all kinds of things on odd input.
        except Exception as error:
            return Refused(f"the compiler failed on this grammar: {error!r:.300}")

    def serve() -> None:
        # Whatever is set up on first use should not fall on a user's grammar.
        answer(Compile(Spec("json_schema", '{"type": "string"}'), may_defer=False))
        answer(Compile(Spec("tools", _SOME_TOOLS, key_order="any"), may_defer=False))
        # A compile makes many objects that live to its end, and each collection would walk them.
        gc.set_threshold(_COMPILER_GC_THRESHOLD)
        _answer_all(requests, answer, limits.memory, min(_MAX_KEPT_BYTES, limits.memory // 4))

    os.nice(_NICENESS)
    backends = load_backends(vocab)
    _with_a_deep_stack(serve)


def run_deriver(requests: socket.socket, vocab: Vocab, memory: int) -> None:
    from maskd.worker.deriver.deriver import Deriver

    os.nice(_NICENESS)
    answer, most = Deriver(vocab).answer, _MAX_DERIVER_BYTES
    _with_a_deep_stack(lambda: _answer_all(requests, answer, most + memory, most))


def _answer_all(
    requests: socket.socket, answer: Callable[[Any], object], max_growth: int, max_kept: int
) -> None:
    """Sends each result, and whether this process should now be replaced."""
    pipe = Pipe(requests)
    gc.freeze()
    confine.limit_growth(max_growth)
    grown = confine.data_bytes() + max_kept
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send(None)
        while True:
            pipe.send((answer(pipe.receive()), confine.data_bytes() > grown))


def _with_a_deep_stack(work: Callable[[], None]) -> None:
    sys.setrecursionlimit(_RECURSION_LIMIT)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()
