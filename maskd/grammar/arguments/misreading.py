"""What a parser does to a raw string beyond finding its end, and the strings that survive it.

Parsers trim strings, drop their quotes, decode entities, or read `null` and any other JSON as such.
What they return must still satisfy the schema, so `10001` may have to be written in quotes.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from maskd.grammar import markers
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns, strings
from maskd.grammar.regular.algebra import Op, Re
from maskd.grammar.schema.cases import EVERYTHING, Case, String, Values

CDATA = "<![CDATA[", "]]>"
SPACES = "".join(chr(code) for bounds in markers.space().data for code in range(*bounds))

_ANY = r"[\x00-\U0010ffff]*"
_GAP = a.repeat(markers.space())
NULL = patterns.whole("[nN][uU][lL][lL]")
# What Python's `json` reads as anything but a string. Containers are told by their ends.
OTHER_JSON = a.cat(
    _GAP,
    patterns.whole(
        r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?|true|false|null|NaN|-?Infinity"
        rf'|\[([-0-9tfnNI"\[{{ \t\n\r]{_ANY})?\]|\{{([" \t\n\r]{_ANY})?\}}'
    ),
    _GAP,
)
# Roughly what Python's `ast.literal_eval` reads besides: other numbers, tuples and sets.
OTHER_PYTHON = patterns.whole(
    rf"([-+.0-9][-+._0-9a-fA-FjJoOxX]*|True|False|None|[(\[{{]{_ANY}[)\]}}])\s*([,#]{_ANY})?"
)
QUOTED = a.cat(_GAP, patterns.whole(rf"""\\?"{_ANY}"|'{_ANY}'"""), _GAP)
ENTITY = patterns.whole("&(#[0-9xX]|amp|lt|gt|quot|apos|QUOT)")
# Trimming or unquoting may leave nothing of these.
_BLANK = a.repeat(a.alt(markers.space(), a.chars(a.ranges_of("\"'\\"))))


@dataclass(frozen=True)
class Misreading:
    # The characters that it strips from both ends.
    trims: str = ""
    # Other texts that come back as a different string.
    changes: Re = a.NOTHING
    # What it shortens inside a string. Only patterns and listed values keep clear of it: beside a
    # counted length, that would make a token budget too slow to follow.
    shortens: Re = a.NOTHING
    # Texts that do not come back as a string, whatever the schema says.
    loses: Re = a.NOTHING
    # The same, where the schema allows a string and another type than null. Whether a string or
    # null is decoded depends on how its schema is spelled, and "10001" must stay writable.
    loses_in_unions: Re = a.NOTHING
    # A way to write any string so that it comes back.
    escape: Literal["", "json", "cdata"] = ""
    # What it acts on even in a string inside a JSON container.
    in_json: Re = a.NOTHING

    def kept(self, cases: tuple[Case, ...]) -> tuple[Case, ...]:
        """The cases, with only those spellings of a string that come back as a valid one."""
        if self == FAITHFUL or all(case in cases for case in EVERYTHING):
            return cases
        is_union = len({case.kind for case in cases} - {"null"}) > 1
        lost = a.alt(self.loses, self.loses_in_unions if is_union else a.NOTHING)
        edge = a.chars(a.ranges_of(self.trims))
        if self.trims:
            lost = a.cat(a.repeat(edge), lost, a.repeat(edge))
        changed = a.alt(self.changes, markers.holding(self.shortens))
        changed = a.alt(changed, a.cat(edge, a.ANYTHING), a.cat(a.ANYTHING, edge))
        return tuple(new for case in cases for new in self._of(case, lost, changed))

    def _of(self, case: Case, lost: Re, changed: Re) -> Iterator[Case]:
        if isinstance(case, String):
            yield from self._strings(case, lost, changed)
        elif isinstance(case, Values) and case.kind == "string":
            misread = a.alt(lost, changed)
            raw = [value for value in case.values if not misread.matches(value)]
            others = [v for v in case.values if self.escape == "cdata" or misread.matches(v)]
            if self.escape == "json":
                raw += map(strings.dumps, others)
            elif self.escape == "cdata":
                raw += [value.join(CDATA) for value in others if CDATA[1] not in value]
            yield replace(case, values=tuple(raw))
        else:
            yield case

    def _strings(self, case: String, lost: Re, changed: Re) -> Iterator[Case]:
        # A complement is free text without the lookalikes of other types.
        has_pattern = case.language is not a.ANYTHING and case.language.op != Op.NOT
        is_free = not has_pattern and case.low <= 1
        if is_free and changed is not a.NOTHING:
            # A change only shortens a string, so code may still end with a newline.
            changed = _BLANK if case.low else a.NOTHING
        raw = case
        if not (has_pattern or is_free):
            raw, changed = self._untrimmed(case), self.changes
        misread = a.alt(lost, changed)
        with suppress(a.TooComplex):
            if has_pattern and a.is_empty(a.both(case.language, misread)):
                misread = a.NOTHING
        yield replace(raw, language=a.both(raw.language, a.other_than(misread)))
        if self.escape == "cdata":
            inside = a.both(case.texts(), markers.without(a.literal(CDATA[1])))
            yield String(
                language=a.cat(a.literal(CDATA[0]), inside, a.literal(CDATA[1])), place=case.place
            )
        elif self.escape == "json" and misread is not a.NOTHING and not is_free:
            yield String(language=strings.quoted(case.texts()), place=case.place)

    def _untrimmed(self, case: String) -> String:
        """With the count inside the language, since one more intersection would be slow."""
        if not self.trims:
            return case
        edge = a.chars(a.overlap(a.SCALARS, a.invert(a.ranges_of(self.trims))))
        inside = a.repeat(a.ANY_CHAR, case.low - 2, None if case.high is None else case.high - 2)
        return String(language=a.both(case.language, a.cat(edge, inside, edge)), place=case.place)


FAITHFUL = Misreading()
