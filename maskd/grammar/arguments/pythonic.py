"""Arguments as in a Python call: keywords, whose values are literals."""

from __future__ import annotations

import dataclasses
import keyword
from collections.abc import Iterator
from functools import partial

from maskd._memo import SOME, remember
from maskd.grammar import markers
from maskd.grammar.arguments.layout import Clear, How, between, terminals_of
from maskd.grammar.cfg import Keyed, Production, Rule
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns, strings
from maskd.grammar.regular.algebra import Re
from maskd.grammar.schema.builder import keyed
from maskd.grammar.schema.cases import Goal, Object, Place, Values
from maskd.grammar.spec import Spec

# The parsers want a letter first. Python would normalise a name beyond ASCII.
_WORD = patterns.whole("[a-zA-Z][a-zA-Z0-9_]*")
NAME = a.both(_WORD, a.other_than(markers.any_of(keyword.kwlist)))

_QUOTES = "\"'"
_BETWEEN_SINGLE_QUOTES = {'"': '"', "'": "\\'"}
_HEX = "[0-9a-fA-F]"
# Unlike JSON, Python keeps the backslash of `\/`, and does not join a pair of surrogates.
_ESCAPE = patterns.whole(rf'\\(["\\bfnrt]|u([0-9a-cA-CefEF]{_HEX}|[dD][0-7]){_HEX}{{2}})')


class Keywords(Clear):
    """What stands between a call's parentheses."""

    def __init__(self, spec: Spec, how: How) -> None:
        if spec.whitespace in ("auto", "flexible"):
            # OLMo's parser takes each line for a call.
            spec = dataclasses.replace(spec, whitespace="spaced")
        super().__init__(spec, how)
        self.has_object, self._names = False, _WORD if how.style.takes_keywords else NAME
        self._literals = _Literals(spec, how)
        self._literals.share_with(self)

    def grammar(self, goal: Goal) -> Rule:
        root = Rule()
        for case in self.cases(goal):
            if isinstance(case, Object):
                self.has_object, marks = True, tuple(map(self.gap, case.gaps))
                root.productions += [(*marks, *body) for body in self._productions(case)]
        self._literals.write_values()
        return root

    def whole_entry_pattern(self) -> bytes:
        return rb"=.+[,)]"

    def enclose(self, bracket: str, inside: Production) -> Production:
        return inside

    def member(self, name: str, goal: Goal) -> Production:
        if not self._names.matches(name):
            self.unwritable.append(name)
            return (a.NOTHING,)
        return f"{name}=", self._literals.value(goal)

    def other_member(self, keys: Re, place: Place | None, goal: Goal) -> Keyed:
        keys = a.both(keys, NAME)
        key = self.terminal(between("", keys, "="), keys, place)
        return keyed(key, (self._literals.value(goal),))


class _Literals(Clear):
    """Templates differ in their quotes, and in writing True or true. The parsers read them all."""

    def member(self, name: str, goal: Goal) -> Production:
        return *self.listed_item(name), self.mark(":"), self.value(goal)

    def listed_item(self, value: object) -> Production:
        return (markers.any_of(self._spellings(value)),)

    def listed(self, case: Values) -> Iterator[Production]:
        texts = [text for value in case.values for text in self._spellings(value)]
        return ((terminal,) for terminal in terminals_of(texts))

    def string(self, language: Re, place: Place | None) -> Iterator[Production]:
        return (self._text(language, place, quote) for quote in _QUOTES)

    def text(self, language: Re, place: Place | None) -> Production:
        """A key or an item that must differ from others, which is only told for JSON's quotes."""
        return self._text(language, place, '"')

    def _text(self, language: Re, place: Place | None, quote: str) -> Production:
        if not self.may_hold_marker(language):
            return self.terminal(_quoted(language, quote), language, place)
        if language is a.ANYTHING and (
            inside := markers.spelled_out(self.markers, _raw(quote), _escape(quote))
        ):
            return (between(quote, inside, quote),)
        clear = self.clear_text(language)
        terminal = a.both(_quoted(language, quote), between(quote, clear, quote))
        return self.terminal(terminal, a.both(language, clear), place)

    def _spellings(self, value: object) -> list[str]:
        if not self.is_clear(value):
            return []
        if isinstance(value, str):
            inside = (_BETWEEN_SINGLE_QUOTES.get(c) or strings.dumps(c)[1:-1] for c in value)
            return [strings.dumps(value), f"'{''.join(inside)}'"]
        is_named = value is None or isinstance(value, bool)
        return [self.scalar(value), *[str(value)] * is_named]


def _raw(quote: str) -> a.Ranges:
    return a.overlap(a.SCALARS, a.invert([(0, 0x20), *a.ranges_of(f"{quote}\\")]))


def _escape(quote: str) -> Re:
    return a.alt(_ESCAPE, a.literal(f"\\{quote}"))


@remember(SOME)
def _quoted(language: Re, quote: str) -> Re:
    if strings.any_escape(language):
        inside = a.repeat(a.alt(a.chars(_raw(quote)), _escape(quote)), *language.data)
    else:
        inside = a.substitute(language, partial(_character, quote), {})
    return between(quote, inside, quote)


def _character(quote: str, ranges: a.Ranges) -> Re:
    """Each has one spelling, or an escape could dodge a pattern."""
    if quote == '"':
        return a.alt(*strings.spellings(ranges))
    quotes = [_BETWEEN_SINGLE_QUOTES[q] for q in _QUOTES if a.overlap(ranges, a.ranges_of(q))]
    others = a.overlap(ranges, a.invert(a.ranges_of(_QUOTES)))
    return a.alt(*strings.spellings(others), markers.any_of(quotes))
