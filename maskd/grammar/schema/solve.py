"""Turning formulas into a union of cases, by bounded case splits."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeGuard

from maskd.grammar.schema import formulas as f
from maskd.grammar.schema import leaves, overlaps
from maskd.grammar.schema.cases import (
    EVERYTHING,
    Array,
    Case,
    Formula,
    Gap,
    Goal,
    Object,
    Place,
    Values,
    join,
    meet,
)

MAX_CASES = 512

# Past this many cases for one branch of a oneOf, it is kept apart in a cheaper way.
_MAX_EXACT_SPLIT = 12
# Up to this many, trying every pair is quicker than an index.
_FEW_BRANCHES = 4
_MAX_WORK = 2_000_000
_TOO_MANY = (
    f"it takes more than {MAX_CASES} cases; simplify it, or give the branches a constant tag"
)

Cases = Sequence[Case]
_JUNCTIONS = f.All, f.AnyOf


class Solver:
    """A narrow answer holds only valid values, gaps aside; a wide one holds every valid value.

    Masks are built from narrow answers. Only a wide one can prove that something is empty.
    """

    def __init__(self) -> None:
        # For a goal that nothing meets, the keyword that left nothing.
        self.blame: dict[Goal, Place] = {}
        self._solved: dict[tuple[Goal, bool], tuple[Case, ...]] = {}
        self._empty: dict[Goal, bool] = {}
        self._open: set[Formula] = set()
        self._emptied_by: Place | None = None
        self._work = 0

    def solve(self, goal: Goal, wide: bool = False) -> tuple[Case, ...]:
        if (goal, wide) not in self._solved:
            if (leaf := leaves.key_of(goal)) in leaves.solved:
                return self._solved.setdefault((goal, wide), leaves.solved[leaf])
            outer, self._open = (self._open, self._emptied_by), set()
            cases: Cases = EVERYTHING
            for formula, holds in goal:
                cases = self._restrict(cases, formula, holds, wide)
            if not cases and self._emptied_by and not wide:
                self.blame[goal] = self._emptied_by
            self._solved[goal, wide] = tuple(cases)
            leaves.remember(leaf, self._solved[goal, wide])
            self._open, self._emptied_by = outer
        return self._solved[goal, wide]

    def _restrict(self, cases: Cases, formula: Formula, holds: bool, wide: bool) -> Cases:
        """The part of `cases` for which the formula holds, or fails."""
        if not cases:
            return cases
        if formula in self._open:
            reason = "it refers to itself without going into the value; break the cycle"
            return f.with_gap(cases, Gap(formula.place, reason, fatal=True))
        self._open.add(formula)
        result = self._apply(cases, formula, holds, wide)
        self._open.remove(formula)
        if not result and not (isinstance(formula, f.All) and holds):
            self._emptied_by = formula.place
        return result

    def _apply(self, cases: Cases, formula: Formula, holds: bool, wide: bool) -> Cases:
        if isinstance(formula, f.Test):
            options = formula.cases(holds, wide)
            kept = [c for c in cases if holds and formula.kind not in (None, c.kind)]
            met = [meet(c, option) for c in cases for option in options if option.kind == c.kind]
            self._work += len(met)
            return self._bounded(kept + [c for c in met if c], cases, formula)
        if isinstance(formula, f.Not):
            return self._restrict(cases, formula.part, not holds, wide)
        if isinstance(formula, f.Disputed):
            if holds == wide:
                return cases if wide else []
            return self._restrict(cases, formula.part, holds, wide)
        if isinstance(formula, f.OneOf):
            return (self._exactly_one if holds else self._not_one)(cases, formula, wide)
        assert isinstance(formula, _JUNCTIONS)
        if isinstance(formula, f.All) == holds:
            for part in formula.parts:
                cases = self._restrict(cases, part, holds, wide)
            return cases
        if self._work > _MAX_WORK:
            return f.with_gap(cases, Gap(formula.place, _TOO_MANY))
        pieces = [piece for case in cases for piece in self._split(case, formula, holds, wide)]
        return self._bounded(pieces, cases, formula)

    def _split(self, case: Case, formula: f.All | f.AnyOf, holds: bool, wide: bool) -> Cases:
        """Where some part holds, or fails."""
        if not holds and not self._live(self._apply([case], formula, True, wide=True)):
            return [case]
        pieces: list[Case] = []
        for part in formula.parts:
            found = self._restrict([case], part, holds, wide)
            if case in found:
                return [case]
            pieces += found
        # One piece is kept even if dead, so that a refusal can say why.
        return self._live(pieces) if len(pieces) > 1 else pieces

    def _exactly_one(self, cases: Cases, formula: f.OneOf, wide: bool) -> Cases:
        parts = formula.parts
        branches = [self._live(self._restrict(cases, part, True, wide)) for part in parts]
        if wide:
            return self._bounded(itertools.chain(*branches), cases, formula)
        reach = [self._live(self._restrict(cases, part, True, True)) for part in parts]
        result: list[Case] = []
        near = self._near(reach)
        for index, branch in enumerate(_without_shared_empty_array(branches)):
            for case in branch:
                if self._work > _MAX_WORK:
                    return f.with_gap(cases, Gap(formula.place, _TOO_MANY))
                others = [other for other in near(case) if other != index]
                rivals = [parts[other] for other in others if self._overlaps(case, reach[other])]
                apart = self._keep_apart(case, rivals, _MAX_EXACT_SPLIT, cheaply=False)
                if apart is None:
                    apart = self._keep_apart(case, rivals, MAX_CASES // 4, cheaply=True)
                result += (
                    f.with_gap([case], Gap(formula.place, _TOO_MANY)) if apart is None else apart
                )
        return self._bounded(result, cases, formula)

    def _keep_apart(
        self, case: Case, rivals: list[Formula], limit: int, cheaply: bool
    ) -> Cases | None:
        cases = [case]
        for rival in rivals:
            split = [self._live(self._restrict([c], rival, False, False)) for c in cases]
            if cheaply:
                split = list(map(_without_undeclared, cases, split))
            cases = _distinct(itertools.chain(*split))
            if len(cases) > limit or (not cheaply and any(c.gaps != case.gaps for c in cases)):
                return None
        return cases

    def _not_one(self, cases: Cases, formula: f.OneOf, wide: bool) -> Cases:
        if wide:
            return cases
        none = cases
        several: list[Case] = []
        parts = formula.parts
        branches = [self._live(self._restrict(cases, part, True, wide)) for part in parts]
        near = self._near(branches)
        for index, (part, first) in enumerate(zip(parts, branches, strict=True)):
            none = self._restrict(none, part, False, wide)
            for other in sorted({n for case in first for n in near(case) if n > index}):
                several += self._live(self._restrict(first, parts[other], True, wide))
        return self._bounded([*none, *several], cases, formula)

    def _near(self, branches: Sequence[Cases]) -> Callable[[Case], Iterable[int]]:
        """Gives the numbers of the branches that a case may overlap."""
        if len(branches) <= _FEW_BRANCHES:
            return lambda _: range(len(branches))
        entries = ((number, case) for number, branch in enumerate(branches) for case in branch)
        return overlaps.Index(entries, lambda goal: self.solve(goal, wide=True)).near

    def _overlaps(self, case: Case, others: Cases) -> bool:
        met = (meet(case, other) for other in others if other.kind == case.kind)
        return any(both is not None and not self._is_dead(both) for both in met)

    def _bounded(self, pieces: Iterable[Case], whole: Cases, formula: Formula) -> Cases:
        """The bound is on splits that multiply, so a long list of branches raises it."""
        if len(found := list(pieces)) < 2:
            return found
        distinct, branches = _distinct(found), len(getattr(formula, "parts", ()))
        if len(distinct) <= max(MAX_CASES, len(whole), 2 * branches):
            return distinct
        return f.with_gap(whole, Gap(formula.place, _TOO_MANY))

    def _live(self, cases: Cases) -> list[Case]:
        return [case for case in cases if not self._is_dead(case)]

    def _is_dead(self, case: Case) -> bool:
        """True only if a member that it needs surely cannot exist."""
        if isinstance(case, Object):
            goals = [*case.goals(case.required, surely=True).values()]
            goals += [needed.goal for needed in case.needed_rules]
        elif isinstance(case, Array):
            goals = [case.item(index) for index in range(min(case.low, len(case.prefix) + 1))]
            goals += [
                join(case.rest, (need.goal,))
                for need in case.contains
                if need.low and need.start >= len(case.prefix)
            ]
        else:
            return False
        return any(map(self._is_empty, goals))

    def _is_empty(self, goal: Goal) -> bool:
        if goal not in self._empty:
            # A goal that is met again during its own check is assumed not to be empty.
            self._empty[goal] = False
            self._empty[goal] = all(map(self._is_dead, self.solve(goal, wide=True)))
        return self._empty[goal]


def _distinct(cases: Iterable[Case]) -> list[Case]:
    """Without repeats, and with the listed values of each kind in one case."""
    found: dict[object, Case] = {}
    later: dict[object, list[tuple[Any, ...]]] = {}
    for case in cases:
        key = (case.kind, case.gaps) if isinstance(case, Values) else case
        if found.setdefault(key, case) is not case and isinstance(case, Values):
            later.setdefault(key, []).append(case.values)
    for group, lists in later.items():
        first = found[group]
        assert isinstance(first, Values)
        found[group] = replace(first, values=join(first.values, *lists))
    return list(found.values())


def _without_shared_empty_array(branches: list[list[Case]]) -> list[list[Case]]:
    """If two branches take [], none may. Lists of different items then overlap no more."""

    def takes_it(case: Case) -> TypeGuard[Array]:
        return isinstance(case, Array) and not (case.low or case.gaps)

    if sum(any(map(takes_it, branch)) for branch in branches) < 2:
        return branches
    return [
        [replace(c, low=1) if takes_it(c) else c for c in branch if not takes_it(c) or c.high != 0]
        for branch in branches
    ]


def _without_undeclared(case: Case, pieces: list[Case]) -> list[Case]:
    """Gives up the pieces that differ from the case only in names that it does not declare."""
    if not isinstance(case, Object):
        return pieces
    known = case.required.union(case.declared)

    def on_known(piece: Object) -> object:
        members = [member for member in piece.properties if member[0] in known and member[1]]
        return members, piece.required, piece.rules, piece.needed_rules, piece.low, piece.high

    objects = [piece for piece in pieces if isinstance(piece, Object)]
    for piece in objects:
        if on_known(piece) == on_known(case) and piece.gaps == case.gaps:
            return [piece]
    plain = [p for p in objects if p.required <= known and p.needed_rules == case.needed_rules]
    return list(plain) or pieces
