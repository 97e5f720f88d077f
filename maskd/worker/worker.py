"""A worker's part in a step: apply the edits, find the spans, then compute the masks."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from functools import partial

from maskd import _memo
from maskd.backends.base import Backend
from maskd.tokens.spacing import Habit
from maskd.tokens.splitter import Splitter
from maskd.tokens.vocab import MatcherGaveUp, Vocab
from maskd.worker.mask_codes import Outbox
from maskd.worker.memory import Memory
from maskd.worker.messages import (
    LOST,
    NO_TOKENS,
    ROOT,
    Ahead,
    AsWorker,
    Failed,
    Failure,
    Fault,
    Forget,
    Job,
    Load,
    Masks,
    Open,
    Pause,
    Progress,
    Spans,
)
from maskd.worker.meter import FREE_SECONDS, Meter
from maskd.worker.offload import Offload, OutOfTime
from maskd.worker.sequence.checks import Checker, Documents
from maskd.worker.sequence.cursor import common_prefix
from maskd.worker.sequence.opening import AnyCursor, Guides, WorkerGrammar

logger = logging.getLogger(__name__)

_DEAD_END = (
    "no token can continue the grammar at position {}: it needs bytes that the vocabulary "
    "lacks, or that only a stop token spells"
)

# The mask after each draft token, how many leading tokens are valid, and the indexes of the tokens
# whose mask a token budget narrowed.
_Drafted = tuple[list[bytes | int], int, list[int]]
# After this long a job yields, so that the scheduler can run another.
_SLICE_SECONDS = 0.0005
# How often a job looks whether its validation has ended.
_POLL_SECONDS = 0.002


class _Work:
    """The progress and timing of a running job."""

    def __init__(self, job: Job) -> None:
        self.job = job
        # The seconds spent on each sequence so far.
        self.spent = [0.0] * len(job.edits.sequences)
        self.failures: dict[int, Failure] = {}
        self.costly: list[int] = []
        # The (grammar, tenant) pairs whose sequences this job has evicted for being slow.
        self.evicted: set[tuple[int, str]] = set()
        self.has_had_slow_call = False
        self.began = self.clock = self.until = 0.0


class Worker:
    def __init__(
        self, vocab: Vocab, splitter: Splitter | None, progress: Progress, order: AsWorker
    ) -> None:
        self._grammars: dict[int, WorkerGrammar] = {}
        self._vocab, self._splitter = vocab, splitter
        self._progress, self._is_aside, self._has_files = progress, order.is_aside, order.has_files
        self._outbox, self._guides, self._meter = Outbox(order.mask_bytes), Guides(vocab), Meter()
        self._habit, self._offload = Habit(), Offload()
        self._interrupted = 0, 0.0
        self.memory = Memory(order.memory, self._drop_caches)
        # Why each sequence that was dropped for its memory fails at its next step.
        self._dropped: dict[int, Failure] = {}
        self._cursors: dict[int, AnyCursor] = {}
        # The length of each log whose cursor has gone on along a draft.
        self._undrafted: dict[int, int] = {}
        self._origins: dict[int, tuple[Open, WorkerGrammar]] = {}

    def load(self, message: Load, backend: Backend) -> None:
        grammar = WorkerGrammar(message.compiled, backend, self._vocab, self._splitter, self._habit)
        self._grammars[message.grammar] = grammar
        self.memory.grammar_bytes += grammar.size

    def on_collection(self, phase: str, info: dict[str, int]) -> None:
        """For `gc.callbacks`. A full collection is no fault of the sequence that it interrupts."""
        if info["generation"] < 2 or threading.current_thread() is not threading.main_thread():
            return
        if phase == "start":
            self._interrupted = self._progress.sequence, time.thread_time()
            self._progress.sequence = 0
        else:
            self._progress.sequence, began = self._interrupted
            self._meter.forgive(time.thread_time() - began)

    def forget(self, message: Forget) -> None:
        for key in message.sequences:
            self._cursors.pop(key, None)
            self._origins.pop(key, None)
            self._undrafted.pop(key, None)
            self._dropped.pop(key, None)
            self.memory.forget(key)
        for number in message.grammars:
            if grammar := self._grammars.pop(number, None):
                self.memory.grammar_bytes -= grammar.size

    def run(self, job: Job) -> Iterator[Spans | Masks | Pause | None]:
        """Yields the job's replies, and None after each time slice.

        A sequence that fails is forgotten; the others continue.
        """
        work = _Work(job)
        self._resume(work)
        work.began = work.clock
        spans = yield from self._apply_edits(work)
        if job.jump:
            self._progress.sequence = 0
            yield Spans(job.id, spans, work.failures)
            work.failures = {}
            self._resume(work)
        yield from self._compute_masks(work, None if job.jump else spans)

    def _apply_edits(self, work: _Work) -> Generator[Pause | None, None, Ahead]:
        job, progress, spent = work.job, self._progress, work.spent
        keys, keep, append, max_spans, _ = job.edits
        spans: list[Sequence[int]] = [()] * len(keys)
        guesses: dict[int, Sequence[int]] = {}
        # New sequences go first: a fork copies its parent before the parent moves on.
        order: Sequence[int] = range(len(keys))
        if job.opens:
            order = sorted(order, key=lambda index: keys[index] not in job.opens)
        for index in order:
            key = progress.sequence = keys[index]
            try:
                cursor, tokens = self._rewind(work, key, keep[index], append[index])
                if len(keys) == 1 and tokens and tokens[-1] in self._origins[key][0].stop_tokens:
                    # The step only asks for a verdict, so its engine's next batch need not wait.
                    yield from self._pause(work, key, 0)
                if len(tokens) > 1:
                    yield from self._push_all(work, index, cursor, tokens)
                elif tokens and not cursor.push(tokens[0]):
                    raise self._rejection(tokens[0], cursor)
                if cursor.stopped and (checker := self._origins[key][1].checker):
                    yield from self._validate(work, index, checker, cursor.answer())
                if span := cursor.span():
                    span = spans[index] = span[: max_spans[index]] if max_spans else span
                    if job.jump:
                        cursor.skip(len(span))
                self._habit.note(cursor.spacing)
                if guess := cursor.guess():
                    guesses[index] = guess
            except Exception as error:
                work.failures[index], spans[index] = self._fail(key, error), ()
            if self.memory.is_metering:
                self._charge_memory(key)
            if (now := time.monotonic()) > work.until:
                yield from self._end_slice(work, index, now)
            else:
                spent[index] += now - work.clock
                work.clock = now
        return Ahead(spans, guesses)

    def _compute_masks(self, work: _Work, spans: Ahead | None) -> Iterator[Masks | None]:
        keys, drafts = work.job.edits.sequences, work.job.edits.drafts
        progress, cursors, outbox = self._progress, self._cursors, self._outbox
        masks: list[bytes | int] = [NO_TOKENS] * len(keys)
        drafted: list[_Drafted] = [([NO_TOKENS] * len(tokens), 0, []) for tokens, _ in drafts]
        steered: list[tuple[int, int]] = []
        costs: dict[int, float] = {}
        for index, key in enumerate(keys):
            if (cursor := cursors.get(key)) is None:
                work.failures.setdefault(index, self._why_gone(key))
                continue
            progress.sequence, grammar = key, self._origins[key][0].grammar
            try:
                first = outbox.mask(cursor)
                if first == NO_TOKENS and not cursor.stopped:
                    raise Failed(Fault.GRAMMAR, _DEAD_END.format(len(cursor.tokens)))
                if cursor.steered:
                    steered.append((index, 0))
                if drafts and drafts[index][0]:
                    drafted[index] = yield from self._draft_masks(work, index, cursor)
                    steered += [(index, 1 + node) for node in drafted[index][2]]
                masks[index] = first
            except Exception as error:
                work.failures[index] = self._fail(key, error)
            if self.memory.is_metering:
                self._charge_memory(key)
            now = time.monotonic()
            costs[grammar] = costs.get(grammar, 0) + work.spent[index] + now - work.clock
            if now > work.until:
                yield from self._end_slice(work, index, now)
            else:
                work.clock = now
        progress.sequence = 0
        yield Masks(
            work.job.id,
            spans,
            outbox.number(masks),
            [(outbox.number(later), valid) for later, valid, _ in drafted],
            steered,
            work.failures,
            work.began - work.job.sent,
            costs,
            work.costly,
            *outbox.take(),
        )

    def _resume(self, work: _Work) -> None:
        self._progress.ticks += 1
        if verdict := self.memory.check():
            self._drop(*verdict)
        self._meter.start()
        work.clock = time.monotonic()
        work.until = work.clock + _SLICE_SECONDS

    def _charge_memory(self, key: int) -> None:
        if key in self._cursors:
            self.memory.charge(key)

    def _drop(self, key: int, failure: Failure) -> None:
        self.forget(Forget(sequences=[key]))
        self._dropped[key] = failure

    def _why_gone(self, key: int) -> Failure:
        return self._dropped.get(key, LOST)

    def _check_held(self, key: int) -> None:
        if key not in self._cursors:
            raise Failed(*self._why_gone(key))

    def _drop_caches(self) -> None:
        """Those that hold the states, and so the keys, of closed sequences."""
        self._guides = Guides(self._vocab)
        _memo.forget_all()

    def _end_slice(self, work: _Work, index: int, now: float) -> Iterator[None]:
        key, seconds = work.job.edits.sequences[index], now - work.clock
        work.spent[index] += seconds
        if (origin := self._origins.get(key)) is not None:
            use = origin[0].grammar, origin[0].tenant
            if self._has_files and not work.has_had_slow_call and seconds > FREE_SECONDS:
                work.has_had_slow_call = True
                self._meter.allow_one_step(use)
            if self._meter.is_over(use, seconds):
                work.costly.append(key)
                if not self._is_aside:
                    self._evict(work, use)
        self._progress.sequence = 0
        yield
        self._progress.sequence = key
        self._resume(work)

    def _pause_within(self, work: _Work, index: int) -> Iterator[None]:
        """Yields in the middle of one sequence's edit or draft.

        Fails it if it is evicted meanwhile.
        """
        key = work.job.edits.sequences[index]
        if self.memory.is_metering:
            self._charge_memory(key)
        yield from self._end_slice(work, index, time.monotonic())
        self._check_held(key)

    def _evict(self, work: _Work, use: tuple[int, str]) -> None:
        """Forgets the sequences of a slow grammar and tenant.

        Their clients replay them, and the server then sets them aside on a separate worker.
        """
        work.evicted.add(use)
        origins = self._origins.items()
        self.forget(Forget([key for key, (o, _) in origins if (o.grammar, o.tenant) == use]))

    def _rewind(
        self, work: _Work, key: int, keep: int, append: list[int]
    ) -> tuple[AnyCursor, list[int]]:
        """Opens or rolls back the sequence. Returns its cursor and the tokens still to push."""
        cursor, opened = self._cursors.get(key), work.job.opens.get(key)
        if (opened.grammar, opened.tenant) in work.evicted if opened else cursor is None:
            raise Failed(*self._why_gone(key))
        held = self._undrafted.pop(key, len(cursor.tokens) if cursor else 0)
        if keep > held:
            raise Failed(Fault.INVALID_EDIT, f"cannot keep {keep} tokens: the log has only {held}")
        if opened is not None:
            cursor, keep = self._open(key, opened), 0
        assert cursor is not None
        if keep < len(cursor.tokens):
            same = common_prefix(cursor.tokens[keep:], append)
            cursor.truncate(keep + same)
            append = append[same:]
        return cursor, append

    def _push_all(
        self, work: _Work, index: int, cursor: AnyCursor, tokens: list[int]
    ) -> Iterator[None]:
        for count, token in enumerate(tokens, 1):
            if time.monotonic() > work.until:
                yield from self._pause_within(work, index)
            if not (cursor.push_early if count < len(tokens) else cursor.push)(token):
                raise self._rejection(token, cursor)

    def _validate(
        self, work: _Work, index: int, checker: Checker, tokens: list[int]
    ) -> Iterator[Pause | None]:
        key, limit = work.job.edits.sequences[index], work.job.stall_timeout
        documents: Documents = []
        for _ in checker.find(tokens, documents):
            if time.monotonic() > work.until:
                yield from self._pause_within(work, index)
        wait = partial(self._pause, work, key, _POLL_SECONDS)
        try:
            check = partial(checker.violation, documents)
            violation = yield from self._offload.run(check, checker, limit, wait)
        except OutOfTime:
            violation = f"validating the output took over {limit:g} s (--stall-timeout)"
        # A slow validation is the fault of one output, so the Meter does not see this slice.
        yield from self._pause(work, key, 0)
        if violation:
            raise Failed(Fault.VALIDATION, violation)

    def _pause(self, work: _Work, key: int, seconds: float) -> Iterator[Pause]:
        """Lets the owner's later jobs pass. Fails the sequence if it is evicted meanwhile."""
        self._progress.sequence = 0
        yield Pause(seconds)
        self._progress.sequence = key
        self._resume(work)
        self._check_held(key)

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

    def _rejection(self, token: int, cursor: AnyCursor) -> Failed:
        message = f"token {token} is not allowed at position {len(cursor.tokens)}"
        if token >= self._vocab.width:
            message = f"token {token} is out of range for a vocabulary of {self._vocab.width}"
        return Failed(Fault.TOKEN_REJECTED, message)

    def _draft_masks(
        self, work: _Work, index: int, cursor: AnyCursor
    ) -> Generator[None, None, _Drafted]:
        tokens, parents = work.job.edits.drafts[index]
        if not all(ROOT <= parent < node for node, parent in enumerate(parents)):
            raise Failed(Fault.INVALID_EDIT, "a draft parent must be -1 or an earlier index")

        children = defaultdict(list)
        for node, parent in enumerate(parents):
            children[parent].append(node)
        masks: list[bytes | int] = [NO_TOKENS] * len(tokens)
        allowed, steered = [False] * len(tokens), []
        base = len(cursor.tokens)
        stack = [(node, base) for node in children[ROOT]]
        while stack:
            if time.monotonic() > work.until:
                yield from self._pause_within(work, index)
            node, length = stack.pop()
            cursor.truncate(length)
            if cursor.push_sampled(tokens[node]):
                allowed[node], masks[node] = True, self._outbox.mask(cursor)
                steered += [node] * cursor.steered
                stack += [(child, length + 1) for child in children[node]]
        # The cursor stays where the draft has taken it, since the log is likely to follow.
        self._undrafted[work.job.edits.sequences[index]] = base
        return masks, [*allowed, False].index(False), steered

    def _fail(self, key: int, error: Exception) -> Failure:
        self.forget(Forget(sequences=[key]))
        if isinstance(error, Failed):
            return error.failure
        if isinstance(error, MatcherGaveUp):
            return Failure(Fault.GRAMMAR, f"the grammar became too costly to follow: {error}")
        if isinstance(error, MemoryError):
            return Failure(Fault.OVERLOADED, "its worker ran out of memory (--worker-memory)")
        logger.error("a matcher raised", exc_info=error)
        return Failure(Fault.INTERNAL, f"the matcher raised {error!r}")
