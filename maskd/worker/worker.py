"""A worker's part in a step: apply the edits, find the spans, then compute the masks."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from maskd.backends.base import Backend
from maskd.tokens.sieve import sieve_of
from maskd.tokens.splitter import Splitter
from maskd.tokens.vocab import MatcherGaveUp, Vocab
from maskd.worker.mask_codes import Outbox
from maskd.worker.messages import (
    NOTHING,
    Failed,
    Failure,
    Fault,
    Forget,
    Job,
    Load,
    Masks,
    Open,
    Progress,
    Spans,
)
from maskd.worker.sequence.cursor import common_prefix
from maskd.worker.sequence.opening import AnyCursor, Grammar, Guides

log = logging.getLogger(__name__)

_DEAD_END = (
    "no token can continue the grammar at position {}: it needs bytes that the vocabulary "
    "lacks, or that only a stop token spells"
)


class Worker:
    def __init__(self, vocab: Vocab, progress: Progress) -> None:
        self._grammars: dict[int, Grammar] = {}
        self._vocab = vocab
        self._progress = progress
        self._splitter = Splitter(vocab) if vocab.tokenizer_json else None
        sieve_of(vocab)
        self._outbox, self._guides = Outbox(), Guides(vocab)
        self._cursors: dict[int, AnyCursor] = {}
        self._origins: dict[int, tuple[Open, Grammar]] = {}

    def load(self, message: Load, backend: Backend) -> None:
        grammar = Grammar(message.compiled, backend, self._vocab, self._splitter)
        self._grammars[message.grammar] = grammar

    def forget(self, message: Forget) -> None:
        for key in message.sequences:
            self._cursors.pop(key, None)
            self._origins.pop(key, None)
        for grammar in message.grammars:
            self._grammars.pop(grammar, None)

    def run(self, job: Job) -> Iterator[Spans | Masks]:
        """A sequence that fails is forgotten, and the others go on."""
        keys, keep, append, max_spans, drafts = job.edits
        began = clock = time.monotonic()
        spent = [0.0] * len(keys)
        progress, cursors, position = self._progress, self._cursors, self._outbox.position
        failures: dict[int, Failure] = {}
        spans: list[Sequence[int]] = [()] * len(keys)
        # New sequences go first: a fork copies its parent before the parent moves on.
        order: Sequence[int] = range(len(keys))
        if job.opens:
            order = sorted(order, key=lambda index: keys[index] not in job.opens)
        for index in order:
            key = progress.sequence = keys[index]
            try:
                cursor = self._edit(key, job.opens.get(key), keep[index], append[index])
                if span := cursor.span():
                    span = spans[index] = span[: max_spans[index]] if max_spans else span
                    if job.jump:
                        cursor.skip(len(span))
            except Exception as error:
                failures[index], spans[index] = self._fail(key, error), ()
            spent[index] = -clock + (clock := time.monotonic())
        if job.jump:
            progress.sequence = 0
            yield Spans(spans, failures)
            failures = {}

        positions = [NOTHING] * len(keys)
        drafted = [([NOTHING] * len(tokens), 0) for tokens, _ in drafts]
        steered: list[tuple[int, int]] = []
        costs: dict[int, float] = {}
        for index, key in enumerate(keys):
            if key not in cursors:
                continue
            progress.sequence, grammar = key, self._origins[key][0].grammar
            try:
                first = position(cursor := cursors[key])
                if first == NOTHING and not cursor.stopped:
                    raise Failed(Fault.GRAMMAR, _DEAD_END.format(len(cursor.tokens)))
                if cursor.steered:
                    steered.append((index, 0))
                if drafts:
                    masks, valid, nodes = self._draft_masks(cursor, *drafts[index])
                    drafted[index] = masks, valid
                    steered += [(index, 1 + node) for node in nodes]
                positions[index] = first
            except Exception as error:
                failures[index] = self._fail(key, error)
            seconds = spent[index] - clock + (clock := time.monotonic())
            costs[grammar] = costs.get(grammar, 0) + seconds
        progress.sequence = 0
        yield Masks(
            None if job.jump else spans,
            positions,
            drafted,
            steered,
            failures,
            began - job.sent,
            costs,
            *self._outbox.take(),
        )

    def _edit(self, key: int, opened: Open | None, keep: int, append: list[int]) -> AnyCursor:
        cursor = self._cursors.get(key)
        if opened is None and cursor is None:
            raise Failed(Fault.UNKNOWN_SEQUENCE, "unknown sequence: it failed earlier")
        held = len(cursor.tokens) if cursor else 0
        if keep > held:
            raise Failed(Fault.INVALID_EDIT, f"cannot keep {keep} tokens of {held}")
        if opened is not None:
            cursor = self._open(key, opened)
            keep = common_prefix(cursor.tokens, append)
            append = append[keep:]
        assert cursor is not None
        if keep < len(cursor.tokens):
            cursor.truncate(keep)
        for token in append:
            if len(append) > 1:
                # A long replay is no stall.
                self._progress.ticks += 1
            if not cursor.push(token):
                raise Failed(Fault.TOKEN_REJECTED, self._rejection(token, len(cursor.tokens)))
        checker = self._origins[key][1].checker if cursor.stopped else None
        if checker and (violation := checker.violation(cursor.answer())):
            raise Failed(Fault.VALIDATION, violation)
        return cursor

    def _open(self, key: int, opened: Open) -> AnyCursor:
        parent, opened = opened.parent, opened._replace(parent=None)
        if parent is not None and parent in self._origins and self._origins[parent][0] == opened:
            cursor, grammar = self._cursors[parent].fork(), self._origins[parent][1]
        elif opened.grammar in self._grammars:
            grammar = self._grammars[opened.grammar]
            cursor = grammar.open(opened, self._guides)
        else:
            raise Failed(Fault.UNKNOWN_GRAMMAR, "the grammar is no longer in the cache")
        self._cursors[key], self._origins[key] = cursor, (opened, grammar)
        return cursor

    def _rejection(self, token: int, position: int) -> str:
        if token >= self._vocab.width:
            return f"token {token} is out of range for a vocabulary of {self._vocab.width}"
        return f"token {token} is not allowed at position {position}"

    def _draft_masks(
        self, cursor: AnyCursor, tokens: list[int], parents: list[int]
    ) -> tuple[list[int], int, list[int]]:
        """The mask after each token, how many are valid, and those after which it steers."""
        if not all(-1 <= parent < node for node, parent in enumerate(parents)):
            raise Failed(Fault.INVALID_EDIT, "a draft parent must be -1 or an earlier index")

        children = defaultdict(list)
        for node, parent in enumerate(parents):
            children[parent].append(node)
        positions = [NOTHING] * len(tokens)
        allowed, steered = [False] * len(tokens), []
        base = len(cursor.tokens)
        stack = [(node, base) for node in children[-1]]
        while stack:
            node, length = stack.pop()
            self._progress.ticks += 1
            cursor.truncate(length)
            if cursor.push_sampled(tokens[node]):
                allowed[node], positions[node] = True, self._outbox.position(cursor)
                steered += [node] * cursor.steered
                stack += [(child, length + 1) for child in children[node]]
        cursor.truncate(base)
        return positions, [*allowed, False].index(False), steered

    def _fail(self, key: int, error: Exception) -> Failure:
        self.forget(Forget(sequences=[key]))
        if isinstance(error, Failed):
            return error.failure
        if isinstance(error, MatcherGaveUp):
            return Failure(Fault.GRAMMAR, f"the grammar became too costly to follow: {error}")
        log.error("a matcher raised", exc_info=error)
        return Failure(Fault.INTERNAL, f"the matcher raised {error!r}")
