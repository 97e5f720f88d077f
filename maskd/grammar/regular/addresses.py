"""Host names and e-mail addresses.

A name has a limit for each label and one for the whole. Counting both is exact, but takes xgrammar
too many states. A *coarse* name needs no count of its own, since its labels are few or short.
"""

import unicodedata
from collections.abc import Callable
from functools import cache

from idna import idnadata

from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Ranges, Re
from maskd.grammar.regular.patterns import ACCENTED, LEFTWARD, LETTERS, RIGHTWARD, whole

MAX_HOST, MAX_ADDRESS = 253, 254

_MAX_LABEL, _MAX_LOCAL = 63, 64
_SHORT = 30
_DOT, _AT, _HYPHEN = map(a.literal, ".@-")
_ALNUM, _INNER = whole("[A-Za-z0-9]"), whole("[A-Za-z0-9-]")
_LOWER = whole("[a-z0-9]")
_ATOM = "A-Za-z0-9!#$%&'*+/=?^_`{|}~\\-"
_MARKS = "\u0902\u0903\u093e-\u094d\u0e31\u0e34-\u0e3a\u0e47-\u0e4e"
_FIRST_RIGHTWARD = a.chars(a.overlap(whole(f"[{RIGHTWARD}]").data, whole(f"[^{_MARKS}]").data))
# With no "<", which begins the markers that a tool's strings would have to be kept clear of.
_QUOTED = r'"([ !#-;=-\[\]-~]{0,62}|([ !#-;=-\[\]-~]|\\[ -;=-~]){0,31})"'


def host(is_coarse: bool) -> Re:
    """As RFC 1123 has it, so also in Punycode. An absolute one ends in a dot."""
    return a.cat(_labels(is_coarse, MAX_HOST - 1), a.optional(_DOT))


def address(is_coarse: bool, literal: str) -> Re:
    """RFC 5321's mailbox. `literal` is the pattern of what may stand in brackets."""
    local = a.alt(_local(_ATOM, _MAX_LOCAL), a.NOTHING if is_coarse else whole(f"{_QUOTED}@"))
    labels = _labels(is_coarse, MAX_ADDRESS - _MAX_LOCAL - 1)
    return a.cat(local, a.alt(labels, a.NOTHING if is_coarse else whole(rf"\[({literal})\]")))


def international_address(is_coarse: bool, literal: str) -> Re:
    return a.alt(address(is_coarse, literal), deliverable_address(is_coarse))


def deliverable_address(is_coarse: bool) -> Re:
    """What pydantic takes: letters of any script, no quotes or brackets, and a domain with a dot.

    Masks slow down with each letter that they allow, so only a part that begins in another script
    than Latin has others.
    """
    first = a.alt(_FIRST_RIGHTWARD, whole(f"[{LEFTWARD}]"))
    other = a.cat(first, a.alt(_AT, _local(_ATOM + LETTERS, 20)))
    local = a.alt(_local(_ATOM + ACCENTED, _MAX_LOCAL), other)
    latin = f"[A-Za-z0-9{ACCENTED}]"
    other = a.cat(_FIRST_RIGHTWARD, whole(f"[0-9{RIGHTWARD}]{{0,12}}"))
    accented = whole(f"{latin}(-?{latin}){{0,20}}")
    encoded = a.cat(a.literal("xn--"), _label(_MAX_LABEL - 4))
    label = a.alt(_unencoded_label(_MAX_LABEL), encoded, accented, other)
    last = a.alt(whole("[A-Za-z]{2,24}|xn--[a-z0-9-]{1,20}[a-z]"), other)
    rightward = a.cat(a.repeat(a.cat(label, _DOT), 1, 5 if is_coarse else None), last)
    leftward = whole(rf"([{LEFTWARD}]{{1,13}}\.){{1,3}}([{LEFTWARD}]{{2,13}}|[a-z]{{2,24}})")
    return a.cat(local, a.alt(rightward, leftward))


def international_host(is_coarse: bool) -> Re:
    """Whether Punycode decodes to a valid label is not regular, so a label is written out."""
    plain = _within(MAX_HOST, _unencoded_label)
    return a.alt(plain, _international_labels(is_coarse))


def _label(most: int) -> Re:
    return a.cat(_ALNUM, a.optional(a.cat(a.repeat(_INNER, 0, most - 2), _ALNUM)))


def _unencoded_label(most: int) -> Re:
    """Two hyphens at the third place announce an encoding."""
    edge, inner = "[A-Za-z0-9]", "[A-Za-z0-9-]"
    third_and_on = f"({inner}|({edge}{inner}|-{edge}){inner}{{0,{most - 5}}})"
    return whole(f"{edge}(({inner}{third_and_on}?)?{edge})?")


