"""The cases of small schemas such as {"type": "string"}, which tool lists repeat by the hundred."""

from cachetools import LRUCache

from maskd._memo import MOST
from maskd.grammar.schema.cases import Case, Goal

# These mean the same in every draft, refer to nothing, and can always be enforced.
_ASSERTIONS = frozenset(("type", "enum", "minimum", "maximum", "minLength", "maxLength"))
ANNOTATIONS = frozenset(("description", "title", "default", "examples", "$comment"))
_KNOWN = _ASSERTIONS | ANNOTATIONS
_MAX_KEY = 512

solved = LRUCache[str, tuple[Case, ...]](MOST)


def key_of(goal: Goal) -> str:
    """Empty unless the goal is to satisfy one such schema."""
    if len(goal) != 1 or not goal[0][1]:
        return ""
    place = goal[0][0].place
    if place.keyword or not isinstance(place.schema, dict) or not _KNOWN.issuperset(place.schema):
        return ""
    return repr([item for item in place.schema.items() if item[0] in _ASSERTIONS])


def remember(key: str, cases: tuple[Case, ...]) -> None:
    """Skips containers, whose members point into one document, and contradictions.

    A refusal has to say where a contradiction is.
    """
    is_scalar = all(case.kind not in ("array", "object") for case in cases)
    if 0 < len(key) <= _MAX_KEY and cases and is_scalar:
        solved[key] = cases
