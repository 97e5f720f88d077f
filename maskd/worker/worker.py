"""A worker's part in a step: apply the edits, find the spans, then compute the masks."""

import ctypes
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence

from maskd.backends.base import Backend, LoadedGrammar, MatcherGaveUp, Vocab
from maskd.worker.checks import Checker
from maskd.worker.cursor import Cursor
from maskd.worker.messages import (
    NOTHING,
    Draft,
    Failure,
    Fault,
    Forget,
    Job,
    Load,
    Masks,
    Open,
    Spans,
)
from maskd.worker.outbox import Outbox
from maskd.worker.spans import Splitter

log = logging.getLogger(__name__)


class _Failed(Exception):
    def __init__(self, fault: Fault, message: str) -> None:
        self.failure = Failure(fault, message)


class Worker:
    def __init__(self, vocab: Vocab, busy_with: ctypes.c_uint64) -> None:
        """`busy_with` is shared with the server, which reads it to blame a crash or a stall."""
        self._grammars: dict[int, tuple[LoadedGrammar, Checker | None]] = {}
        self._vocab = vocab
        self._busy_with = busy_with
        self._splitter = Splitter(vocab) if vocab.tokenizer_json else None
        self._outbox = Outbox(vocab.width)
        self._cursors: dict[int, Cursor] = {}
        self._origins: dict[int, tuple[int, frozenset[int]]] = {}
        self._checkers: dict[int, Checker | None] = {}

    def load(self, message: Load, backend: Backend) -> None:
        grammar, checks = backend.load(message.compiled), message.compiled.checks
        checker = Checker(checks, grammar, self._vocab) if checks else None
        self._grammars[message.grammar] = grammar, checker

    def forget(self, message: Forget) -> None:
        for key in message.sequences:
            self._cursors.pop(key, None)
            self._origins.pop(key, None)
            self._checkers.pop(key, None)
        for grammar in message.grammars:
            self._grammars.pop(grammar, None)

    def run(self, job: Job) -> Iterator[Spans | Masks]:
        """A sequence that fails is forgotten, and the others go on."""
        failures: dict[int, Failure] = {}
        spans: list[Sequence[int]] = [()] * len(job.edits)
        # New sequences go first: a fork copies its parent before the parent moves on.
        order: Sequence[int] = range(len(job.edits))
        if job.opens:
            order = sorted(order, key=lambda index: job.edits[index][0] not in job.opens)
        for index in order:
            key, keep, append, max_span, _ = job.edits[index]
            self._busy_with.value = key
            try:
                cursor = self._edit(key, job.opens.get(key), keep, append)
                span = spans[index] = cursor.span()[:max_span]
                if span and job.jump:
                    self._append(cursor, span)
            except Exception as error:
                failures[index], spans[index] = self._fail(key, error), ()
        if job.jump:
            self._busy_with.value = 0
            yield Spans(spans, failures)
            failures = {}

        positions: list[list[int]] = [[]] * len(job.edits)
        valid = [0] * len(job.edits)
        for index, (key, _, _, _, draft) in enumerate(job.edits):
            if key not in self._cursors:
                continue
            self._busy_with.value = key
            try:
                positions[index], valid[index] = self._masks(self._cursors[key], draft)
            except Exception as error:
                failures[index] = self._fail(key, error)
        self._busy_with.value = 0
        yield Masks(None if job.jump else spans, positions, valid, failures, *self._outbox.take())

    def _edit(self, key: int, opened: Open | None, keep: int, append: list[int]) -> Cursor:
        cursor = self._cursors.get(key)
        if opened is None and cursor is None:
            raise _Failed(Fault.UNKNOWN_SEQUENCE, "unknown sequence: it failed earlier")
        held = len(cursor.tokens) if cursor else 0
        if keep > held:
            raise _Failed(Fault.INVALID_EDIT, f"cannot keep {keep} tokens of {held}")
        if opened is not None:
            cursor = self._open(key, opened)
            keep = _common_prefix(cursor.tokens, append)
            append = append[keep:]
        assert cursor is not None
        cursor.truncate(keep)
        self._append(cursor, append)
        checker = self._checkers[key]
        if checker and cursor.stopped and (violation := checker.violation(cursor.tokens[:-1])):
            raise _Failed(Fault.VALIDATION, violation)
        return cursor

    def _open(self, key: int, opened: Open) -> Cursor:
        origin = opened.grammar, opened.stop_tokens
        if opened.parent is not None and self._origins.get(opened.parent) == origin:
            cursor, checker = self._cursors[opened.parent].fork(), self._checkers[opened.parent]
        elif loaded := self._grammars.get(opened.grammar):
            matcher, checker = loaded[0].matcher(), loaded[1]
            cursor = Cursor(matcher, self._splitter, opened.stop_tokens, self._vocab.width)
        else:
            raise _Failed(Fault.UNKNOWN_GRAMMAR, "the grammar is no longer in the cache")
        self._cursors[key], self._origins[key], self._checkers[key] = cursor, origin, checker
        return cursor

    def _append(self, cursor: Cursor, tokens: Sequence[int]) -> None:
        for token in tokens:
            if not cursor.push(token):
                width = self._vocab.width
                message = f"token {token} is not allowed at position {len(cursor.tokens)}"
                if token >= width:
                    message = f"token {token} is out of range for a vocabulary of {width}"
                raise _Failed(Fault.TOKEN_REJECTED, message)

    def _masks(self, cursor: Cursor, draft: Draft | None) -> tuple[list[int], int]:
        first = self._outbox.position(cursor)
        if first == NOTHING and not cursor.stopped:
            raise _Failed(
                Fault.GRAMMAR,
                f"no token can continue the grammar at position {len(cursor.tokens)}: it needs "
                "bytes that the vocabulary lacks, or that only a stop token spells",
            )
        if draft is None:
            return [first], 0
        tokens, parents = draft
        if not all(-1 <= parent < node for node, parent in enumerate(parents)):
            raise _Failed(Fault.INVALID_EDIT, "a draft parent must be -1 or an earlier index")

        children = defaultdict(list)
        for node, parent in enumerate(parents):
            children[parent].append(node)
        positions = [NOTHING] * len(tokens)
        allowed = [False] * len(tokens)
        base = len(cursor.tokens)
        stack = [(node, base) for node in children[-1]]
        while stack:
            node, length = stack.pop()
            cursor.truncate(length)
            if cursor.push_sampled(tokens[node]):
                allowed[node], positions[node] = True, self._outbox.position(cursor)
                stack += [(child, length + 1) for child in children[node]]
        cursor.truncate(base)
        return [first, *positions], [*allowed, False].index(False)

    def _fail(self, key: int, error: Exception) -> Failure:
        self.forget(Forget(sequences=[key]))
        if isinstance(error, _Failed):
            return error.failure
        if isinstance(error, MatcherGaveUp):
            return Failure(Fault.GRAMMAR, f"the grammar became too costly to follow: {error}")
        log.error("a matcher raised", exc_info=error)
        return Failure(Fault.INTERNAL, f"the matcher raised {error!r}")


def _common_prefix(a: list[int], b: list[int]) -> int:
    shorter = min(len(a), len(b))
    if a[:shorter] == b[:shorter]:
        return shorter
    return next(index for index in range(shorter) if a[index] != b[index])
