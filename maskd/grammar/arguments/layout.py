"""Arguments as JSON that keeps clear of a format's markers, and what other layouts share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from maskd._memo import MANY, remember
from maskd.grammar import cfg, markers
from maskd.grammar.arguments.styles import Style, escaped
from maskd.grammar.cfg import Production, Rule
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import strings
from maskd.grammar.regular.algebra import Op, Re
from maskd.grammar.schema.builder import MAX_WHITESPACE
from maskd.grammar.schema.cases import Case, Gap, Goal, Place, String, Values
from maskd.grammar.schema.layout import Layout
from maskd.grammar.spec import Spec

# xgrammar has a state for each count and each place in a marker, and takes about this many.
_MAX_XGRAMMAR_STATES = 300
# Up to this many listed values get a terminal each, which is quicker to make than their union.
_FEW = 24


class How(NamedTuple):
    style: Style
    max_whitespace: int = MAX_WHITESPACE
    # Any whitespace may stand between members, and not only the template's.
    is_loose: bool = False
    is_tool: bool = False
    # For a custom tool, the grammar of its one string.
    input: Re | Rule | None = None


class Clear(Layout):
    """JSON in whose strings no marker is written out."""

    def __init__(self, spec: Spec, how: How) -> None:
        super().__init__(spec, how.max_whitespace)
        # Each subclass is another syntax.
        self.writes_json = type(self) is Clear
        self.how, self.style, self.markers = how, how.style, how.style.markers
        # Listed values and keys that were left out, since they cannot be written.
        self.unwritable: list[str] = []

    def share_with(self, outer: Clear) -> None:
        """Makes this the layout of values inside `outer`, which reports for both."""
        self.solver, self.gaps, self.unwritable = outer.solver, outer.gaps, outer.unwritable

    def member(self, name: str, goal: Goal) -> Production:
        return super().member(name, goal) if self.is_clear(name) else (a.NOTHING,)

    def listed_item(self, value: object) -> Production:
        return super().listed_item(value) if self.is_clear(value) else (a.NOTHING,)

    def text(self, language: Re, place: Place | None) -> Production:
        if not self.may_hold_marker(language):
            return super().text(language, place)
        if language is a.ANYTHING:
            return (markers.json_without(self.markers),)
        clear = self.clear_text(language)
        terminal = a.both(strings.quoted(language), between('"', clear, '"'))
        return self.terminal(terminal, a.both(language, clear), place)

    def is_clear(self, value: object) -> bool:
        if isinstance(value, str) and not markers.is_clear(value, self.markers):
            self.unwritable.append(value)
            return False
        return True

    def may_hold_marker(self, language: Re) -> bool:
        return self.markers is not a.NOTHING and (
            language.longest >= self.markers.shortest
            and markers.may_hold(language, markers.starts(self.markers))
        )

    def clear_text(self, language: Re) -> Re:
        """Text with no marker, to be intersected with this language."""
        clear = markers.without(self.markers)
        if self.spec.backend == "xgrammar" and (count := _count_in(language)) > 1:
            try:
                a.automaton(clear, _MAX_XGRAMMAR_STATES // count)
            except a.TooComplex:
                return a.repeat(a.chars(a.invert(markers.starts(self.markers))))
        return clear

    def raw(self, language: Re, place: Place | None, before: str, after: str) -> Production:
        """A string without quotes or escapes, in one terminal with the text that ends it."""
        clear = self.clear_text(language) if self.may_hold_marker(language) else a.ANYTHING
        # With its end outside the intersection, llguidance need not search far to find one.
        text = a.both(language, clear)
        return self.terminal(between(before, text, after), text, place)

    def terminal(self, terminal: Re, text: Re, place: Place | None) -> Production:
        """The terminal, or NOTHING if it could hold no such text and so would be a dead end."""
        try:
            return (a.NOTHING if _is_empty(text) else terminal,)
        except a.TooComplex:
            reason = "with the other rules for this string it takes too many states; drop one"
            return self.gap(Gap(place or Place(None, "pattern"), reason, fatal=True)), terminal

    def raw_key(self, name: str) -> str | None:
        """None if a parser would not read it back."""
        key = escaped(name, self.style.entities)
        is_safe = (
            key.isprintable() and key == key.strip() and set(key).isdisjoint(self.style.unsafe)
        )
        if key and is_safe and markers.is_clear(key, self.markers):
            return key
        self.unwritable.append(name)
        return None

    def string(self, language: Re, place: Place | None) -> Iterator[Production]:
        yield self.text(language, place)

    def around_grammar(self) -> tuple[str, str]:
        """What stands before and after a custom tool's input."""
        return '"', '"'

    def listed(self, case: Values) -> Iterator[Production]:
        texts = [self.scalar(value) for value in case.values if self.is_clear(value)]
        return ((terminal,) for terminal in terminals_of(texts))

    def _productions(self, case: Case) -> Iterator[Production]:
        if isinstance(case, Values):
            yield from self.listed(case)
        elif not isinstance(case, String):
            yield from super()._productions(case)
        elif isinstance(self.how.input, Rule):
            before, after = self.around_grammar()
            yield *before, self._by_character(self.how.input), *after
        else:
            yield from self.string(self.how.input or case.texts(), case.place)

    def _by_character(self, root: Rule) -> Rule:
        """With a terminal for each character, a greedy lexer can lose no text."""
        copies = {rule: Rule() for rule in cfg.reachable(root)}

        def spelled(symbol: cfg.Symbol) -> Production:
            if isinstance(symbol, Rule):
                return (copies[symbol],)
            if isinstance(symbol, cfg.Repeat):
                return (symbol._replace(rule=copies[symbol.rule]),)
            if isinstance(symbol, str):
                return tuple(self._character(a.ranges_of(char)) for char in symbol)
            assert isinstance(symbol, Re)
            if symbol.op == Op.REPEAT:
                return (cfg.Repeat(Rule([spelled(symbol.parts[0])]), *symbol.data),)
            return (self._character(symbol.data),)

        for rule, copy in copies.items():
            copy.productions = [sum(map(spelled, body), ()) for body in rule.productions]
        return copies[root]

    def _character(self, ranges: a.Ranges) -> Re:
        """A class of nearly all characters loses those that begin a marker, or escapes them."""
        is_open = bool(ranges) and ranges[-1][1] == a.END
        lost = a.overlap(ranges, markers.starts(self.markers)) if is_open else ()
        kept = a.overlap(ranges, a.invert(lost))
        if self.style.syntax not in ("json", "python"):
            return a.chars(kept)
        escapes = [f"\\u{code:04x}" for bounds in lost for code in range(*bounds)]
        return a.alt(*strings.spellings(kept), markers.any_of(escapes))


@remember(MANY)
def between(before: str, language: Re, after: str) -> Re:
    return a.cat(a.literal(before), language, a.literal(after))


@remember(MANY)
def _is_empty(text: Re) -> bool:
    """Where "x" may be repeated at will, any length can be met, and no search need count to it."""
    parts = text.parts if text.op == Op.AND else (text,)
    counts = [p for p in parts if p.op == Op.REPEAT and p.parts[0] is a.ANY_CHAR]
    once = a.both(*[part for part in parts if part not in counts]).after(x := ord("x"))
    is_free = once.nullable and (twice := once.after(x)).nullable and twice.after(x) is twice
    return not (is_free and len(counts) == 1) and a.is_empty(text)


def terminals_of(texts: list[str]) -> Sequence[str | Re]:
    return texts if len(texts) <= _FEW else [strings.one_of(texts)]


@remember(MANY)
def _count_in(language: Re) -> int:
    """The largest number of repetitions that it has to count."""
    parts = a.sequence(language) if language.op == Op.CAT else language.parts
    own = max(language.data[0], language.data[1] or 0) if language.op == Op.REPEAT else 0
    return max([own, *map(_count_in, parts)])
