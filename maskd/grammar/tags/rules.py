"""A structural tag as plain rules, for llguidance.

Its lexer is greedy, so free text must be one terminal together with what ends it. Tags in which
free text has no such end are left to xgrammar.
"""

from collections.abc import Sequence
from typing import Any

from maskd.grammar import cfg, markers
from maskd.grammar.cfg import Production, Repeat, Rule
from maskd.grammar.parts import Frame, Part, Slot
from maskd.grammar.regular import algebra as a
from maskd.grammar.spec import Refused
from maskd.grammar.tags.lower import PART

# What follows a format: these end strings, the end of the output, or something else.
_Follows = Sequence[str] | None
_THE_END = ("",)


def to_frame(tag: Any, parts: Sequence[Part]) -> Frame:
    """Raises Refused."""
    writer = _Writer(parts)
    try:
        if tag.get("type", "structural_tag") != "structural_tag":
            raise ValueError("its type must be structural_tag")
        root = Rule([writer.then(tag["format"], _THE_END)])
    except a.TooComplex:
        raise _unsupported("so complex a regex") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Refused(f"bad structural tag: {error!r}") from None
    finite = cfg.finite_rules(root)
    if root not in finite:
        raise Refused("bad structural tag: it matches no text")
    cfg.prune(finite)
    return Frame(root, writer.slots)


def _unsupported(what: str) -> Refused:
    return Refused(f"llguidance cannot enforce {what} in a structural tag; use 'auto'")


def _text(value: Any) -> Production:
    if not isinstance(value, str):
        raise _unsupported("a token")
    return (value,) if value else ()


def _ending(follows: _Follows) -> Production:
    return (Rule(map(_text, follows)),) if follows else ()


def _free_text(until: Sequence[str], without: Sequence[str]) -> Production:
    """Text that holds none of these strings, and then the first of `until` if there is any."""
    if until:
        return (markers.until(until, markers.any_of(without)),)
    return markers.maybe_empty(a.other_than(markers.holding(markers.any_of(without))))


class _Writer:
    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = {part.name: part for part in parts}
        self.slots: list[Slot] = []
        # The start of the innermost tag around what is being written.
        self._begin = ""

    def then(self, node: Any, follows: _Follows) -> Production:
        """The format, and after it one of `follows`."""
        match node.get("type", "tag"):
            case "sequence" if node["elements"]:
                return self._sequence(node["elements"], follows)
            case "or":
                return (Rule([self.then(item, follows) for item in node["elements"]]),)
            case "any_text" if follows and (follows is _THE_END or all(follows)):
                if node.get("max_tokens") is not None or node.get("max_chars") is not None:
                    raise _unsupported("a limit on free text")
                return _free_text(() if follows is _THE_END else follows, node.get("excludes", ()))
            case "triggered_tags" if follows is _THE_END:
                return self._triggered(node)
            case kind if kind == PART and follows and not self._parts[node["name"]].has_schema:
                return self._regex(self._parts[node["name"]], follows)
            case kind if kind == PART and self._parts[node["name"]].style.syntax == "xml":
                if follows is None or any(text[:1].isspace() for text in follows):
                    raise _unsupported("XML arguments that may run into what follows them")
        return *self._closed(node), *_ending(follows)

    def _sequence(self, elements: list[Any], follows: _Follows) -> Production:
        first, *rest = elements
        if not rest:
            return self.then(first, follows)
        if rest[0].get("type") != "const_string" or not rest[0]["value"]:
            return *self.then(first, None), *self._sequence(rest, follows)
        if first.get("type") == "any_text" and rest[0]["value"] not in first.get("excludes", ()):
            # xgrammar lets such text run past the string, and one terminal cannot.
            raise _unsupported("free text that may hold the string after it")
        after = self._sequence(rest[1:], follows) if rest[1:] else _ending(follows)
        return *self.then(first, [rest[0]["value"]]), *after

    def _regex(self, part: Part, follows: Sequence[str]) -> Production:
        if follows is _THE_END:
            return (part.root,)
        languages = [p[0] if p else a.EMPTY for p in part.root.productions]
        terminal = a.cat(
            a.alt(*[x for x in languages if isinstance(x, a.Re)]), markers.any_of(follows)
        )
        if terminal.nullable or not a.is_empty(
            a.both(terminal, a.cat(terminal, a.ANY_CHAR, a.ANYTHING))
        ):
            raise _unsupported("a regex that may run into what follows it")
        return (terminal,)

    def _closed(self, node: Any) -> Production:
        """A format whose end shows without looking ahead."""
        match kind := node.get("type", "tag"):
            case "const_string":
                return _text(node["value"])
            case "tag":
                return self._tag(node, 0)
            case "tags_with_separator":
                tag = Rule([self._tag(item, 0) for item in node["tags"]])
                more = Repeat(Rule([(*_text(node["separator"]), tag)]), 0, None)
                some = (tag,) if node.get("stop_after_first") else (tag, more)
                return (Rule([some] if node.get("at_least_one") else [(), some]),)
            case "optional" | "star" | "plus":
                low, high = {"optional": (0, 1), "star": (0, None), "plus": (1, None)}[kind]
                return (Repeat(Rule([self.then(node["content"], None)]), low, high),)
        if kind == PART and self._parts[node["name"]].has_schema:
            # Until it is filled, a slot counts as matching something.
            self.slots.append(Slot(Rule([()]), self._parts[node["name"]], self._begin))
            return (self.slots[-1].rule,)
        raise _unsupported("a regex" if kind == PART else f"{kind} at this place")

    def _tag(self, node: Any, skipped: int) -> Production:
        ends = node["end"] if isinstance(node["end"], list) else [node["end"]]
        for piece in (node["begin"], *ends):
            _text(piece)
        outer, self._begin = self._begin, node["begin"] or self._begin
        content, self._begin = self.then(node["content"], ends), outer
        return *_text(node["begin"][skipped:]), *content

    def _triggered(self, node: Any) -> Production:
        triggers, excludes = node["triggers"], node.get("excludes", [])
        by_trigger: dict[str, list[Any]] = {trigger: [] for trigger in triggers}
        for tag in node["tags"]:
            matching = [t for t in triggers if t and str(tag["begin"]).startswith(t)]
            if len(matching) != 1:
                raise ValueError("each tag must begin with exactly one trigger")
            by_trigger[matching[0]].append(tag)
        stops = [*triggers, *excludes]
        call = Rule(
            (*_free_text([trigger], stops), Rule([self._tag(tag, len(trigger)) for tag in tags]))
            for trigger, tags in by_trigger.items()
            if tags
        )
        only_text = _free_text((), stops)
        rest = (Repeat(call, 0, None), *only_text)
        if node.get("at_least_one"):
            first = Rule([self._tag(tag, 0) for tag in node["tags"]])
            return (first,) if node.get("stop_after_first") else (first, *rest)
        return (Rule([only_text, (call,)]),) if node.get("stop_after_first") else rest
