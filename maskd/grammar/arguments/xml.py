"""Arguments as XML-like elements, with strings written raw."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace

from maskd.grammar import markers
from maskd.grammar.arguments import lookalikes, terminals
from maskd.grammar.arguments.keys import written
from maskd.grammar.arguments.layout import Clear, How, between, terminals_of
from maskd.grammar.arguments.lookalikes import Coerced
from maskd.grammar.arguments.styles import KINDS
from maskd.grammar.cfg import Keyed, Production, Rule, Symbol
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns
from maskd.grammar.regular.algebra import Re
from maskd.grammar.schema.builder import keyed
from maskd.grammar.schema.cases import (
    EVERYTHING,
    Array,
    Case,
    Gap,
    Goal,
    Number,
    Object,
    Place,
    String,
    Values,
    kind_of,
)
from maskd.grammar.spec import Spec

_FIRSTS = dict(zip(KINDS, ('"', "-0123456789", "tf", "n", "[", "{"), strict=True))
_UNMATCHED = (
    "in this format a key comes again after its value, which a mask cannot check for an "
    "undeclared one; declare the keys"
)


class Xml(Coerced):
    """A value's rule runs from after its key to the end of its closing tag."""

    def __init__(self, spec: Spec, how: How) -> None:
        super().__init__(spec, how)
        style = how.style
        self.comma = ()
        self._is_loose = how.is_loose or (spec.whitespace == "flexible" and not style.is_rigid)
        self._may_skip_pad = self._is_loose or style.pad_is_optional
        free = patterns.whole(rf"[ \t\n\r]{{0,{how.max_whitespace}}}")
        self._after = markers.maybe_empty(free if self._is_loose else style.gap)
        self._before = self._after if self._is_loose else ()
        self.has_object = False
        self._strings: set[Symbol] = set()
        # For containers, where they are JSON.
        self._json = Coerced(spec, how._replace(style=style.as_json))
        self._json.share_with(self)
        # The containers that stand beside a string, each as one terminal if it can be.
        self._terminals: dict[Case, Re | None] = {}

    def grammar(self, goal: Goal) -> Rule:
        self.find_unions(goal)
        root = Rule()
        if_empty = () if self._is_loose else markers.maybe_empty(self.style.if_empty)
        for case in super().cases(goal):
            if isinstance(case, Object):
                self.has_object, marks = True, tuple(map(self.gap, case.gaps))
                for body in super()._productions(case):
                    root.productions.append((*marks, *self._before, *(body or if_empty)))
        self.write_values()
        self._json.write_values()
        return root

    def cases(self, goal: Goal) -> tuple[Case, ...]:
        """Where no type is written, each text must read back as the case that wrote it."""
        style = self.style
        cases = super().cases(goal) if style.heads else Clear.cases(self, goal)
        kinds = {case.kind for case in cases}
        if style.heads or "string" not in kinds or len(kinds) == 1:
            return style.misreading.kept(cases)
        if all(case in cases for case in EVERYTHING):
            return (String(), Array(low=1), Object(low=1)) if style.item else (String(),)
        tried, kept = lookalikes.types_of(cases, style), frozenset[str]()
        if style.is_coerced and not style.item and String() in cases and Array() in cases:
            # Whether or not a text is JSON, it is valid.
            cases, kept = tuple(c for c in cases if c.kind != "array"), frozenset(["array"])
        confusing = lookalikes.among(cases, tried, self.spec, kept)
        if style.item:
            # An empty container would be read back as an empty string.
            cases = tuple(
                replace(c, low=max(1, c.low)) if isinstance(c, Array | Object) else c for c in cases
            )
        else:
            confusing = a.alt(confusing, *map(self._shadow, cases))
        return style.misreading.kept(lookalikes.without(cases, confusing))

    def _shadow(self, case: Case) -> Re:
        """The strings that a greedy lexer could not tell from this case, if it is a container.

        There are none if it can be one terminal. Else they are those that begin as it does.
        """
        if not isinstance(case, Array | Object):
            return a.NOTHING
        if case not in self._terminals:
            rule = self.rule(*self._json._productions(case))
            self._json.write_values()
            self._terminals[case] = terminals.as_one(rule, self._json)
        if self._terminals[case] is not None:
            return a.NOTHING
        bracket, seconds = "{", '"}'
        if isinstance(case, Array):
            items = self._json.cases(case.item(0))
            bracket, seconds = "[", "".join(["]", *[_FIRSTS[item.kind] for item in items]])
        seconds += "" if isinstance(self._json.mark(bracket), str) else " \t\n\r"
        return a.cat(a.literal(bracket), a.chars(a.ranges_of(seconds)), a.ANYTHING)

    def member(self, name: str, goal: Goal) -> Production:
        if (key := self.raw_key(name)) is None:
            return (a.NOTHING,)
        style = self.style
        return style.open + key + style.key_end, *self._rest(self.value(goal), key + ">")

    def other_member(self, keys: Re, place: Place | None, goal: Goal) -> Keyed:
        style, keys, marks, again = self.style, written(keys, self.style), [], a.NOTHING
        if style.repeats_key:
            if not self.spec.best_effort:
                return Keyed((), a.NOTHING, ())
            marks = [self.gap(Gap(place or Place(None, "additionalProperties"), _UNMATCHED))]
            again = between("", written(a.ANYTHING, style), ">")
        key = between(style.open, keys, style.key_end)
        return keyed(
            (*marks, *self.terminal(key, keys, place)), self._rest(self.value(goal), again)
        )

    def item(self, goal: Goal) -> Production:
        return self.style.item, *self._rest(self.value(goal), "item>")

    def listed_item(self, value: object) -> Production:
        listed = self.rule(*self.listed(Values(kind_of(value), (value,))))
        return self.style.item, *self._rest(listed, "item>")

    def distinct_item(self, terminal: Production) -> Keyed:
        *marks, key = terminal
        style, after = self.style, (*["item>"] * self.style.repeats_key, *self._after)
        if isinstance(key, str):
            value = json.loads(key)
            *head, key = next(self.listed(Values(kind_of(value), (value,))), (a.NOTHING,))
        elif key in self._strings:
            head = list(self._head("string", ""))
        else:
            head, after = list(self._head("number", "")), (style.close, *after)
        return keyed((*marks, style.item, *head, key), after)

    def text(self, language: Re, place: Place | None) -> Production:
        terminal = self.raw(language, place, "", self.style.close)
        self._strings.add(terminal[-1])
        return terminal

    def enclose(self, bracket: str, inside: Production) -> Production:
        return inside

    def _rest(self, value: Rule, key_again: str | Re) -> Production:
        style = self.style
        before = (*self._after, style.value_open) if style.value_open else ()
        return *before, value, *[key_again] * style.repeats_key, *self._after

    def _productions(self, case: Case) -> Iterator[Production]:
        style = self.style
        if isinstance(case, Number):
            *marks, language = self.number(case)
            assert isinstance(language, Re)
            yield from ((*marks, *body) for body in self._scalar(case.kind, language))
        elif not isinstance(case, Array | Object):
            yield from super()._productions(case)
        elif style.item:
            before = (*self._head(case.kind, ""), *self._before) if style.heads else ()
            yield from ((*before, *body, style.close) for body in super()._productions(case))
        elif whole := self._terminals.get(case):
            yield from self._scalar(case.kind, whole)
        else:
            inside = self.rule(*self._json._productions(case))
            for pad in self._pads():
                yield *self._head(case.kind, pad), inside, pad + style.close

    def listed(self, case: Values) -> Iterator[Production]:
        if case.kind == "string":
            texts = list(filter(self.is_clear, case.values))
        else:
            texts = list(map(self.scalar, case.values))
            texts += (
                map(str, case.values)
                if case.kind == "boolean" and self.style.python_booleans
                else ()
            )
        for pad in self._pads():
            # Without padding, a parser would trim the value itself.
            kept = [t for t in texts if pad == self.style.pad or t == t.strip(self.style.pad)]
            for terminal in terminals_of([text + pad + self.style.close for text in kept]):
                yield *self._head(case.kind, pad), terminal

    def string(self, language: Re, place: Place | None) -> Iterator[Production]:
        style = self.style
        if language is a.ANYTHING:
            # Whatever a parser trims, the rest is valid.
            head = self._head("string", "" if self._may_skip_pad else style.pad)
            yield *head, *self.text(language, place)
            return
        for pad in self._pads():
            if pad != style.pad:
                edge = a.chars(a.invert(a.ranges_of(style.pad)))
                bare = a.optional(a.cat(edge, a.optional(a.cat(a.ANYTHING, edge))))
                language = a.both(language, bare)
            terminal = self.raw(language, place, "", pad + style.close)
            yield *self._head("string", pad), *terminal

    def around_grammar(self) -> tuple[str, str]:
        style = self.style
        return "".join(style.heads[:1]) + style.pad, style.pad + style.close

    def _scalar(self, kind: str, language: Re) -> Iterator[Production]:
        """One terminal with the closing tag.

        Otherwise a greedy lexer would go on into a string that begins alike.
        """
        for pad in self._pads():
            yield *self._head(kind, pad), between("", language, pad + self.style.close)

    def _pads(self) -> tuple[str, ...]:
        return (self.style.pad, "") if self._may_skip_pad and self.style.pad else (self.style.pad,)

    def _head(self, kind: str, pad: str) -> Production:
        head = (self.style.heads[KINDS.index(kind)] if self.style.heads else "") + pad
        return (head,) if head else ()
