"""Writing a lowered grammar in xgrammar's EBNF."""

from collections import Counter

from maskd.grammar import cfg
from maskd.grammar.regular import algebra
from maskd.grammar.regular.algebra import Op, Ranges, Re
from maskd.grammar.spec import Refused

MAX_STATES = 10_000

# An automaton gives the fastest masks, but xgrammar walks the vocabulary for each of its states.
_MAX_OPTIONAL_STATES = 64


def write(root: cfg.Rule, capture: str = "") -> str:
    """With `capture`, a matcher records the text of each match under that name."""
    writer = _Writer()
    names = writer.names = {rule: f"r{n}" for n, rule in enumerate(cfg.reachable(root))}
    for rule, name in names.items():
        bodies = (" ".join(map(writer.symbol, body)) or '""' for body in rule.productions)
        writer.define(name, " | ".join(bodies))
    label = f'[capture="{capture}"]' if capture else ""
    return "\n".join(["root ::= whole", f"whole{label} ::= r0", *writer.lines])


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[cfg.Rule, str] = {}
        self._terms: dict[Re, str] = {}
        self._states: dict[Re, str] = {}

    def define(self, name: str, body: str) -> str:
        self.lines.append(f"{name} ::= {body}")
        return name

    def symbol(self, symbol: cfg.Symbol) -> str:
        if isinstance(symbol, str):
            return _string(symbol)
        if isinstance(symbol, cfg.Rule):
            return self.names[symbol]
        if isinstance(symbol, cfg.Repeat):
            return self.names[symbol.rule] + _times(symbol.low, symbol.high)
        if symbol not in self._terms:
            self._terms[symbol] = self._token(symbol)
        return self._terms[symbol]

    def _token(self, language: Re) -> str:
        try:
            if not language.plain:
                return self._automaton(language, MAX_STATES)
        except algebra.TooComplex:
            raise Refused(
                f"for xgrammar, one string or number would take over {MAX_STATES} states; "
                "lower its length limit, or leave the choice of backend to 'auto'"
            ) from None
        try:
            if language.longest == float("inf"):
                return self._automaton(language, _MAX_OPTIONAL_STATES)
        except algebra.TooComplex:
            pass
        uses: Counter[Re] = Counter()
        stack = [language]
        while stack:
            uses[node := stack.pop()] += 1
            stack += node.parts if uses[node] == 1 else ()
        return self._expression(language, uses, {})

    def _automaton(self, language: Re, limit: int) -> str:
        states = algebra.automaton(language, limit)
        new = [state for state in states if state not in self._states]
        self._states |= {state: f"s{len(self._states) + n}" for n, state in enumerate(new)}
        for state in new:
            options = ['""'] if state.nullable else []
            for target, ranges in states[state].items():
                options.append(f"{_class(ranges)} {self._states[target] if states[target] else ''}")
            self.define(self._states[state], " | ".join(options))
        return self._states[language]

    def _expression(self, node: Re, uses: Counter[Re], named: dict[Re, str]) -> str:
        if node.op is Op.EMPTY:
            return '""'
        if node.op is Op.CHARS:
            return _class(node.data)
        if node not in named:
            inner = algebra.sequence(node) if node.op is Op.CAT else node.parts
            parts = [self._expression(part, uses, named) for part in inner]
            text = f"({(' | ' if node.op is Op.ALT else ' ').join(parts)})"
            if node.op is Op.REPEAT:
                text = parts[0] + _times(*node.data)
                text = f"({text})"
            if uses[node] == 1:
                return text
            named[node] = self.define(f"t{len(self.lines)}", text)
        return named[node]


def _times(low: int, high: int | None) -> str:
    return f"{{{low},{'' if high is None else high}}}"


def _char(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\U{code:08x}"


def _string(text: str) -> str:
    return f'"{"".join(_char(ord(char)) for char in text)}"'


def _class(ranges: Ranges) -> str:
    if len(ranges) == 1 and ranges[0][1] - ranges[0][0] == 1:
        return _string(chr(ranges[0][0]))
    return f"[{''.join(f'{_char(start)}-{_char(end - 1)}' for start, end in ranges)}]"
