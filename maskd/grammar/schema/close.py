"""Closing the objects that list their properties and are silent on others.

This comes after `not` is resolved, so closing never admits an invalid document.
"""

from dataclasses import replace

from maskd.grammar.schema import formulas as f
from maskd.grammar.schema.cases import EVERYTHING, Case, KeyRule, Object, Place

_HERE = Place(None, "properties")
_NO_VALUE = ((f.never(_HERE), True),)


def close(cases: tuple[Case, ...]) -> tuple[Case, ...]:
    """Objects are closed after `not` is resolved, so closing never admits an invalid document."""
    listing = [case for case in cases if isinstance(case, Object) and case.lists_properties]
    if not listing:
        return cases
    # A schema that lists properties and forgets `type` still means an object.
    if {case.kind for case in cases} == {case.kind for case in EVERYTHING}:
        cases = tuple(case for case in cases if isinstance(case, Object))
    closed = [_close(case) if isinstance(case, Object) else case for case in cases]
    kept = tuple(case for case in closed if case is not None)
    # Where only an undeclared name can satisfy the schema, it stays open.
    return kept if any(isinstance(case, Object) for case in kept) else cases


def _close(case: Object) -> Object | None:
    if case.speaks_of_others or not case.lists_properties:
        return case
    names = case.required.union(case.declared)
    has_needed_rules = all(any(w.applies(name, True) for name in names) for w in case.needed_rules)
    if case.low > len(names) or not has_needed_rules:
        return None
    return replace(case, rules=(*case.rules, KeyRule(_HERE, None, names, (), _NO_VALUE)))
