"""With best effort, as much of a tool's schema as can be read, so that it fails no other tool."""

import copy
from typing import Any

from maskd.grammar.arguments import lower as arguments
from maskd.grammar.arguments.layout import How
from maskd.grammar.schema import mend
from maskd.grammar.schema.lower import Unchecked, Unsatisfiable
from maskd.grammar.spec import PASSED_OVER, Problem, Refused, Spec

ANY_OBJECT = {"type": "object"}

# Each try lowers the schema again.
_MAX_TRIES = 24


def lower(schema: Any, spec: Spec, how: How) -> tuple[Any, arguments.Lowered]:
    """Also returns the schema that a call must satisfy in the end.

    What cannot be read is no part of that. What can be read but not met is, so such a call fails.
    """
    mended, checked, problems = schema, None, list[Problem]()
    for _ in range(_MAX_TRIES):
        try:
            lowered = arguments.lower(mended, spec, how)
        except Refused as refusal:
            found = refusal.problems if isinstance(refusal, Unchecked) else [refusal.problem]
            is_readable = isinstance(refusal, Unsatisfiable) or found[0].pointer is None
            if is_readable and checked is None:
                checked = mended
            problems += map(passed_over, found)
            mended = copy.deepcopy(mended)
            places = [(p.pointer, p.keyword) for p in found if p.pointer is not None]
            if not places or not mend.loosen(mended, places):
                break
            if isinstance(schema, dict) and schema.get("type") == "object":
                mended.setdefault("type", "object")
        else:
            unenforced = tuple(dict.fromkeys([*problems, *lowered.unenforced]))
            return mended if checked is None else checked, lowered._replace(unenforced=unenforced)
    lowered = arguments.lower(ANY_OBJECT, spec, how)
    unenforced = tuple(dict.fromkeys(problems))
    return ANY_OBJECT if checked is None else checked, lowered._replace(unenforced=unenforced)


def passed_over(problem: Problem) -> Problem:
    return problem._replace(cause=PASSED_OVER)
