"""Spelling a language of characters in bytes, since a token may end inside a character."""

from collections.abc import Iterator

from maskd._memo import MANY, remember
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Ranges, Re

_WIDTHS: Ranges = ((0, 0x80), (0x80, 0x800), (0x800, 0x10000), (0x10000, a.END))


# The lists of an agent's tools share their names and keys.
@remember(MANY)
def literal(text: str) -> Re:
    return a.literal(text.encode(errors="surrogatepass").decode("latin-1"))


def encode(language: Re, done: dict[Re, Re]) -> Re:
    return a.substitute(language, _characters, done)


@remember(MANY)
def _characters(ranges: Ranges) -> Re:
    ascii_part, *others = [a.overlap(ranges, (width,)) for width in _WIDTHS]
    blocks = [block for part in others for low, end in part for block in _blocks(low, end - 1)]
    return a.alt(a.chars(ascii_part), *blocks)


def _blocks(low: int, high: int) -> Iterator[Re]:
    """Cuts a range of one width until each of its bytes varies independently."""
    for bits in (6, 12, 18):
        tail = (1 << bits) - 1
        if low >> bits != high >> bits and (low & tail or ~high & tail):
            cut = (low | tail) + 1 if low & tail else high & ~tail
            yield from _blocks(low, cut - 1)
            yield from _blocks(cut, high)
            return
    pairs = zip(chr(low).encode(), chr(high).encode(), strict=True)
    yield a.cat(*[a.chars(((first, last + 1),)) for first, last in pairs])
