"""What a decode step costs the engine's process: CPU time, and the wait after its forward pass.

Both sides replay the same documents. Applying masks to logits is left out of both.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np
import xgrammar as xgr

import maskd_client as mc
from maskd.bench import corpus

FORWARD_SECONDS = 0.010

_ROUNDS = 5


class Document(NamedTuple):
    grammar: mc.Grammar
    peer_grammar: xgr.CompiledGrammar
    tokens: list[int]


class _Engine(Protocol):
    def begin(self) -> Callable[[], object]:
        """Asks for the batch's masks, and returns what waits for them."""

    def sample(self) -> None:
        """Takes each row's next token, and refills the rows that end."""


def prepare(client: mc.Client, tokenizer: Any, cases: list[corpus.Case]) -> list[Document]:
    """Compiles on both sides, and keeps the documents that both accept."""
    compiler = xgr.GrammarCompiler(xgr.TokenizerInfo.from_huggingface(tokenizer))
    documents = []
    for case in cases:
        try:
            grammar = client.compile(mc.JsonSchema(case.schema))
            peer = compiler.compile_json_schema(case.schema, any_whitespace=False)
        except (ValueError, RuntimeError):
            continue
        for document in case.documents:
            tokens, matcher = corpus.encode(tokenizer, document), xgr.GrammarMatcher(peer)
            if corpus.accepts(client, grammar, tokens) and all(map(matcher.accept_token, tokens)):
                documents.append(Document(grammar, peer, tokens))
    return documents


def measure(client: mc.Client, documents: list[Document], batch: int, steps: int) -> dict[str, Any]:
    """Rounds alternate between the sides, so that noise falls on both."""
    with ThreadPoolExecutor(1) as thread:
        ours = _Maskd(client, documents, batch, jump=False)
        back_to_back: dict[str, _Engine] = {
            "maskd": ours,
            "maskd_jump": _Maskd(client, documents, batch, jump=True),
            "xgrammar": _Xgrammar(documents, batch, client.vocab_size, None),
        }
        overlapped: dict[str, _Engine] = {
            "maskd": ours,
            "xgrammar": _Xgrammar(documents, batch, client.vocab_size, thread),
        }
        per_round = max(1, steps // _ROUNDS)
        for engine in [*back_to_back.values(), overlapped["xgrammar"]]:
            _cpu_per_step(engine, per_round)
        cpu: dict[str, list[float]] = {name: [] for name in back_to_back}
        waits: dict[str, list[float]] = {name: [] for name in overlapped}
        for _ in range(_ROUNDS):
            for name, engine in back_to_back.items():
                cpu[name].append(_cpu_per_step(engine, per_round))
            for name, engine in overlapped.items():
                waits[name] += [_wait_left(engine) for _ in range(per_round)]
    cpu_ms = {name: 1000 * statistics.median(times) for name, times in cpu.items()}
    return {
        "batch": batch,
        "cpu_ms": cpu_ms,
        "cpu_ratio": cpu_ms["maskd"] / cpu_ms["xgrammar"],
        "wait_ms": {
            name: {"median": 1000 * np.median(times), "p99": 1000 * np.percentile(times, 99)}
            for name, times in waits.items()
        },
    }


def _cpu_per_step(engine: _Engine, steps: int) -> float:
    # Process time covers every thread, gRPC's included.
    began = time.process_time()
    for _ in range(steps):
        engine.begin()()
        engine.sample()
    return (time.process_time() - began) / steps


def _wait_left(engine: _Engine) -> float:
    wait = engine.begin()
    time.sleep(FORWARD_SECONDS)
    began = time.perf_counter()
    wait()
    waited = time.perf_counter() - began
    engine.sample()
    return waited


def _staggered(documents: Iterator[Document], batch: int) -> list[tuple[Document, int]]:
    """Rows start at different depths, as in a server that has been running."""
    rows = itertools.islice(documents, batch)
    return [(doc, (row * 37) % len(doc.tokens)) for row, doc in enumerate(rows)]


class _Maskd:
    def __init__(self, client: mc.Client, documents: list[Document], batch: int, jump: bool):
        self._client, self._jump = client, jump
        self._documents = itertools.cycle(documents)
        self._seqs: list[mc.Sequence] = []
        self._left: list[list[int]] = []
        for document, done in _staggered(self._documents, batch):
            self._seqs.append(client.open(document.grammar))
            self._seqs[-1].accept(document.tokens[:done])
            self._left.append(document.tokens[done:][::-1])

    def begin(self) -> Callable[[], object]:
        step = self._client.step(self._seqs, jump=self._jump)
        if self._jump:
            for left, span in zip(self._left, step.forced(), strict=True):
                if span:
                    del left[-len(span) :]
        return step.wait

    def sample(self) -> None:
        for row, left in enumerate(self._left):
            seq = self._seqs[row]
            try:
                seq.accept([left.pop() if left else -1])
            except mc.TokenRejected:
                # In rare documents a span differs from the tokenizer's split; the row restarts.
                if seq.error is not None and not isinstance(seq.error, mc.TokenRejected):
                    raise seq.error from None
                left.clear()
            if not left:
                seq.close()
                document = next(self._documents)
                self._seqs[row] = self._client.open(document.grammar)
                left += reversed(document.tokens)


class _Xgrammar:
    """Its batch calls on one thread, which is its cheapest way in CPU time."""

    def __init__(
        self, documents: list[Document], batch: int, width: int, thread: ThreadPoolExecutor | None
    ) -> None:
        self._documents, self._thread = itertools.cycle(documents), thread
        self._batch = xgr.BatchGrammarMatcher(max_threads=1)
        self._bitmask = xgr.allocate_token_bitmask(batch, width)
        self._matchers: list[xgr.GrammarMatcher] = []
        self._left: list[list[int]] = []
        for document, done in _staggered(self._documents, batch):
            self._matchers.append(xgr.GrammarMatcher(document.peer_grammar))
            for token in document.tokens[:done]:
                self._matchers[-1].accept_token(token)
            self._left.append(document.tokens[done:][::-1])

    def begin(self) -> Callable[[], object]:
        return self._thread.submit(self._fill).result if self._thread else self._fill

    def sample(self) -> None:
        tokens = [left.pop() for left in self._left]
        if not all(self._batch.batch_accept_token(self._matchers, tokens)):
            raise RuntimeError("xgrammar rejected a token of a document that it had accepted")
        for row, left in enumerate(self._left):
            if not left:
                document = next(self._documents)
                self._matchers[row] = xgr.GrammarMatcher(document.peer_grammar)
                left += reversed(document.tokens)

    def _fill(self) -> None:
        self._batch.batch_fill_next_token_bitmask(self._matchers, self._bitmask)
