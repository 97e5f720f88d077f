"""From the trees that Lark has read to rules."""

import re
from collections.abc import Callable
from typing import Any

from lark.grammar import Symbol

from maskd.grammar import cfg
from maskd.grammar.parts import Part, Slot
from maskd.grammar.readers import source
from maskd.grammar.readers.lark import contexts, definitions, dialect, gaps, merge, regexes
from maskd.grammar.readers.lark.matching import Gap, Terminal
from maskd.grammar.readers.lark.paths import Ends
from maskd.grammar.readers.lark.places import Places, Use, too_complex
from maskd.grammar.readers.source import Mistake, Read, Vocabulary
from maskd.grammar.regular.algebra import TooComplex
from maskd.grammar.regular.patterns import Unsupported

_MAX_TEMPLATE_USES = 5000
_COUNTS = {"?": (0, 1), "*": (0, None), "+": (1, None)}

# A template's argument is a name, a literal's tree, or another template's rule.
_Arguments = dict[str, Any]
# Takes a schema's JSON, a name for it and its line.
ReadSchema = Callable[[str, str, int], Part]


def read(text: str, vocabulary: Vocabulary | None, read_schema: ReadSchema) -> Read:
    """Raises Mistake or Foreign."""
    return _Writer(dialect.to_plain(text), vocabulary, read_schema).read()


