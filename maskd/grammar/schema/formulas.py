"""A schema as logic over tests of one keyword each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from maskd.grammar.schema.cases import EVERYTHING, Case, Formula, Gap, Place, join


@dataclass(eq=False)
class Test(Formula):
    """`cases(holds, wide)` gives the values for which it holds, or fails.

    Where validators disagree, the narrow answer leaves the disputed values out and the wide one
    takes them in. With a `kind`, it holds for every value of another kind.
    """

    place: Place
    kind: str | None
    cases: Callable[[bool, bool], Sequence[Case]]


@dataclass(eq=False)
class All(Formula):
    """Its parts are read on first use, so a reference may lead back to it."""

    place: Place
    read_parts: Callable[[], list[Formula]]

    @cached_property
    def parts(self) -> list[Formula]:
        return self.read_parts()


@dataclass(eq=False)
class AnyOf(Formula):
    place: Place
    parts: list[Formula]


@dataclass(eq=False)
class OneOf(Formula):
    place: Place
    parts: list[Formula]


@dataclass(eq=False)
class Not(Formula):
    place: Place
    part: Formula


@dataclass(eq=False)
class Disputed(Formula):
    """A keyword from another draft, which some validators apply and others pass over."""

    place: Place
    part: Formula


def all_of(place: Place, *parts: Formula) -> All:
    return All(place, lambda: list(parts))


def test(place: Place, kind: str | None, holds: Sequence[Case], fails: Sequence[Case]) -> Test:
    return Test(place, kind, lambda wanted, _: holds if wanted else fails)


def never(place: Place) -> Test:
    return test(place, None, (), EVERYTHING)


def with_gap(cases: Sequence[Case], gap: Gap) -> list[Case]:
    return [replace(case, gaps=join(case.gaps, (gap,))) for case in cases]


def unenforced(place: Place, kind: str | None, reason: str, fatal: bool = False) -> Test:
    cases = [case for case in EVERYTHING if kind in (None, case.kind)]
    marked = with_gap(cases, Gap(place, reason, fatal))
    return test(place, kind, marked, marked)
