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
from maskd.server.processes.worker_group import WorkerGroup
from maskd.server.processes.worker_handle import GrammarUse, WorkerHandle
from maskd.server.settings import Settings
from maskd.tokens.vocab import Vocab
from maskd.worker.messages import AsWorker

logger = logging.getLogger(__name__)

_MAX_ASIDE_GROUPS = 8
_MAX_MASK_BYTES = 128 << 20
# A grammar that was set aside returns to its shared group after this long without a slow step.
_ASIDE_SECONDS = 60.0


@dataclass
class _Aside:
    group: WorkerGroup
    until: float = 0


class TokenizerProcesses:
    """One tokenizer's workers, compilers and deriver.

    A call into a grammar library cannot be interrupted, so the workers are split into groups.
    Schemas, regexes and the like share one group. Handwritten grammars (EBNF and Lark), whose
    ambiguity has no bound, share a second. A grammar whose steps prove slow is *set aside*: it
    moves to a group with one low-priority worker, where it delays only other slow grammars.
    """

    def __init__(
        self,
        tokenizer_id: str,
        vocab: Vocab,
        settings: Settings,
        quarantine: Callable[[GrammarUse], None],
    ) -> None:
        self.tokenizer_id = tokenizer_id
        self.vocab = vocab
        # Two Progress slots per worker, so that a dying worker never shares one with its successor.
        slots = 2 * (2 * settings.workers + _MAX_ASIDE_GROUPS)
        self._forker, self._slots = Forker(vocab, slots), itertools.cycle(range(slots))
        self.compilers = Compilers(self._forker, settings)
        self.deriver = DeriverHandle(self._forker, settings)
        self.sessions = 0
        # The seconds that workers have spent on each cached grammar, by its serial.
        self.step_seconds: dict[int, float] = {}
        self.aside: dict[GrammarUse, _Aside] = {}
        self._settings, self._quarantine = settings, quarantine
        self._usual = self._new_group(settings.workers)
        self._handwritten = self._new_group(settings.workers, has_files=True)
        self._aside_groups: list[WorkerGroup] = []

    @property
    def workers(self) -> list[WorkerHandle]:
        groups = self._usual, self._handwritten, *self._aside_groups
        return [worker for group in groups for worker in group.workers]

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

    def group(self, needs_slow_group: bool, use: GrammarUse | None = None) -> WorkerGroup:
        if use in self.aside:
            return self.aside[use].group
        return self._handwritten if needs_slow_group else self._usual

    def unload(self, grammar: int) -> None:
        self.step_seconds.pop(grammar, None)
        for worker in self.workers:
            worker.forget_grammar(grammar)

    def close(self) -> None:
        self.compilers.close()
        self.deriver.close()
        for group in (self._usual, self._handwritten, *self._aside_groups):
            group.close()
        self._forker.close()

    def _set_aside(self, use: GrammarUse) -> None:
        if use not in self.aside:
            if not self._aside_groups:
                asyncio.get_running_loop().call_later(_ASIDE_SECONDS, self._bring_back)
            if len(self._aside_groups) < _MAX_ASIDE_GROUPS:
                self._aside_groups.append(
                    group := self._new_group(1, is_aside=True, has_files=True)
                )
            else:
                group = min(self._aside_groups, key=lambda group: group.sequences)
            self.aside[use] = _Aside(group)
            metrics.set_aside.inc()
            logger.warning(
                "grammar set aside on a separate worker, because its steps are slow",
                extra=senders.about(*use),
            )
        self.aside[use].until = time.monotonic() + _ASIDE_SECONDS

    def _bring_back(self) -> None:
        """Returns grammars that are no longer slow to their shared groups. Stops unused groups."""
        now = time.monotonic()
        self.aside = {use: a for use, a in self.aside.items() if a.until > now}
        wanted = {aside.group for aside in self.aside.values()}
        for group in [group for group in self._aside_groups if group.idle and group not in wanted]:
            self._aside_groups.remove(group)
            group.close()
        if self._aside_groups:
            asyncio.get_running_loop().call_later(_ASIDE_SECONDS / 4, self._bring_back)

    def _new_group(self, size: int, is_aside: bool = False, has_files: bool = False) -> WorkerGroup:
        return WorkerGroup(size, partial(self._start_worker, is_aside, has_files))

    async def _start_worker(self, is_aside: bool, has_files: bool) -> WorkerHandle:
        taken = {worker.slot for worker in self.workers}
        slot, settings = next(slot for slot in self._slots if slot not in taken), self._settings
        masks = min(_MAX_MASK_BYTES, settings.worker_memory // 8, settings.cache_bytes // 8)
        order = AsWorker(
            slot, is_aside, settings.worker_memory, masks, settings.cache_bytes, has_files
        )
        worker = await WorkerHandle.start(self._forker, order)
        worker.step_seconds = self.step_seconds
        worker.on_costly, worker.on_stall = self._set_aside, self._quarantine
        return worker
