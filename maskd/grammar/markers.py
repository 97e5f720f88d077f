"""Text that keeps clear of markers, such as a value that must not hold its closing tag."""

from collections.abc import Iterable, Sequence
from functools import cache

from maskd._memo import MOST, SOME, remember
from maskd.grammar.cfg import Production, Rule
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import strings
from maskd.grammar.regular.algebra import Op, Ranges, Re

_MAX_STATES = 256
_QUOTE = a.literal('"')
# A JSON string's quotes and escapes are made of these.
_IN_ESCAPES = a.ranges_of('"\\/0123456789abcdefABCDEFnrtu')
_DELIMITERS = a.ranges_of('"\\')


def any_of(texts: Iterable[str]) -> Re:
    return a.alt(*map(a.literal, texts))


@cache
def space() -> Re:
    """One character that Python's parsers would skip or strip."""
    codes = (code for code in range(0x3001) if chr(code).isspace())
    return a.chars(a.merge((code, code + 1) for code in codes))


def loosely(*pieces: str) -> Re:
    """The pieces in order, with any whitespace between them."""
    spaced = [part for piece in pieces for part in (a.repeat(space()), a.literal(piece))]
    return a.cat(*spaced[1:])


def holding(markers: Re) -> Re:
    return a.cat(a.ANYTHING, markers, a.ANYTHING)


def until(ends: Sequence[str], markers: Re) -> Re:
    """Free text and the first of `ends` after it. A greedy lexer needs them as one terminal."""
    text = a.ANYTHING
    if not all(is_clear(end[:-1], markers) for end in ends):
        # An end holds a marker, so they can be kept out only of the text before it.
        text, markers = without(markers), a.NOTHING
    earlier = a.cat(a.ANYTHING, a.alt(any_of(ends), markers), a.ANY_CHAR, a.ANYTHING)
    return a.both(a.cat(text, any_of(ends)), a.other_than(earlier))


def maybe_empty(language: Re) -> Production:
    """A terminal is never empty, so a rule has to say that it may be missing."""
    if language is a.EMPTY:
        return ()
    return (Rule([(), (language,)]),) if language.nullable else (language,)


@remember(SOME)
def without(markers: Re) -> Re:
    """All text that holds no marker."""
    return spelled_out(markers, a.SCALARS, a.NOTHING) or a.other_than(holding(markers))


@remember(SOME)
def json_without(markers: Re) -> Re:
    """All JSON strings, with their quotes, in which no marker is written out."""
    raw, escape = strings.spellings(a.SCALARS)[0], strings.any_escape(a.ANYTHING)
    assert escape is not None
    if not (a.overlap(starts(markers), _IN_ESCAPES) or may_hold(markers, _DELIMITERS)) and (
        inside := spelled_out(markers, raw.data, escape)
    ):
        return a.cat(_QUOTE, inside, _QUOTE)
    return a.both(strings.quoted(a.ANYTHING), a.cat(_QUOTE, without(markers), _QUOTE))


def is_clear(text: str, markers: Re) -> bool:
    if _first_characters(markers).isdisjoint(text):
        return True
    begun: set[Re] = set()
    for char in text:
        begun = {state.after(ord(char)) for state in (markers, *begun)} - {a.NOTHING}
        if any(state.nullable for state in begun):
            return False
    return True


@remember(SOME)
def _first_characters(markers: Re) -> frozenset[str]:
    return frozenset(chr(code) for bounds in starts(markers) for code in range(*bounds))


@remember(SOME)
def starts(language: Re) -> Ranges:
    return a.merge(bounds for ranges in language.edges().values() for bounds in ranges)


@remember(MOST)
def may_hold(language: Re, characters: Ranges) -> bool:
    """False only if none of its texts has any of these characters."""
    if language.op == Op.CHARS:
        return bool(a.overlap(language.data, characters))
    parts = a.sequence(language) if language.op == Op.CAT else language.parts
    held = (may_hold(part, characters) for part in parts)
    return language.op == Op.NOT or (all(held) if language.op == Op.AND else any(held))


@remember(SOME)
def spelled_out(markers: Re, alphabet: Ranges, escape: Re) -> Re | None:
    """All text of these characters and escapes that holds no marker.

    It has no complement, which would keep llguidance and the state cache off their fast paths.
    None unless a marker's first character comes nowhere else in one, as with `<`.
    """
    if markers is a.NOTHING:
        return a.repeat(a.alt(a.chars(alphabet), escape))
    try:
        states = a.automaton(markers, _MAX_STATES)
    except a.TooComplex:
        return None
    first = starts(markers)
    later = [r for state in states if state is not markers for r in states[state].values()]
    if markers in states[markers] or any(a.overlap(ranges, first) for ranges in later):
        return None

    def any_but(*taken: Ranges) -> Re:
        rest = a.invert(bounds for ranges in (first, *taken) for bounds in ranges)
        return a.alt(a.chars(a.overlap(alphabet, rest)), escape)

    def step(ranges: Ranges) -> Re:
        return a.chars(a.overlap(ranges, alphabet))

    @cache
    def unfinished(state: Re) -> Re:
        """From within a marker up to the next first character, without completing it."""
        if state.nullable:
            return a.NOTHING
        edges = states[state]
        onward = [a.cat(step(r), unfinished(to)) for to, r in edges.items() if to is not state]
        leaving = a.cat(any_but(*edges.values()), run)
        return a.cat(a.repeat(step(edges.get(state, ()))), a.alt(a.EMPTY, leaving, *onward))

    run = a.repeat(any_but())
    begun = [a.cat(step(ranges), unfinished(to)) for to, ranges in states[markers].items()]
    return a.cat(run, a.repeat(a.alt(*begun)))
