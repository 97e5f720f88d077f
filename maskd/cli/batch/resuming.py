"""Which of an earlier run's results belong to which rows, and which of them still hold."""

import enum
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from maskd.cli.batch import exact, fingerprints
from maskd.cli.batch.fingerprints import Job
from maskd.cli.batch.formats import CONFIDENCE, Found
from maskd.cli.batch.items import Item, Items
from maskd.cli.batch.results import Results
from maskd.cli.batch.validators import Validators
from maskd.cli.errors import CommandError


class Change(enum.Enum):
    """Why a result is done again."""

    ROW = "the row has changed"
    MODEL = "the model has changed"
    PROMPT = "the prompt has changed"
    GRAMMAR = "the grammar has changed"
    VALIDATORS = "the validators have changed, or would not give it"
    OLD = "an older release wrote it, which did not record its weights or its steering"
    ROOM = "it was steered, and now has more room"
    UNRATED = "it has no confidence"

    @property
    def is_still_good(self) -> bool:
        """Whether it is better than a failure."""
        return self in (Change.OLD, Change.ROOM, Change.UNRATED)


@dataclass
class Rerun:
    items: Items
    results: Results
    job: Job
    validators: Validators
    max_tokens: int
    wants_confidence: bool

    def plan(self, may_drop: bool) -> dict[int, Change]:
        """Places the results, and returns those to do again by their rows' indexes."""
        found = self.results.read()
        strays = self._place(found)
        if not may_drop:
            self._refuse_another_job(found, strays)
        pairs = enumerate(zip(self.items.all, self.results.placed, strict=True))
        return {
            n: change for n, (item, old) in pairs if old and (change := self._change(item, old))
        }

    def _place(self, found: list[Found]) -> list[Found]:
        """Returns the results that are for no row."""
        items, placed = self.items.all, self.results.placed
        # A run that was killed leaves a new result after the one that it replaces.
        left = sorted(found, key=lambda each: (not self._is_current(each), each.line))
        keys: list[Callable[[str, str], Hashable]] = [
            lambda name, row: (name, row),
            # A row without an id has another number once rows before it come or go.
            lambda name, row: row,
            lambda name, row: name,
        ]
        # Of two rows with one id, the faulty one had no result.
        order = sorted(range(len(items)), key=lambda index: bool(items[index].fault))
        for key in keys:
            waiting = defaultdict[Hashable, list[Found]](list)
            for each in reversed(left):
                stamp = fingerprints.read(each.fingerprint)
                waiting[key(each.id, stamp.row if stamp else "")].append(each)
            for index in order if left else ():
                item = items[index]
                if not placed[index] and (
                    own := waiting.get(key(exact.as_text(item.id), item.digest))
                ):
                    placed[index] = own.pop()
            taken = {each.line for each in placed if each}
            left = [each for each in left if each.line not in taken]
        latest = {each.id: each.line for each in found} if left else {}
        return sorted(each for each in left if latest[each.id] == each.line)

    def _is_current(self, found: Found) -> bool:
        stamp = fingerprints.read(found.fingerprint)
        return stamp is not None and stamp.job == self.job

    def _refuse_another_job(self, found: list[Found], strays: list[Found]) -> None:
        """A wrong --input or --output must not cost what the file holds."""
        name, rows = self.results.name, {item.digest for item in self.items.all}
        advice = "It is left as it is. Choose another --output, or pass --replace to let them go"
        if strays:
            raise CommandError(
                f"{name} has results for rows that {self.items.path} lacks: {len(strays)}, such as "
                f"id {strays[0].id!r:.40} on line {strays[0].line}. {advice}"
            )
        has_stamps = has_a_row = has_the_task = False
        for each in found:
            if stamp := fingerprints.read(each.fingerprint):
                has_stamps, has_a_row = True, has_a_row or stamp.row in rows
                has_the_task |= stamp.job.prompt == self.job.prompt
                has_the_task |= stamp.job.grammar == self.job.grammar
        if has_stamps and not has_a_row and len(found) > 1:
            raise CommandError(f"{name} has results for other rows than these. {advice}")
        if has_stamps and not has_the_task:
            raise CommandError(f"{name} has results for another prompt and grammar. {advice}")

    def _change(self, item: Item, found: Found) -> Change | None:
        if (stamp := fingerprints.read(found.fingerprint)) is None:
            # That release wrote the model's own text.
            is_good = self.validators.leave_alone(self.results.value_of(found))
            return Change.OLD if is_good else Change.VALIDATORS
        if stamp.row != item.digest or item.fault:
            return Change.ROW
        kinds = Change.MODEL, Change.PROMPT, Change.GRAMMAR
        for change, before, now in zip(kinds, stamp.job, self.job, strict=True):
            if before != now:
                return change
        if not self.validators.still_give(self.results.value_of(found), stamp.validators):
            return Change.VALIDATORS
        if 0 < stamp.steered_to < self.max_tokens:
            return Change.ROOM
        return Change.UNRATED if self.wants_confidence and CONFIDENCE not in found.extras else None
