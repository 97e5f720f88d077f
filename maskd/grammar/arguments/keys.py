"""The keys that a parser reads back where they are written without JSON's quotes and escapes."""

from maskd._memo import SOME, remember
from maskd.grammar import markers
from maskd.grammar.arguments.styles import Style, escaped
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Ranges, Re

_MAX_NESTING = 2


def written(keys: Re, style: Style) -> Re:
    """The texts of those among these keys."""
    keys = a.both(keys, readable(style))
    if not style.entities:
        return keys

    def spell(ranges: Ranges) -> Re:
        special = [char for char in style.entities if a.overlap(ranges, a.ranges_of(char))]
        plain = a.overlap(ranges, a.invert(a.ranges_of(style.entities)))
        return a.alt(a.chars(plain), markers.any_of(escaped(char, char) for char in special))

    return a.substitute(keys, spell, {})


@remember(SOME)
def readable(style: Style) -> Re:
    """A parser trims a key. Gemma's finds a container's end by counting brackets, also in keys."""
    pairs = [pair for pair in ("[]", "{}") if style.syntax == "gemma"]
    firsts = a.overlap(markers.starts(style.markers), a.invert(a.ranges_of(style.entities)))
    never = [(0, 0x20), *a.ranges_of(style.unsafe + "".join(pairs))]
    plain = a.invert([*never, *firsts, *markers.space().data])
    blank = a.chars(a.overlap(markers.space().data, a.invert(never)))
    # A marker's first character, with one after it that goes on to no marker.
    begun = [
        a.cat(
            a.chars(a.overlap(a.overlap(ranges, firsts), a.invert(never))),
            a.chars(a.overlap(plain, a.invert(markers.starts(rest)))),
        )
        for rest, ranges in style.markers.edges().items()
        if not rest.nullable
    ]
    piece = others = a.alt(a.chars(plain), *begun)
    groups = a.NOTHING
    for _ in range(_MAX_NESTING):
        inside = a.repeat(a.alt(piece, blank))
        allowed = (pair for pair in pairs if set(pair).isdisjoint(style.unsafe))
        groups = a.alt(*[a.cat(a.literal(p[0]), inside, a.literal(p[1])) for p in allowed])
        piece = a.alt(others, groups)
    # Before a key, Gemma's parser skips commas.
    start = a.overlap(plain, a.invert(a.ranges_of("," * bool(pairs))))
    first = a.alt(a.chars(start), *begun, groups)
    return a.cat(first, a.optional(a.cat(a.repeat(a.alt(piece, blank)), piece)))
