"""The processes that serve one tokenizer, and which of its workers get which grammars."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from maskd.server import metrics, senders
from maskd.server.processes.compilers import Compilers
from maskd.server.processes.deriver_handle import DeriverHandle
from maskd.server.processes.forker import Forker
from maskd.server.processes.lane import Lane
from maskd.server.processes.worker_handle import Account, WorkerHandle
from maskd.server.settings import Settings
from maskd.tokens.vocab import Vocab
from maskd.worker.messages import AsWorker

log = logging.getLogger(__name__)

_MAX_ASIDE_LANES = 8
_MAX_MASK_BYTES = 128 << 20
# A grammar that was set aside returns to its shared lane after this long without a slow step.
_ASIDE_SECONDS = 60.0


@dataclass
class _Aside:
    lane: Lane
    until: float = 0


class TokenizerProcesses:
    """One tokenizer's workers, compilers and deriver.

    A call into a grammar library cannot be interrupted, so the workers are split into lanes.
    Schemas, regexes and the like share one lane. Handwritten grammars (EBNF and Lark), whose
    ambiguity has no bound, share a second. A grammar whose steps prove slow is *set aside*: it
    moves to a lane with one low-priority worker, where it delays only other slow grammars.
    """

    def __init__(
        self,
        tokenizer_id: str,
        vocab: Vocab,
        settings: Settings,
        quarantine: Callable[[Account], None],
    ) -> None:
        self.tokenizer_id = tokenizer_id
        self.vocab = vocab
        # Two Progress slots per worker, so that a dying worker never shares one with its successor.
        slots = 2 * (2 * settings.workers + _MAX_ASIDE_LANES)
        self._forker, self._slots = Forker(vocab, slots), itertools.cycle(range(slots))
        self.compilers = Compilers(self._forker, settings)
        self.deriver = DeriverHandle(self._forker, settings)
        self.sessions = 0
        # The seconds that workers have spent on each cached grammar, by its serial.
        self.step_seconds: dict[int, float] = {}
        self.aside: dict[Account, _Aside] = {}
        self._settings, self._quarantine = settings, quarantine
        self._usual, self._handwritten = (self._new_lane(settings.workers, False) for _ in range(2))
        self._aside_lanes: list[Lane] = []

    @property
    def workers(self) -> list[WorkerHandle]:
        lanes = self._usual, self._handwritten, *self._aside_lanes
        return [worker for lane in lanes for worker in lane.workers]

    @property
    def is_stuck(self) -> bool:
        """Whether it cannot start a process, and so cannot replace one."""
        return self._forker.is_stuck

    @property
    def cannot_step(self) -> bool:
        return self.is_stuck and not self._usual.workers

    async def start(self) -> None:
        """Raises BadTokenizer or ChildLost."""
        try:
            await self._usual.start()
            await self.compilers.warm_up()
        except BaseException:
            self.close()
            raise

    def lane(self, is_handwritten: bool, account: Account | None = None) -> Lane:
        if account in self.aside:
            return self.aside[account].lane
        return self._handwritten if is_handwritten else self._usual

    def unload(self, grammar: int) -> None:
        self.step_seconds.pop(grammar, None)
        for worker in self.workers:
            worker.forget_grammar(grammar)

    def close(self) -> None:
        self.compilers.close()
        self.deriver.close()
        for lane in (self._usual, self._handwritten, *self._aside_lanes):
            lane.close()
        self._forker.close()

    def _set_aside(self, account: Account) -> None:
        if account not in self.aside:
            if not self._aside_lanes:
                asyncio.get_running_loop().call_later(_ASIDE_SECONDS, self._bring_back)
            if len(self._aside_lanes) < _MAX_ASIDE_LANES:
                self._aside_lanes.append(lane := self._new_lane(1, True))
            else:
                lane = min(self._aside_lanes, key=lambda lane: lane.sequences)
            self.aside[account] = _Aside(lane)
            metrics.set_aside.inc()
            log.warning(
                "grammar set aside on a separate worker, because its steps are slow",
                extra=senders.about(*account),
            )
        self.aside[account].until = time.monotonic() + _ASIDE_SECONDS

    def _bring_back(self) -> None:
        """Returns grammars that are no longer slow to their shared lanes. Stops unused lanes."""
        now = time.monotonic()
        self.aside = {account: a for account, a in self.aside.items() if a.until > now}
        wanted = {aside.lane for aside in self.aside.values()}
        for lane in [lane for lane in self._aside_lanes if lane.idle and lane not in wanted]:
            self._aside_lanes.remove(lane)
            lane.close()
        if self._aside_lanes:
            asyncio.get_running_loop().call_later(_ASIDE_SECONDS / 4, self._bring_back)

    def _new_lane(self, size: int, is_aside: bool) -> Lane:
        return Lane(size, partial(self._start_worker, is_aside))

    async def _start_worker(self, is_aside: bool) -> WorkerHandle:
        taken = {worker.slot for worker in self.workers}
        slot, settings = next(slot for slot in self._slots if slot not in taken), self._settings
        masks = min(_MAX_MASK_BYTES, settings.worker_memory // 8, settings.cache_bytes // 8)
        order = AsWorker(slot, is_aside, settings.worker_memory, masks, settings.cache_bytes)
        worker = await WorkerHandle.start(self._forker, order)
        worker.step_seconds = self.step_seconds
        worker.on_costly, worker.on_stall = self._set_aside, self._quarantine
        return worker