def _labels(is_coarse: bool, room: int) -> Re:
    if is_coarse:
        return _within(room, _label)
    label = _label(_MAX_LABEL)
    return a.cat(label, a.repeat(a.cat(_DOT, label)))


def _within(room: int, label: Callable[[int], Re]) -> Re:
    """Few long labels, many short ones, or a long one among short ones. Any of them fits."""
    long, short = label(_MAX_LABEL), label(_SHORT)

    def more(text: Re, left: int) -> Re:
        return a.repeat(a.cat(_DOT, text), 0, left // int(text.longest + 1))

    mixed = a.optional(a.cat(short, _DOT)), long, more(short, room - _MAX_LABEL - _SHORT - 1)
    alike = [a.cat(text, more(text, room - int(text.longest))) for text in (long, short)]
    return a.alt(*alike, a.cat(*mixed))


def _local(members: str, most: int) -> Re:
    """Runs of these characters between single dots, of at most this length in all, and "@"."""
    character, shorter, texts = whole(f"[{members}]"), a.NOTHING, a.NOTHING
    for _ in range(most):
        shorter, texts = texts, a.cat(character, a.alt(_AT, texts, a.cat(_DOT, shorter)))
    return texts


def _international_labels(is_coarse: bool) -> Re:
    """Up to four, each so short that its Punycode surely has at most 62 characters.

    There a letter of an alphabet takes up to four characters, and any other five.
    """
    letters, marks, backwards = _idna_characters()
    if is_coarse:
        usual = whole(f"[a-z0-9{LETTERS}]").data
        letters, marks, backwards = a.overlap(letters, usual), (), a.overlap(backwards, usual)
    alphabets = a.chars(a.overlap(letters, ((0, 0x2000),)))
    stacking = _such_that(marks, unicodedata.combining)
    spacing = a.chars(a.overlap(marks, a.invert(stacking)))
    # Normalising could reorder two marks that stack, so none follows another.
    word = _word(13, alphabets, a.alt(alphabets, spacing), a.chars(stacking))
    words = [word, _word(11, a.chars(letters), a.chars(letters), a.NOTHING)]
    accented = a.chars(a.overlap(letters, ((0x80, 0x250),)))
    for count, length in ((1, 24), (2, 13)):
        run, hyphen = _word(length, _LOWER, _LOWER, a.NOTHING), a.optional(_HYPHEN)
        before, after = a.optional(a.cat(run, hyphen)), a.optional(a.cat(hyphen, run))
        words += [a.cat(before, a.repeat(a.cat(accented, after), count, count))] * (not is_coarse)
    # Beside a label that runs to the left, none may begin with a digit.
    leftward = _word(13, a.chars(backwards), a.chars(backwards), a.NOTHING)
    labels = a.alt(_unencoded_label(_MAX_LABEL - 1), *words), a.alt(leftward, whole("[a-z]{1,62}"))
    return a.alt(*[a.cat(label, a.repeat(a.cat(_DOT, label), 0, 3)) for label in labels])


def _word(most: int, first: Re, later: Re, mark: Re) -> Re:
    """A mark comes only after another character, and a hyphen only before a `first` one."""
    rests = [a.EMPTY]
    for room in range(1, most):
        rest, shorter = rests[-1], rests[room - 2] if room > 1 else a.NOTHING
        marked = a.cat(mark, a.optional(a.cat(later, shorter)))
        rests.append(a.alt(a.EMPTY, a.cat(later, rest), marked, a.cat(_HYPHEN, first, shorter)))
    return a.cat(first, rests[-1])


@cache
def _idna_characters() -> tuple[Ranges, Ranges, Ranges]:
    """Letters and digits that run to the right, their marks, and Hebrew and Arabic letters."""
    pairs = (divmod(packed, 1 << 32) for packed in idnadata.codepoint_classes["PVALID"])
    valid = a.overlap(a.merge(pairs), ((0, 0x10000),))
    plain = a.overlap(valid, whole(r"[\p{NFC_QC=Yes}]").data)
    letters = a.overlap(plain, whole(r"[\p{L}0-9]").data)
    forwards = _such_that(letters, lambda c: unicodedata.bidirectional(c) in ("L", "EN"))
    backwards = _such_that(
        a.overlap(letters, ((0x5D0, 0x700),)), lambda c: unicodedata.bidirectional(c) in ("R", "AL")
    )
    marks = a.overlap(plain, ((0x900, 0x1000),))
    return forwards, _such_that(marks, lambda c: unicodedata.category(c)[0] == "M"), backwards


def _such_that(ranges: Ranges, test: Callable[[str], object]) -> Ranges:
    return a.merge((code, code + 1) for pair in ranges for code in range(*pair) if test(chr(code)))
