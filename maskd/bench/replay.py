"""Simulated engines that replay documents, with maskd or with a library in process."""

import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np

import maskd_client as mc
from maskd.bench import corpus
from maskd.bench.peers import Peer, Start


class Document(NamedTuple):
    grammar: mc.Grammar
    starts: dict[str, Start]
    # A row is refilled where it would take its stop token, which glrmask does not know.
    tokens: list[int]


class Workload(NamedTuple):
    client: mc.Client
    peers: dict[str, Peer]
    documents: list[Document]

    def maskd(self, batch: int, jump: bool = False) -> "Maskd":
        return Maskd(self.client, self.documents, batch, jump)

    def peer(self, name: str, batch: int, thread: ThreadPoolExecutor | None = None) -> "InProcess":
        return InProcess(self, name, batch, thread)

    def steps_for_a_pass(self, batch: int) -> int:
        """Enough for every document to have been seen once."""
        lengths = [len(document.tokens) + 1 for document in self.documents]
        return sum(lengths) // batch + 1


class Engine(Protocol):
    def begin(self) -> Callable[[], object]:
        """Asks for the batch's masks, and returns what waits for them."""

    def sample(self) -> None:
        """Takes each row's next token, and refills the rows that end."""


def prepare(
    client: mc.Client, tokenizer: Any, peers: dict[str, Peer], cases: list[corpus.Case]
) -> Workload:
    """Compiles on every side, and keeps the documents that all accept."""
    documents = []
    for case in cases:
        try:
            grammar = client.compile(mc.JsonSchema(case.schema))
            starts = {name: peer.compile(case.schema) for name, peer in peers.items()}
        except (ValueError, RuntimeError):
            continue
        for document in case.documents:
            *tokens, stop = corpus.encode(tokenizer, document)
            if corpus.accepts(client, grammar, [*tokens, stop]) and all(
                _follows(peer, starts[name](), tokens) for name, peer in peers.items()
            ):
                documents.append(Document(grammar, starts, tokens))
    return Workload(client, peers, documents)


def run(engine: Engine, steps: int) -> float:
    """Seconds per step, with no forward pass between them."""
    began = time.perf_counter()
    for _ in range(steps):
        engine.begin()()
        engine.sample()
    return (time.perf_counter() - began) / steps


def _follows(peer: Peer, matcher: Any, tokens: list[int]) -> bool:
    return all(peer.accept([matcher], [token]) for token in tokens)


def _staggered(documents: Iterator[Document], batch: int) -> list[tuple[Document, int]]:
    """Rows start at different depths, as in a server that has been running."""
    rows = itertools.islice(documents, batch)
    return [(doc, (row * 37) % len(doc.tokens)) for row, doc in enumerate(rows)]


class Maskd:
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
        began = time.perf_counter()
        step = self.step = self._client.step(self._seqs, jump=self._jump)
        if self._jump:
            spans = step.forced()
            self.waited_for_spans = time.perf_counter() - began
            for left, span in zip(self._left, spans, strict=True):
                if span:
                    del left[-len(span) :]
        return step.wait

    def sample(self) -> None:
        seqs = self._seqs
        for row, left in enumerate(self._left):
            if left:
                try:
                    seqs[row].accept([left.pop()])
                    continue
                except mc.TokenRejected:
                    # In rare documents a span differs from the tokenizer's split.
                    if not isinstance(error := seqs[row].error, mc.TokenRejected):
                        raise error or RuntimeError from None
            seqs[row].close()
            document = next(self._documents)
            seqs[row] = self._client.open(document.grammar)
            left[:] = document.tokens[::-1]


class InProcess:
    def __init__(
        self, workload: Workload, name: str, batch: int, thread: ThreadPoolExecutor | None
    ) -> None:
        self._name, self._peer, self._thread = name, workload.peers[name], thread
        self._documents = itertools.cycle(workload.documents)
        self._matchers: list[Any] = []
        self._left: list[list[int]] = []
        for document, done in _staggered(self._documents, batch):
            self._matchers.append(document.starts[name]())
            _follows(self._peer, self._matchers[-1], document.tokens[:done])
            self._left.append(document.tokens[done:][::-1])
        self.bitmask = np.zeros((batch, (workload.client.vocab_size + 31) // 32), np.int32)
        self._fill = self._peer.filler(self._matchers, self.bitmask)

    def begin(self) -> Callable[[], object]:
        return self._thread.submit(self._fill).result if self._thread else self._fill

    def sample(self) -> None:
        going, tokens = [], []
        for row, left in enumerate(self._left):
            if left:
                going.append(self._matchers[row])
                tokens.append(left.pop())
            else:
                document = next(self._documents)
                self._matchers[row] = document.starts[self._name]()
                left += reversed(document.tokens)
        if going and not self._peer.accept(going, tokens):
            raise RuntimeError(f"{self._name} rejected a document that it had accepted")
