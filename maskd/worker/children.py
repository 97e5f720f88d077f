"""The main functions of a tokenizer's workers, compilers and deriver."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from maskd.automaton.tokens.repeat_filter import repeat_filter_of
from maskd.backends.base import Compiled
from maskd.backends.compile import Backends, compile_spec
from maskd.grammar.spec import LLGUIDANCE, Refused, Spec
from maskd.tokens.splitter import Splitter
from maskd.tokens.vocab import Vocab
from maskd.worker import confine
from maskd.worker.messages import (
    OUT_OF_MEMORY,
    AsCompiler,
    AsDeriver,
    AsWorker,
    Compile,
    Forget,
    Load,
    Order,
    Pipe,
    Progress,
)
from maskd.worker.scheduler import Scheduler
from maskd.worker.sequence.distinct_keys import key_reader_of
from maskd.worker.worker import Worker

# Compilers, the deriver and set-aside workers run at this niceness, so that steps come first.
_NICENESS = 10
# A compiler is replaced once it has grown by this much, so that --compile-memory means about the
# same for every compile.
_MAX_KEPT_BYTES = 256 << 20
# The deriver is replaced at this growth. Its graphs are derived again as clients ask for them.
_MAX_DERIVER_BYTES = 768 << 20
_GC_THRESHOLD = 100_000
# For warming up a compiler: each type of value, and the common formats that are slow to set up.
_WARM_UP_VALUES: dict[str, Any] = {
    "any": {},
    "whole": {"type": "integer"},
    "real": {"type": "number"},
    "either": {"oneOf": [{"type": "integer", "format": name} for name in ("int32", "int64")]},
    "short": {"type": "string", "maxLength": 99},
}
_WARM_UP_VALUES |= {
    name: {"type": "string", "format": name} for name in ("uri", "uuid", "date-time")
}
_WARM_UP_TOOL = {"name": "f", "parameters": {"properties": _WARM_UP_VALUES}}
_WARM_UP_TOOLS = json.dumps([json.dumps([_WARM_UP_TOOL]), "", True, "hermes", ""])
_QUIET_SECONDS = 0.2
_TIDY_AFTER_SECONDS = 0.25
_LOADERS = 16
# How long a thread that loads a grammar may hold the GIL while a step waits.
_SWITCH_SECONDS = 0.0005
# Lowering takes some ten frames for each level of a schema.
_RECURSION_LIMIT = 10_000
# llguidance recurses once per member of an object. Only the stack that is used takes memory.
_STACK_BYTES = 256 << 20


class Shared(NamedTuple):
    """What the forker has set up, and each child starts with."""

    vocab: Vocab
    backends: Backends
    splitter: Splitter | None
    progress: Sequence[Progress]

    @classmethod
    def load(cls, vocab: Vocab, progress: Sequence[Progress]) -> Shared:
        backends = Backends(vocab)
        # Nearly every grammar is llguidance's. xgrammar is loaded by the children that need it.
        backends[LLGUIDANCE]
        repeat_filter_of(vocab)
        key_reader_of(vocab)
        vocab.speller(vocab.ban(frozenset()).tokens)
        return cls(vocab, backends, Splitter(vocab) if vocab.tokenizer_json else None, progress)


def run(order: Order, shared: Shared, sockets: list[socket.socket]) -> None:
    sys.setrecursionlimit(_RECURSION_LIMIT)
    threading.stack_size(_STACK_BYTES)
    pipes = list(map(Pipe, sockets))
    with contextlib.suppress(EOFError, ConnectionError):
        pipes[-1].send(os.getpid())
        if not isinstance(order, AsWorker) or order.is_aside:
            os.nice(_NICENESS)
        if isinstance(order, AsWorker):
            _run_worker(order, shared, *pipes)
        elif isinstance(order, AsCompiler):
            _with_a_deep_stack(lambda: _run_compiler(order, shared, *pipes))
        else:
            _with_a_deep_stack(lambda: _run_deriver(order, shared, *pipes))


def _run_worker(order: AsWorker, shared: Shared, pipe: Pipe, load_pipe: Pipe) -> None:
    worker = Worker(shared.vocab, shared.splitter, shared.progress[order.slot], order)
    receiving, answering = threading.Lock(), threading.Lock()

    def load_grammar(load: Load) -> None:
        reason = None
        try:
            worker.load(load, shared.backends[load.compiled.backend])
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

    # Loads have their own socket and threads, so they block neither steps nor each other.
    for _ in range(_LOADERS):
        threading.Thread(target=load_grammars, daemon=True).start()
    gc.callbacks.append(worker.on_collection)
    sys.setswitchinterval(_SWITCH_SECONDS)
    # The worker stops a sequence between two calls. This stops one call that takes it all.
    confine.limit_growth(2 * (order.memory + order.cache_bytes))
    scheduler, has_closed = Scheduler(worker), False
    while True:
        if has_closed and scheduler.idle and not pipe.has_input(_TIDY_AFTER_SECONDS):
            worker.memory.tidy()
            has_closed = False
        if nap := scheduler.nap():
            pipe.has_input(nap)
        message = pipe.receive(wait=scheduler.idle)
        has_closed |= isinstance(message, Forget)
        reply = scheduler.work() if message is None else scheduler.take(message)
        if reply is not None:
            pipe.send(reply)


def _run_compiler(limits: AsCompiler, shared: Shared, pipe: Pipe) -> None:
    def answer(request: Compile) -> Compiled | Refused:
        try:
            return compile_spec(
                request.spec, shared.vocab, shared.backends, limits.nesting, request.may_defer
            )
        except Refused as refusal:
            return refusal
        except RecursionError:
            return Refused("the grammar is nested too deeply")
        except MemoryError:
            # Nothing can be allocated here, while the traceback still holds the compile's objects.
            pass
        # The libraries raise all kinds of things on odd input.
        except Exception as error:
            return Refused(f"the compiler failed on this grammar: {error!r:.300}")
        gc.collect()
        return Refused(OUT_OF_MEMORY, "compile-memory")

    # Warm up, so that no user's grammar pays for lazy initialization. Skip that if requests are
    # already waiting, as they are after a restart.
    if not pipe.has_input(_QUIET_SECONDS):
        answer(Compile(Spec("json_schema", '{"type": "string"}'), may_defer=False))
        answer(Compile(Spec("tools", _WARM_UP_TOOLS, key_order="any"), may_defer=False))
    _answer_all(pipe, answer, limits.memory, min(_MAX_KEPT_BYTES, limits.memory // 4))


def _run_deriver(order: AsDeriver, shared: Shared, pipe: Pipe) -> None:
    # Imported here, where no step waits for it. In the fork server it would delay every worker.
    from maskd.worker.deriver.deriver import Deriver

    deriver = Deriver(shared.vocab, shared.backends, shared.splitter)
    _answer_all(pipe, deriver.answer, _MAX_DERIVER_BYTES + order.memory, _MAX_DERIVER_BYTES)


def _answer_all(
    pipe: Pipe, answer: Callable[[Any], object], max_growth: int, max_kept: int
) -> None:
    """Sends each result, and whether this process should now be replaced."""
    gc.freeze()
    # Collect rarely: most objects last as long as their compile or graph, so walking them is waste.
    gc.set_threshold(_GC_THRESHOLD)
    confine.limit_growth(max_growth)
    grown = confine.data_bytes() + max_kept
    while True:
        pipe.send((answer(pipe.receive()), confine.data_bytes() > grown))


def _with_a_deep_stack(work: Callable[[], None]) -> None:
    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()
