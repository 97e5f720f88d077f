"""Writing a lowered grammar in xgrammar's EBNF."""

import math
from collections import Counter
from collections.abc import Mapping

from maskd.grammar import cfg
from maskd.grammar.readers.source import Tokens
from maskd.grammar.regular import algebra, strings
from maskd.grammar.regular.algebra import Op, Ranges, Re
from maskd.grammar.spec import Refused

# xgrammar walks the whole vocabulary, some 20 ms, for each state that many characters leave.
MAX_WIDE_STATES = 400
MAX_STATES = 10_000

_WIDE = 40
_LONG = 200
_RUN = 8
_WHITESPACE = algebra.chars(algebra.ranges_of(" \t\n\r"))
# An automaton gives the fastest masks, so a terminal with at most this many states is written as
# one even where that is optional.
_SMALL = 800


def write(root: cfg.Rule, captures: Mapping[cfg.Rule, str]) -> str:
    """A matcher records the text of each rule in `captures` under its name."""
    writer = _Writer()
    names = writer.names = {rule: f"r{n}" for n, rule in enumerate(cfg.reachable(root))}
    for rule, name in names.items():
        bodies = [" ".join(map(writer.symbol, body)) or '""' for body in rule.productions]
        if isinstance(rule, Tokens):
            bodies = [_tokens(rule.ids)]
        label = f'[capture="{captures[rule]}"]' if rule in captures else ""
        writer.define(name + label, " | ".join(bodies))
    return "\n".join(["root ::= r0", *writer.lines])


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[cfg.Rule, str] = {}
        self._terms: dict[Re | cfg.Text, str] = {}
        self._states: dict[tuple[Re, object], str] = {}

    def define(self, name: str, body: str) -> str:
        self.lines.append(f"{name} ::= {body}")
        return name

    def symbol(self, symbol: cfg.Symbol) -> str:
        if isinstance(symbol, str):
            return _string(symbol)
        if isinstance(symbol, cfg.Rule):
            return self.names[symbol]
        if isinstance(symbol, cfg.Repeat):
            return self.names[symbol.rule] + cfg.times(symbol.low, symbol.high)
        if symbol not in self._terms:
            self._terms[symbol] = self._terminal(symbol)
        return self._terms[symbol]

    def _terminal(self, terminal: Re | cfg.Text) -> str:
        is_string = isinstance(terminal, cfg.Text)
        language = terminal.language if isinstance(terminal, cfg.Text) else terminal
        if not is_string and not language.plain and language.op == Op.ALT:
            # An automaton would have a state for each digit of a long number.
            long = [p for p in language.parts if p.plain and _LONG < p.longest < math.inf]
            if long:
                rest = algebra.alt(*[part for part in language.parts if part not in long])
                return f"({self.symbol(rest)} | {self.symbol(algebra.alt(*long))})"
        needed = not language.plain or (is_string and _counts_escapes(language))
        if needed or language.longest == math.inf or _may_leak(language):
            try:
                return self._automaton(language, is_string, MAX_STATES if needed else _SMALL)
            except algebra.TooComplex:
                if needed:
                    raise Refused(
                        "for xgrammar, a string's length limit or pattern takes too many states "
                        f"(about {MAX_WIDE_STATES} characters fit); lower it, or use llguidance"
                    ) from None
        return self._inline(strings.quoted(language) if is_string else language)

    def _automaton(self, language: Re, is_string: bool, limit: int) -> str:
        """In a JSON string, a whole escape is one edge."""
        states = algebra.automaton(language, limit)
        widths = (sum(b - a for r in edges.values() for a, b in r) for edges in states.values())
        if sum(width > _WIDE for width in widths) > MAX_WIDE_STATES:
            raise algebra.TooComplex
        names, quote = self._states, '"' * is_string
        any_escape = strings.any_escape(language) if is_string else None
        style = is_string, any_escape
        new = [state for state in states if (state, style) not in names]
        names |= {(state, style): f"s{len(names) + n}" for n, state in enumerate(new)}
        for state in new:
            options = [_string(quote)] if state.nullable else []
            for target, ranges in states[state].items():
                raw, escape = algebra.chars(ranges), algebra.NOTHING
                if is_string:
                    raw, escape = strings.spellings(ranges)
                    escape = any_escape or escape
                ways = [_class(raw.data)] if raw is not algebra.NOTHING else []
                ways += [self._shared(escape)] if escape is not algebra.NOTHING else []
                options += [f"{way} {names[target, style]}" for way in ways]
            self.define(names[state, style], " | ".join(options))
        return f"{_string(quote)} {names[language, style]}"

    def _shared(self, language: Re) -> str:
        if language not in self._terms:
            body = self._inline(language)
            self._terms[language] = self.define(f"t{len(self.lines)}", body)
        return self._terms[language]

    def _gap(self, gap: Re) -> str:
        """Counted in runs. Each count would take a list of all tokens that begin with a space."""
        if gap not in self._terms:
            space, runs = _class(gap.parts[0].data), (gap.data[1] + 1) // _RUN - 1
            run = self.define(f"t{len(self.lines)}", space + cfg.times(_RUN, _RUN))
            body = f"{run}{cfg.times(0, runs)} {space}{cfg.times(0, gap.data[1] - runs * _RUN)}"
            self._terms[gap] = self.define(f"t{len(self.lines)}", body)
        return self._terms[gap]

    def _inline(self, language: Re) -> str:
        return self._expression(language, _uses(language), {})

    def _expression(self, node: Re, uses: Counter[Re], named: dict[Re, str]) -> str:
        if node.op == Op.EMPTY:
            return '""'
        if node.op == Op.CHARS:
            return _class(node.data)
        if _is_long_gap(node):
            return self._gap(node)
        if node not in named:
            inner = algebra.sequence(node) if node.op == Op.CAT else node.parts
            parts = [self._expression(part, uses, named) for part in inner]
            text = f"({(' | ' if node.op == Op.ALT else ' ').join(parts)})"
            if node.op == Op.REPEAT:
                text = parts[0] + cfg.times(*node.data)
                text = f"({text})"
            if uses[node] == 1:
                return text
            named[node] = self.define(f"t{len(self.lines)}", text)
        return named[node]


