"""Simulated engines that replay documents, with maskd or with a library in process."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np

import maskd_client as mc
from maskd.bench import corpus, variants
from maskd.bench.peers import Peer, Start

WARM_UP = 10


class Document(NamedTuple):
    grammar: mc.Grammar
    starts: dict[str, Start]
    # Without the stop token, which glrmask does not know.
    tokens: list[int]


class Workload(NamedTuple):
    client: mc.Client
    peers: dict[str, Peer]
    # Up to ten of each schema, in rounds. They are never timed.
    warm_up: list[list[Document]]
    documents: list[Document]
    # By side, the documents that come next. They start over only if the corpus is too plain.
    queues: dict[str, Iterator[Document]]

    def maskd(self, batch: int, jump: bool = False) -> "Maskd":
        return Maskd(self.client, self.queue("maskd"), batch, jump)

    def peer(self, name: str, batch: int, thread: ThreadPoolExecutor | None = None) -> "InProcess":
        return InProcess(self, name, batch, thread)

    def queue(self, side: str) -> Iterator[Document]:
        return self.queues.setdefault(side, itertools.cycle(self.documents))

    def narrowed(self, client: mc.Client, documents: list[Document]) -> "Workload":
        return self._replace(client=client, documents=documents, queues={})


class Engine(Protocol):
    def begin(self) -> Callable[[], object]:
        """Asks for the batch's masks, and returns what waits for them."""

    def sample(self) -> None:
        """Accepts each sequence's next token, and replaces the sequences that end."""


def prepare(
    client: mc.Client, tokenizer: Any, peers: dict[str, Peer], cases: list[corpus.Case], size: int
) -> Workload:
    """Compiles on every side, and makes about `size` tokens of documents that all accept."""
    compiled = []
    for case in cases:
        with contextlib.suppress(ValueError, RuntimeError):
            grammar = client.compile(mc.JsonSchema(case.schema))
            starts = {name: peer.compile(case.schema) for name, peer in peers.items()}
            compiled.append((case, grammar, starts))
    one_of_each = sum(len(corpus.encode(tokenizer, case.documents[0])) for case, *_ in compiled)
    rounds: list[list[Document]] = [[] for _ in range(WARM_UP + 1 + size // max(1, one_of_each))]
    for case, grammar, starts in compiled:
        places = iter(rounds)
        for document in variants.vary(case, len(rounds)):
            *tokens, stop = corpus.encode(tokenizer, document)
            if corpus.accepts(client, grammar, [*tokens, stop]) and all(
                _follows(peer, starts[name](), tokens) for name, peer in peers.items()
            ):
                next(places).append(Document(grammar, starts, tokens))
    timed = list(itertools.chain(*rounds[WARM_UP:]))
    return Workload(client, peers, rounds[:WARM_UP], timed, {})


def warm_client(workload: Workload) -> None:
    """After each round, waits for the missed states to arrive, as they would at a server's pace."""
    client = workload.client
    for documents in workload.warm_up:
        batch = [(client.open(document.grammar), document.tokens) for document in documents]
        for offset in itertools.count():
            if not (batch := [(seq, tokens) for seq, tokens in batch if offset <= len(tokens)]):
                break
            client.step([seq for seq, _ in batch]).wait()
            for seq, tokens in batch:
                seq.accept(tokens[offset : offset + 1])
        client._session.fetcher.settle(math.inf)


def warm_peers(workload: Workload) -> None:
    """The libraries build tables as they meet new states."""
    bitmask = np.zeros((1, (workload.client.vocab_size + 31) // 32), np.int32)
    for document in itertools.chain(*workload.warm_up):
        for name, peer in workload.peers.items():
            fill = peer.filler(matchers := [document.starts[name]()], bitmask)
            for token in document.tokens:
                fill()
                peer.accept(matchers, [token])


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
    """Sequences start at different offsets, as in a server that has been running."""
    first = itertools.islice(documents, batch)
    return [(doc, (index * 37) % len(doc.tokens)) for index, doc in enumerate(first)]


class Maskd:
    def __init__(self, client: mc.Client, documents: Iterator[Document], batch: int, jump: bool):
        self._client, self._jump = client, jump
        self._documents = documents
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
        for index, left in enumerate(self._left):
            if left:
                try:
                    seqs[index].accept([left.pop()])
                    continue
                except mc.TokenRejected:
                    # In rare documents a span differs from the tokenizer's split.
                    if not isinstance(error := seqs[index].error, mc.TokenRejected):
                        raise error or RuntimeError from None
            seqs[index].close()
            document = next(self._documents)
            seqs[index] = self._client.open(document.grammar)
            left[:] = document.tokens[::-1]


class InProcess:
    def __init__(
        self, workload: Workload, name: str, batch: int, thread: ThreadPoolExecutor | None
    ) -> None:
        self._name, self._peer, self._thread = name, workload.peers[name], thread
        self._documents = workload.queue(name)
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
        for index, left in enumerate(self._left):
            if left:
                going.append(self._matchers[index])
                tokens.append(left.pop())
            else:
                document = next(self._documents)
                self._matchers[index] = document.starts[self._name]()
                left += reversed(document.tokens)
        if going and not self._peer.accept(going, tokens):
            raise RuntimeError(f"{self._name} rejected a document that it had accepted")
