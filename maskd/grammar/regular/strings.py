"""The JSON text, quotes included, of the strings in a language."""

import json
import re
from collections.abc import Iterable

from maskd._memo import MANY, remember
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns
from maskd.grammar.regular.algebra import Op, Ranges, Re
from maskd.grammar.regular.machines import sets_in

_encode = json.JSONEncoder(ensure_ascii=False).encode
_MAX_FLAT = 32
# Whatever reads an expression recurses into it, so a tree stays this shallow.
_MAX_FORKS = 8
_QUOTE = a.literal('"')
_MUST_ESCAPE = a.merge([(0, 0x20), *a.ranges_of('"\\')])
_RAW = a.invert(_MUST_ESCAPE)
_SURROGATE = re.compile("[\ud800-\udfff]")
_HEX = "[0-9a-fA-F]"
# Half of a surrogate pair is no character, and UTF-8 cannot hold it.
_ANY_ESCAPE = patterns.whole(
    rf'\\(["\\/bfnrt]|u([0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}'
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}))"
)


def dumps(text: str) -> str:
    """As `json.dumps` without `ensure_ascii`, but a lone surrogate stays an escape."""
    return _encode(text).encode(errors="backslashreplace").decode()


def is_text(value: object) -> bool:
    """False for a string with half of a surrogate pair."""
    return not isinstance(value, str) or value.isascii() or not _SURROGATE.search(value)


def one_of(texts: Iterable[str]) -> Re:
    """Exactly these texts. Many become a tree, whose common beginnings are written once."""
    return _tree(list(dict.fromkeys(texts)), _MAX_FORKS)


def _tree(texts: list[str], forks: int) -> Re:
    if len(texts) <= _MAX_FLAT or not forks:
        return a.alt(*[a.cat(*map(_character, text)) for text in texts])
    first, last = min(texts), max(texts)
    pairs = enumerate(zip(first, last, strict=False))
    shared = next((place for place, (x, y) in pairs if x != y), len(first))
    branches: dict[str, list[str]] = {}
    for text in texts:
        branches.setdefault(text[shared : shared + 1], []).append(text[shared + 1 :])
    options = [a.cat(a.literal(head), _tree(rests, forks - 1)) for head, rests in branches.items()]
    return a.cat(a.literal(first[:shared]), a.alt(*options))


_character = remember(MANY)(a.literal)


def any_escape(language: Re) -> Re | None:
    """The escapes of a string that is limited in length at most. None for any other.

    Under a pattern each character has one spelling, or an escape could dodge the pattern.
    """
    if language.op != Op.REPEAT or language.parts[0] is not a.ANY_CHAR:
        return None
    return _ANY_ESCAPE


@remember(MANY)
def quoted(language: Re) -> Re:
    if escape := any_escape(language):
        character = a.alt(a.chars(_RAW), escape)
        return a.cat(_QUOTE, a.repeat(character, *language.data), _QUOTE)
    # With the intersection outermost, llguidance can tell which tokens every part allows.
    parts = language.parts if language.op == Op.AND else (language,)
    spelled: dict[Re, Re] = {}
    wanted = [part for part in parts if part.op != Op.NOT] or [a.ANYTHING]
    unwanted = [part.parts[0] for part in parts if part.op == Op.NOT]
    return a.both(
        *[a.cat(_QUOTE, _spell(part, spelled), _QUOTE) for part in wanted],
        *[a.other_than(a.cat(_QUOTE, _spell(part, spelled), _QUOTE)) for part in unwanted],
    )


@remember(MANY)
def quoted_for_lexer(language: Re) -> Re:
    """The same texts as `quoted`. A lexer is quicker if a length counts only what may come."""
    if language.op == Op.AND and len(language.parts) == 2:
        for counter, pattern in (language.parts, language.parts[::-1]):
            if any_escape(counter) and pattern.plain:
                used = a.chars(a.merge(pair for each in sets_in([pattern]) for pair in each))
                if used.data and used.data[-1][1] <= 0x80:
                    tight = a.both(pattern, a.repeat(used, *counter.data))
                    return a.cat(_QUOTE, _spell(tight, {}), _QUOTE)
    return quoted(language)


def every_spelling(character: str) -> Re:
    """As it is, with a short escape, and by its code in either case."""
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    by_code = [
        a.cat(a.literal("\\u"), *[a.chars(a.ranges_of(digit + digit.upper())) for digit in unit])
        for unit in units
    ]
    solidus = [a.literal("\\/")] if character == "/" else []
    return a.alt(*spellings(a.chars(a.ranges_of(character)).data), a.cat(*by_code), *solidus)


def _spell(language: Re, done: dict[Re, Re]) -> Re:
    return a.substitute(language, lambda ranges: a.alt(*spellings(ranges)), done)


@remember(MANY)
def spellings(ranges: Ranges) -> tuple[Re, Re]:
    """One of these characters as it is, and as an escape."""
    endings: dict[str, str] = {}
    for start, end in a.overlap(ranges, _MUST_ESCAPE):
        for code in range(start, end):
            escape = json.dumps(chr(code))[1:-1]
            endings[escape[:-1]] = endings.get(escape[:-1], "") + escape[-1]
    escapes = [a.cat(a.literal(stem), a.chars(a.ranges_of(last))) for stem, last in endings.items()]
    return a.chars(a.overlap(ranges, _RAW)), a.alt(*escapes)
