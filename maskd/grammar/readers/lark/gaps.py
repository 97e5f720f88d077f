"""Bounding the whitespace in ignored text, which a model could otherwise write for ever."""

from maskd.grammar import markers
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import machines
from maskd.grammar.regular.algebra import Op, Re
from maskd.grammar.schema.builder import MAX_WHITESPACE


def is_whitespace(language: Re) -> bool:
    others = a.invert(markers.space().data)
    return not any(a.overlap(chars, others) for chars in machines.sets_in([language]))


def bounded(language: Re, done: dict[Re, Re]) -> Re:
    """The text of a comment stays as long as it likes."""
    if language not in done:
        inner = a.sequence(language) if language.op == Op.CAT else language.parts
        parts = [bounded(part, done) for part in inner]
        if language.op == Op.REPEAT and language.data[1] is None:
            done[language] = _loop(parts[0], language.data[0])
        else:
            done[language] = a.build(language.op, parts, language.data)
    return done[language]


def _loop(item: Re, low: int) -> Re:
    options = item.parts if item.op == Op.ALT else (item,)
    space = a.alt(*filter(is_whitespace, options))
    other = a.alt(*[option for option in options if not is_whitespace(option)])
    if other is a.NOTHING:
        return a.repeat(item, low, max(low, MAX_WHITESPACE))
    run = a.repeat(space, 0, MAX_WHITESPACE)
    return a.cat(a.repeat(item, low, low), run, a.repeat(a.cat(other, run)))