class _Writer:
    def __init__(
        self, plain: dialect.Plain, vocabulary: Vocabulary | None, read_schema: ReadSchema
    ) -> None:
        self._plain, self._vocabulary, self._read_schema = plain, vocabulary, read_schema
        self._defined = definitions.load(plain)
        self._rules: dict[tuple[str, tuple[Any, ...]], cfg.Rule] = {}
        self._waiting: list[tuple[cfg.Rule, Any, _Arguments, int]] = []
        # The regex of each terminal, by its name or its text, and its line.
        self._patterns: dict[str, tuple[str, int]] = {}
        # Each use of a terminal with its name, and each place for ignored text with None.
        self._uses: list[tuple[cfg.Rule, str | None]] = []
        self._slots: list[Slot] = []
        self._mentions: list[str] = []

    def read(self) -> Read:
        if "start" not in self._defined.rules:
            raise Mistake(1, "there is no rule named 'start', where an output starts")
        line = self._plain.line_of("start")
        root = cfg.Rule([(self._rule("start", (), line), *self._gap())])
        for rule, tree, arguments, where in self._waiting:
            rule.productions = self._alternatives(tree, arguments, where)
        self._check_endings(root)
        self._fill_uses(root)
        places = Places(root, self._slots)
        try:
            root = contexts.resolve(root, places)
        except TooComplex:
            raise Mistake(line, "its terminals run into each other in too many ways") from None
        if not source.drop_dead_ends(root):
            raise _no_text(places, line)
        merge.merge(root, set(filter(places.is_leaf, cfg.reachable(root))))
        return Read(root, "\n".join(self._mentions), self._slots, bool(self._defined.ignored))

    def _check_endings(self, root: cfg.Rule) -> None:
        """Lark passes over a rule that cannot finish. llguidance would follow it, and be stuck."""
        finite = cfg.finite_rules(root)
        for (name, _), rule in self._rules.items():
            if rule not in finite and (name == "start" or self._plain.is_extended):
                written = self._plain.written.get(name, name)
                raise source.never_finishes(written, self._plain.line_of(name), root in finite)

    def _fill_uses(self, root: cfg.Rule) -> None:
        for name in self._defined.ignored:
            self._note_terminal(name, self._plain.line_of("%ignore"))
        widths = (regexes.parse(pattern).getwidth()[0] for pattern, _ in self._patterns.values())
        # Lark refuses a terminal that may be empty, so such a file was not written for it.
        is_loose = self._plain.is_extended or not all(widths)
        terminals = {name: self._terminal(name, is_loose) for name in self._patterns}
        ignored = [terminals[name] for name in self._defined.ignored]
        for number, terminal in enumerate(ignored):
            # A comment that could end anywhere would hide nothing.
            if is_loose and not (terminal.plain and gaps.is_whitespace(terminal.plain)):
                ignored[number] = self._terminal(self._defined.ignored[number], False)
        gap = Gap(tuple(ignored))
        uses = {stand_in: Use(terminals[name] if name else gap) for stand_in, name in self._uses}
        for rule in cfg.reachable(root):
            rule.productions = [
                tuple(uses.get(s, s) if isinstance(s, cfg.Rule) else s for s in production)
                for production in rule.productions
            ]

    def _terminal(self, name: str, is_loose: bool) -> Terminal:
        pattern, line = self._patterns[name]
        written = "ignored text" if name.startswith("__") else self._plain.written.get(name, name)
        try:
            terminal = Terminal(pattern, is_loose, written[:60], line)
        except Unsupported as error:
            reason = f"{written[:60]} has {error}, which no mask can enforce; rewrite it"
            raise Mistake(line, reason) from None
        except TooComplex:
            raise too_complex(written[:60], line) from None
        if name in self._plain.lazy:
            terminal.ends = Ends.AT_FIRST
        self._mentions.append(pattern.replace("\\", ""))
        return terminal

    def _rule(self, name: str, given: tuple[Any, ...], line: int) -> cfg.Rule:
        if (name, given) not in self._rules:
            parameters, tree = self._defined.rules.get(name, ((), None))
            if tree is None:
                raise self._only_declared(name, line)
            if len(parameters) != len(given):
                raise Mistake(line, f"{name} takes {len(parameters)} arguments, not {len(given)}")
            if len(self._rules) > len(self._defined.rules) + _MAX_TEMPLATE_USES:
                raise Mistake(line, f"the template {name} keeps making new rules")
            rule = self._rules[name, given] = cfg.Rule()
            line = self._plain.line_of(name) if name in self._plain.lines else line
            self._waiting.append((rule, tree, dict(zip(parameters, given, strict=True)), line))
        return self._rules[name, given]

    def _only_declared(self, name: str, line: int) -> Mistake:
        declaring = set(self._plain.lines.get("%declare", ()))
        return Mistake(
            min(declaring.intersection(self._plain.lines.get(name, ())), default=line),
            f"{name} is only declared, so a post-lexer such as Lark's Indenter would have to make "
            f"it for the rule on line {line}, and a mask cannot follow one; define it as text",
        )

    def _alternatives(self, tree: Any, arguments: _Arguments, line: int) -> list[cfg.Production]:
        if tree.data == "expansions":
            return [
                p for child in tree.children for p in self._alternatives(child, arguments, line)
            ]
        if tree.data == "alias":
            return self._alternatives(tree.children[0], arguments, line)
        return [tuple(s for child in tree.children for s in self._item(child, arguments, line))]

    def _item(self, tree: Any, arguments: _Arguments, line: int) -> cfg.Production:
        match tree.data, tree.children:
            case "expansions", _:
                return (cfg.Rule(self._alternatives(tree, arguments, line)),)
            case "maybe", [inner]:
                return (cfg.Repeat(cfg.Rule(self._alternatives(inner, arguments, line)), 0, 1),)
            case "expr", [inner, operator, *bounds]:
                low, high = _COUNTS.get(operator) or (int(bounds[0]), int(bounds[-1]))
                item = cfg.Rule([self._item(inner, arguments, line)])
                return (cfg.Repeat(item, low, None if high == dialect.UNBOUNDED else high),)
        value = self._value(tree.children[0], arguments, line)
        if isinstance(value, cfg.Rule):
            return (value,)
        if isinstance(value, str) and value not in self._defined.terminals:
            leaf = self._extension(value)
            return (*self._gap(), leaf) if leaf else (self._rule(value, (), line),)
        name = self._note_terminal(value, line)
        gap, use = self._gap(), cfg.Rule([()])
        self._uses.append((use, name))
        return *gap, use

    def _value(self, value: Any, arguments: _Arguments, line: int) -> Any:
        if isinstance(value, Symbol):
            return arguments.get(value.name, str(value.name))
        if value.data != "template_usage":
            return value
        name, *given = value.children
        if not isinstance(name := self._value(name, arguments, line), str):
            raise Mistake(line, "this argument is used as a template, but is not a template")
        return self._rule(
            name, tuple(self._value(g.children[0], arguments, line) for g in given), line
        )

    def _extension(self, name: str) -> cfg.Rule | None:
        if name in self._plain.tokens:
            text, line = self._plain.tokens[name]
            tokens, named = source.read_tokens(text, False, line, self._vocabulary)
            self._mentions.append(named)
            return tokens
        if name in self._plain.schemas:
            text, line = self._plain.schemas[name]
            part = self._read_schema(text, f"maskd_part{len(self._slots)}", line)
            self._slots.append(Slot(cfg.Rule([("\0",)]), part, ""))
            return self._slots[-1].rule
        return None

    def _note_terminal(self, value: Any, line: int) -> str:
        """Takes a name or a literal's tree, and returns its name in `_patterns`."""
        name = value if isinstance(value, str) else "..".join(value.children)
        if name not in self._patterns:
            tree = self._defined.terminals[name] if isinstance(value, str) else value
            if tree is None:
                raise self._only_declared(name, line)
            if name in self._plain.lines:
                line = self._plain.line_of(name)
            elif not isinstance(value, str) and value.children[0] in self._plain.text:
                line = value.children[0].line
            pattern = definitions.regex_of(tree, line)
            try:
                regexes.parse(pattern)
            except re.error as error:
                raise Mistake(line, f"{name[:60]} is malformed: {error.msg}") from None
            self._patterns[name] = pattern, line
        return name

    def _gap(self) -> cfg.Production:
        if not self._defined.ignored:
            return ()
        self._uses.append((cfg.Rule([()]), None))
        return (self._uses[-1][0],)


def _no_text(places: Places, line: int) -> Mistake:
    if places.clash is None:
        return Mistake(line, "it matches no text, since a terminal that it needs can never match")
    later, earlier = places.clash
    return Mistake(
        earlier.line,
        f"it matches no text, since Lark would not end {earlier.name} before {later.name}: a "
        "terminal takes all that it can. Narrow it, or add the line %llguidance {} to let "
        "terminals end anywhere",
    )
