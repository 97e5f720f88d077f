"""One client's session: it takes steps, and answers with forced spans and masks."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from itertools import chain

from maskd.grammar.spec import Refused
from maskd.server import metrics, tracing, wire
from maskd.server.masks.delivery import MaskDelivery
from maskd.server.processes.child import ChildLost, Stuck
from maskd.server.processes.tokenizer_processes import TokenizerProcesses
from maskd.server.processes.worker_handle import GrammarUse
from maskd.server.registry.grammars import CacheEntry, GrammarCache
from maskd.server.settings import Settings
from maskd.server.step.batch import Batch, Reply
from maskd.server.step.sequences import SLOW, Sequences
from maskd.worker.messages import Edits, Failure, Fault, Open
from maskd_client._wire.layout import SECONDS_PER_TOKEN
from maskd_client._wire.proto import maskd_pb2 as pb

logger = logging.getLogger(__name__)

_UNKNOWN = Failure(Fault.UNKNOWN_SEQUENCE, "unknown sequence: it is not open in this session")
_SLOW_COMPILE = Failure(
    Fault.DEADLINE_EXCEEDED, "the sequence's grammar could not be recompiled before the deadline"
)
# The share of a step's timeout that recompiling may take. The rest is left for the sequences whose
# grammars are ready.
_COMPILE_SHARE = 0.8
# However short the client's timeout, a grammar is never quarantined for less CPU time than this.
_MIN_STALL_SECONDS = 1.0
_SLOW_STEP_SECONDS = 0.05
_MAX_TRACED_REQUESTS = 32


class Unavailable(Exception):
    """The daemon cannot serve this call or session, through no fault of the client."""


class Session:
    def __init__(
        self,
        start: pb.Start,
        processes: TokenizerProcesses,
        cache: GrammarCache,
        settings: Settings,
        delivery: MaskDelivery,
        send: Callable[[pb.SessionResponse | Exception], None],
    ) -> None:
        """`send` gets the responses, and the error that ends the session.

        A local socket takes over the responses by replacing `self.send`.
        """
        self.send: Callable[[pb.SessionResponse], None] = send
        self.sequences = Sequences(processes, cache, settings)
        self._end, self._delivery = send, delivery
        self.processes, self._cache, self._settings = processes, cache, settings
        self._timeout = start.step_timeout_ms / 1000
        self._stall_timeout = settings.stall_timeout
        if self._timeout:
            # Find a stall early enough to replay the worker's other sequences by their deadline.
            in_time = max(_MIN_STALL_SECONDS, self._timeout / 2)
            self._stall_timeout = min(settings.stall_timeout, in_time)
        self._in_flight: dict[int, tuple[Batch, asyncio.TimerHandle | None]] = {}
        self._stepping: set[int] = set()
        # Each step that waits for a compile, and the sequences closed since that step arrived.
        self._compiling: dict[asyncio.Task[None], set[int]] = {}
        self._when_idle: Callable[[], None] | None = None
        processes.sessions += 1

    @property
    def busy(self) -> bool:
        return bool(self.sequences.held or self._in_flight)

    def handle(self, data: bytes) -> None:
        """Handles one request without blocking. Raises Malformed."""
        request = wire.parse(pb.SessionRequest, data)
        if request.HasField("start"):
            raise wire.Malformed("only the first request of a session may hold start")
        self._delivery.unlink_file()
        for step in request.release_steps:
            self._delivery.table.release(step)
        if request.HasField("step"):
            self._start_step(request.step)
        if request.close_sequences:
            self.sequences.close(request.close_sequences)
            for closed in self._compiling.values():
                closed.update(request.close_sequences)

    def when_idle(self, callback: Callable[[], None]) -> None:
        """Calls back once the steps in flight have been answered."""
        self._when_idle = callback
        if not self._in_flight:
            callback()

    def close(self) -> None:
        for task in self._compiling:
            task.cancel()
        for batch, timer in self._in_flight.values():
            batch.abandon()
            if timer is not None:
                timer.cancel()
        logger.debug("session ended with %d sequences open", len(self.sequences.held))
        self.sequences.close(list(self.sequences.held))
        self.processes.sessions -= 1
        self._delivery.close()

    def _start_step(self, step: pb.Step) -> None:
        edits = wire.read_edits(step)
        if step.id in self._in_flight:
            raise wire.Malformed(f"step {step.id} is still in flight")
        if not self._stepping.isdisjoint(edits.sequences):
            raise wire.Malformed("a sequence is in a step that is still in flight")
        self._stepping.update(edits.sequences)
        batch = Batch(edits, step.jump, lambda reply: self._answer(step.id, edits, reply))
        timer = None
        if self._timeout:
            late = Failure(Fault.DEADLINE_EXCEEDED, f"the step took over {self._timeout:g} s")
            seconds = self._timeout + SECONDS_PER_TOKEN * len(step.append)
            timer = asyncio.get_running_loop().call_later(seconds, batch.expire, late)
        self._in_flight[step.id] = batch, timer
        if any(request.HasField("source") for request in step.opens):
            metrics.replays.inc(len(step.opens))
            closed: set[int] = set()
            task = asyncio.create_task(self._compile_then_dispatch(step, batch, closed))
            self._compiling[task] = closed
            task.add_done_callback(self._compiling.pop)
        else:
            metrics.tokens["sampled"].inc(len(step.append))
            self._dispatch(step, batch, {})

    async def _compile_then_dispatch(self, step: pb.Step, batch: Batch, closed: set[int]) -> None:
        async with contextlib.AsyncExitStack() as holds:

            async def compile_source(request: pb.Open) -> CacheEntry | Failure:
                try:
                    async with asyncio.timeout(_COMPILE_SHARE * self._timeout or None):
                        spec = wire.read_spec(request.source, self._settings)
                        lookup = self._cache.get(self.processes, spec, request.tenant)
                        entry = await holds.enter_async_context(lookup)
                        if self.processes.aside and not step.skip_slow:
                            await self._load_aside(step, request.sequence, entry)
                        return entry
                except Refused as refusal:
                    return Failure(Fault.GRAMMAR, wire.write_problem(refusal.problem).message)
                except wire.Overloaded as error:
                    return Failure(Fault.OVERLOADED, str(error))
                except Stuck as error:
                    self.send = lambda _: None
                    self._end(error)
                    return Failure(Fault.INTERNAL, str(error))
                except ChildLost as error:
                    return Failure(Fault.INTERNAL, str(error))
                except TimeoutError:
                    return _SLOW_COMPILE

            sources = {r.sequence: r for r in step.opens if r.HasField("source")}
            results = await asyncio.gather(*map(compile_source, sources.values()))
            if not batch.done:
                self._dispatch(step, batch, dict(zip(sources, results, strict=True)))
                self.sequences.close(closed.intersection(r.sequence for r in step.opens))

    async def _load_aside(self, step: pb.Step, source: int, entry: CacheEntry) -> None:
        """Loads the grammar in each tenant's group, which differs for one that is set aside."""
        for tenant in {r.tenant for r in step.opens if source in (r.sequence, r.source_of)}:
            group = self.processes.group(entry.needs_slow_group, GrammarUse(entry.id, tenant))
            await group.load(entry.serial, entry.compiled)

    def _dispatch(
        self, step: pb.Step, batch: Batch, compiled: Mapping[int, CacheEntry | Failure]
    ) -> None:
        opens: dict[int, Open | Failure] = {}
        for request in step.opens:
            source = request.source_of if request.HasField("source_of") else request.sequence
            entry = compiled.get(source) or self._cache.find(self.processes, request.grammar_id)
            if isinstance(entry, Failure):
                opens[request.sequence] = entry
                self.sequences.close([request.sequence])
            else:
                opens[request.sequence] = self.sequences.open(request, entry, step.skip_slow)
        held = list(map(self.sequences.held.get, batch.edits.sequences))
        for index, failure in wire.past_limits(batch.edits, self._settings):
            batch.fail(index, failure)
            held[index] = None
        if step.skip_slow:
            for index, sequence in enumerate(held):
                if sequence is not None and sequence.worker.is_aside:
                    batch.fail(index, SLOW)
                    held[index] = None
        if None in held:
            for index, number in enumerate(batch.edits.sequences):
                if held[index] is None:
                    reason = opens.get(number)
                    batch.fail(index, reason if isinstance(reason, Failure) else _UNKNOWN)
        opened = {n: o for n, o in opens.items() if isinstance(o, Open)}
        batch.dispatch(held, opened, id(self), self._stall_timeout)

    def _answer(self, step: int, edits: Edits, result: Reply) -> None:
        response = pb.SessionResponse()
        reply = response.reply
        reply.step = step
        if result.failures:
            failures = {
                edits.sequences[index]: failure for index, failure in result.failures.items()
            }
            for sequence, failure in self.sequences.fail(failures).items():
                reply.failures.append(wire.write_failure(sequence, failure))
        if result.spans is not None:
            reply.spans.SetInParent()
            reply.spans.counts.extend(list(map(len, result.spans.spans)))
            reply.spans.tokens.extend(list(chain.from_iterable(result.spans.spans)))
            for index, guess in result.spans.guesses.items():
                reply.spans.guesses.add(index=index, tokens=guess)
        if result.masks is None:
            metrics.tokens["forced"].inc(len(reply.spans.tokens))
        else:
            try:
                self._delivery.write(step, result.masks, reply.masks)
            except OSError as error:
                # Send nothing more: later replies could name table rows that never arrived.
                self.send = lambda _: None
                self._end(Unavailable(f"the daemon could not write to the GPU: {error}"))
            if result.valid:
                reply.masks.valid.extend(result.valid)
            if result.steered:
                reply.masks.steered.extend(result.steered)
            self._finish(step, edits)
        self.send(response)
        if self._when_idle is not None:
            self.when_idle(self._when_idle)

    def _finish(self, step: int, edits: Edits) -> None:
        self._stepping.difference_update(edits.sequences)
        if self.sequences.suspects:
            self.sequences.suspects -= self.sequences.held.keys() & edits.sequences
        batch, timer = self._in_flight.pop(step)
        metrics.step_time.observe(seconds := time.monotonic() - batch.began)
        if seconds > _SLOW_STEP_SECONDS and tracing.is_on():
            _trace(batch)
        if timer is not None:
            timer.cancel()


def _trace(batch: Batch) -> None:
    """Traces a slow step. If any sequences are set aside, only they are named, as its cause."""
    held = [sequence for sequence in batch.held if sequence is not None]
    named = ([sequence for sequence in held if sequence.worker.is_aside] or held)[
        :_MAX_TRACED_REQUESTS
    ]
    attributes: dict[str, int | list[str]] = {
        "sequences": len(batch.edits.sequences),
        "request_id": [sequence.sender.request_id for sequence in named],
        "tenant": [sequence.sender.tenant for sequence in named],
        "schema": [sequence.sender.name for sequence in named],
        "grammar": [sequence.entry.id[:12] for sequence in named],
    }
    tracing.record("maskd.step", batch.began, attributes)
