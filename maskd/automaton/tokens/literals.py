"""Setting a terminal's fixed texts apart, such as a schema's keys.

They differ from one grammar to the next, but few tokens fit them. Without them, grammars have the
same few terminals, and so share the costly sorting of the vocabulary into classes.
"""

from typing import NamedTuple

from maskd._memo import MOST, remember
from maskd.automaton.follower import first_bytes
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re
from maskd.tokens.prefixes import Prefixes

# Past this many tokens, or beginnings of them, classes are cheaper than a list.
_MAX_LISTED = 256


class Parted(NamedTuple):
    # It takes every token as the whole terminal does, but for those that fit `literals`.
    general: Re
    literals: Re


@remember(MOST)
def part(terminal: Re) -> Parted:
    if _is_literal(terminal):
        return Parted(a.NOTHING, terminal)
    if terminal.op != Op.AND:
        return Parted(terminal, a.NOTHING)
    excluded = [p for p in terminal.parts if p.op == Op.NOT and _is_literal(p.parts[0])]
    if not (kept := [p for p in terminal.parts if p not in excluded]):
        return Parted(terminal, a.NOTHING)
    return Parted(a.both(*kept), a.alt(*[p.parts[0] for p in excluded]))


@remember(MOST)
def fitting(literals: Re, following: frozenset[int], prefixes: Prefixes) -> list[int] | None:
    """The tokens that begin such a text, or go on past one with these bytes. None if many do."""
    found, reached = list[int](), [(b"", literals)]
    for text, rest in reached:
        for byte in following if text and rest.nullable else ():
            found += prefixes.beginning(text + bytes([byte]))
        for byte in first_bytes(rest):
            if (tokens := prefixes.spelling(longer := text + bytes([byte]))) is not None:
                found += tokens
                reached.append((longer, rest.after(byte)))
        if max(len(found), len(reached)) > _MAX_LISTED:
            return None
    return found


@remember(MOST)
def _is_literal(language: Re) -> bool:
    if language.op == Op.CHARS:
        return sum(end - start for start, end in language.data) == 1
    parts = a.sequence(language) if language.op == Op.CAT else language.parts
    return language.op in (Op.EMPTY, Op.CAT, Op.ALT) and all(map(_is_literal, parts))