def _is_long_gap(node: Re) -> bool:
    if node.op != Op.REPEAT or node.parts[0] is not _WHITESPACE:
        return False
    return bool(node.data[0] == 0 and (node.data[1] or 0) > 2 * _RUN)


def _tokens(ids: Ranges) -> str:
    return f"Token({', '.join(str(token) for pair in ids for token in range(*pair))})"


def _uses(language: Re) -> Counter[Re]:
    uses: Counter[Re] = Counter()
    stack = [language]
    while stack:
        uses[node := stack.pop()] += 1
        stack += node.parts if uses[node] == 1 else ()
    return uses


def _may_leak(language: Re) -> bool:
    """Whether it has a choice and a class past ASCII.

    If that is written inline, xgrammar's masks can allow too much.
    """
    nodes = _uses(language)
    classes = (node.data for node in nodes if node.op == Op.CHARS)
    has_choice = any(node.op == Op.ALT for node in nodes)
    return has_choice and any(end - max(start, 0x80) > 1 for c in classes for start, end in c)


def _counts_escapes(language: Re) -> bool:
    """Counting characters that may be escaped takes xgrammar a second per mask."""
    for node in _uses(language):
        if node.op == Op.REPEAT and max(node.data[0], node.data[1] or 0) > 1:
            classes = (part.data for part in _uses(node) if part.op == Op.CHARS)
            if any(strings.spellings(c)[1] is not algebra.NOTHING for c in classes):
                return True
    return False


def _char(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\U{code:08x}"


def _string(text: str) -> str:
    return f'"{"".join(_char(ord(char)) for char in text)}"'


def _class(ranges: Ranges) -> str:
    if len(ranges) == 1 and ranges[0][1] - ranges[0][0] == 1:
        return _string(chr(ranges[0][0]))
    return f"[{''.join(f'{_char(start)}-{_char(end - 1)}' for start, end in ranges)}]"
