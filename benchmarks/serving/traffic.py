"""The benchmark's requests: schemas with documents that every side can generate."""

import itertools
import json
import random
from collections.abc import Iterator
from typing import Any

import xgrammar as xgr

import maskd_client as mc
from maskd import private_daemon
from maskd.bench import corpus, peers, variants

_REGULAR_SCHEMAS = 36
_DOCUMENTS_EACH = 200
_NEW_SCHEMAS = 1200
_TOKENS = range(16, 400)

Entry = tuple[str, list[list[int]]]


def make(tokenizer: Any, cases: list[corpus.Case]) -> dict[str, list[Entry]]:
    """Regular schemas have many documents each. New ones have one, and are sent once."""
    fresh = _distinct(cases)
    # A daemon of its own, so that the one under test has seen nothing.
    with private_daemon() as target, mc.connect(target, tokenizer, state_cache_bytes=0) as client:
        sieve = _Sieve(client, tokenizer)
        regular = (
            sieve.entry(case, variants.vary(case, _DOCUMENTS_EACH), _DOCUMENTS_EACH * 3 // 4)
            for case in fresh
            if sieve.entry(case, case.documents, 1)
        )
        new = (sieve.entry(case, case.documents[:1], 1) for case in fresh)
        return {
            "regular": list(itertools.islice(filter(None, regular), _REGULAR_SCHEMAS)),
            "new": list(itertools.islice(filter(None, new), _NEW_SCHEMAS)),
        }


def _distinct(cases: list[corpus.Case]) -> Iterator[corpus.Case]:
    """Once the corpus runs out, it comes again with other names for its properties."""
    shuffled = random.Random(0).sample(cases, len(cases))
    yield from shuffled
    for number in range(_NEW_SCHEMAS):
        yield from (variants.renamed(case, number) for case in shuffled)


class _Sieve:
    def __init__(self, client: mc.Client, tokenizer: Any) -> None:
        self._client, self._tokenizer = client, tokenizer
        self._llguidance = peers.Llguidance(tokenizer)
        # Whether it takes a text does not depend on the vocabulary, and a real one is slow.
        self._xgrammar = xgr.GrammarCompiler(xgr.TokenizerInfo([]))

    def entry(self, case: corpus.Case, documents: list[Any], at_least: int) -> Entry | None:
        encoded = [corpus.encode(self._tokenizer, document) for document in documents]
        if len(encoded := [tokens for tokens in encoded if len(tokens) in _TOKENS]) < at_least:
            return None
        try:
            start = self._llguidance.compile(case.schema)
            grammar = self._client.compile(mc.JsonSchema(case.schema))
            compiled = self._xgrammar.compile_json_schema(json.dumps(case.schema))
        except (ValueError, RuntimeError):
            return None
        decode = self._client.vocabulary.decode
        kept = [
            tokens
            for tokens in encoded
            if start().consume_tokens(tokens)
            and xgr.GrammarMatcher(compiled).accept_string(decode(tokens[:-1]))
        ]
        kept = self._with_its_own_spans(grammar, kept)
        return (json.dumps(case.schema), kept) if len(kept) >= at_least else None

    def _with_its_own_spans(
        self, grammar: mc.Grammar, documents: list[list[int]]
    ) -> list[list[int]]:
        """A recorded document cannot go on after a span that is split otherwise than it is."""
        going = [(self._client.open(grammar), tokens) for tokens in documents]
        kept = []
        while going:
            self._client.step([seq for seq, _ in going], jump=True).wait()
            still = []
            for seq, tokens in going:
                if len(log := seq.tokens) < len(tokens) and log == tokens[: len(log)]:
                    try:
                        seq.accept([tokens[len(log)]])
                    except mc.TokenRejected:
                        continue
                    if not seq.finished:
                        still.append((seq, tokens))
                    elif seq.error is None:
                        kept.append(tokens)
            going = still
        random.Random(0).shuffle(kept)
        return kept
