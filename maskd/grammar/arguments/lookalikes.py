"""The strings that a parser would take for another type, where values carry no type."""

from functools import lru_cache

from maskd.grammar.markers import space
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns
from maskd.grammar.regular.algebra import Re
from maskd.grammar.schema.cases import EVERYTHING, Case

# Python's int() and float() read the digits of every script, and underscores.
_NUMBER = r"[-+]?(\p{Nd}[\p{Nd}_]*(\.[\p{Nd}_]*)?|\.[\p{Nd}_]+)([eE][-+]?[\p{Nd}_]+)?"
_PATTERNS = {
    "number": _NUMBER,
    "boolean": "[tT][rR][uU][eE]|[fF][aA][lL][sS][eE]|[01]",
    "null": "[nN][uU][lL][lL]",
    "string": r'"[\x00-\U0010ffff]*"',
    # By their first two characters, since a greedy lexer has to tell them apart by then.
    "array": r'\[[-0-9tfn"\[\]{ \t\n\r][\x00-\U0010ffff]*',
    "object": r'\{["} \t\n\r][\x00-\U0010ffff]*',
}


def among(cases: tuple[Case, ...]) -> Re:
    """The strings that a parser would read as a value which these cases do not allow."""
    kinds = {case.kind for case in cases}
    # A parser tries only the types that the schema names, but for a container takes any JSON.
    read_as = kinds - {"string"} if kinds.isdisjoint(("array", "object")) else set(_PATTERNS)
    whole = {case.kind for case in EVERYTHING if case in cases}
    # Even a container that any parser would accept has its own spelling.
    return _of(frozenset(read_as - (whole - {"array", "object"})))


@lru_cache(maxsize=64)
def _of(kinds: frozenset[str]) -> Re:
    gap = a.repeat(space())
    return a.cat(gap, a.alt(*[patterns.whole(_PATTERNS[kind]) for kind in sorted(kinds)]), gap)
