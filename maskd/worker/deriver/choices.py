"""The tokens that a state's mask allows, in groups that each lead to one state."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskd.automaton.tokens.classes import ClassRow
from maskd.worker.deriver.blobs import allows, compare, listed_tokens
from maskd.worker.deriver.state_ids import StateId, StateIds, Successors

_MAX_EXCEPTIONS = 4096


class Way(NamedTuple):
    """A group, with one of its tokens. No stop token is in any."""

    token: int
    state: Callable[[], StateId | None]
    members: Callable[[], list[int]]


class Choices(NamedTuple):
    ways: list[Way]
    # The tokens that need edges of their own. Without a class row, just these are allowed.
    listed: list[int]
    class_row: ClassRow | None = None
    # For each class, the number of its way, from 1. It is 0 for a class that has none.
    numbers: NDArray[np.intp] = np.zeros(0, np.intp)

    def by_class(self, targets: Mapping[int, int]) -> bytes:
        """The classes' targets, given those of the ways' tokens."""
        by_way = np.array([0, *[targets.get(way.token, 0) for way in self.ways]], "<u2")
        return by_way.take(self.numbers).tobytes()


def choices_of(
    key: StateId, mask: bytes, ids: StateIds, stop_tokens: frozenset[int]
) -> Choices | None:
    """None if the mask is empty, or far from what the automaton allows."""

    def one_each(tokens: list[int]) -> list[Way]:
        kept = (t for t in tokens if allows(mask, t) and t not in stop_tokens)
        return [Way(token, partial(ids.after, key, token), [token].copy) for token in kept]

    if (listed := listed_tokens(mask)) is not None:
        return Choices(one_each(listed), listed) if listed else None
    successors = ids.successors(key)
    allowed, differing = compare(successors.class_row, mask)
    if len(differing) > _MAX_EXCEPTIONS:
        return None
    exceptions = {*differing, *stop_tokens, *[t for t in successors.singled_out if allows(mask, t)]}
    ways, numbers = list[Way](), np.zeros(len(successors.examples), np.intp)
    texts, is_usual = ids.tokens, ids.usual_texts(key)
    for outcome in np.unique(successors.outcomes[allowed]).tolist():
        example = successors.examples[outcome]
        # Hundreds of tokens are only odd whitespace, and neither edges nor conditions have those.
        if texts[example].isspace() and not is_usual(texts[example]):
            continue
        members = partial(_members, successors, outcome, exceptions)
        tried = members(1) if example in exceptions or not allows(mask, example) else [example]
        if (token := next((t for t in tried if allows(mask, t)), None)) is not None:
            ways.append(Way(token, partial(successors.state_of, outcome, token), members))
            numbers[outcome] = len(ways)
    listed, by_class = sorted(exceptions), numbers.take(successors.outcomes) * allowed
    return Choices(ways + one_each(listed), listed, successors.class_row, by_class)


def _members(
    successors: Successors, outcome: int, but: Collection[int], limit: int | None = None
) -> list[int]:
    """The tokens of an outcome, or at least so many of them."""
    most, members = limit and limit + len(but), successors.class_row.members
    classes = np.flatnonzero(successors.outcomes == outcome).tolist()
    return [t for n in classes for t in members(n)[:most].tolist() if t not in but]
