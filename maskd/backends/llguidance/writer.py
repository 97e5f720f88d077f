"""Writing a lowered grammar in llguidance's Lark."""

import itertools
import json
from collections.abc import Iterator, Mapping

from maskd._memo import MOST, remember
from maskd.grammar import cfg
from maskd.grammar.regular import algebra, strings
from maskd.grammar.regular.algebra import Op, Re

# A parametric rule has 64 bits, but llguidance cannot count all 64.
MAX_NAMED = 63
_FEW_ALTERNATIVES = 16
_MAX_REGEX_BYTES, _MAX_REGEX_DEPTH = 2048, 16
_encode = json.JSONEncoder(ensure_ascii=False).encode


def write(
    root: cfg.Rule,
    captures: Mapping[cfg.Rule, str],
    stand_ins: Mapping[cfg.Symbol, cfg.Rule],
    selectors: tuple[int, int] | None = None,
) -> str:
    """A matcher records the text of each rule in `captures` under its name.

    With `selectors`, a first token chooses between the exact reading and the forgetful one. That
    compiles much sooner than two grammars, since they have the same terminals.
    """
    rules = [rule for top in (root, *stand_ins.values()) for rule in cfg.reachable(top)]
    writer = Writer(rules)
    writer.stand_ins = stand_ins
    for rule in writer.names:
        writer.define(rule, f'[capture="{captures[rule]}"]' if rule in captures else "")
    if selectors is None:
        return "\n".join(["start: r0", *writer.lines, ""])
    writer.begin_forgetful_reading()
    for rule in writer.names:
        writer.define(rule, "")
    return "\n".join(["start: <[{}]> r0 | <[{}]> f0".format(*selectors), *writer.lines, ""])


class Writer:
    def __init__(self, rules: list[cfg.Rule]) -> None:
        self.lines: list[str] = []
        self.names = {rule: f"r{n}" for n, rule in enumerate(rules)}
        # Rules to write in place of some terminals.
        self.stand_ins: Mapping[cfg.Symbol, cfg.Rule] = {}
        self._forgets = False
        self._terminals: dict[Re, str] = {}
        # The states that were already written as part of their Machine.
        self._states: set[cfg.Rule] = set()

    def begin_forgetful_reading(self) -> None:
        """Each rule can then be defined again, under another name."""
        self.names = {rule: f"f{n}" for n, rule in enumerate(self.names)}
        self._forgets, self._states = True, set()

    def define(self, rule: cfg.Rule, label: str) -> None:
        owner = rule.owner if isinstance(rule, cfg.Helper) else rule
        if isinstance(rule, cfg.Machine):
            self._define_backwards(rule, label)
        elif isinstance(owner, cfg.Unordered) and self._forgets and owner.counts.is_forgettable:
            if owner is rule:
                self._define_forgetfully(owner, label)
        elif isinstance(owner, cfg.Unordered) and _has_bits(owner):
            if owner is rule:
                self._define_with_bits(owner, label)
        elif rule not in self._states:
            bodies = " | ".join(self._alternatives(rule))
            self.lines.append(f"{self.names[rule]}{label}: {bodies}")

    def _alternatives(self, rule: cfg.Rule) -> Iterator[str]:
        """Keys with the same value become one terminal: a step's cost is quadratic in them."""
        keys: dict[cfg.Production, list[str]] = {}
        for body in rule.productions:
            if len(rule.productions) > _FEW_ALTERNATIVES and body and isinstance(body[0], str):
                keys.setdefault(body[1:], []).append(body[0])
            else:
                yield self._production(body)
        for number, (rest, texts) in enumerate(keys.items()):
            first = " | ".join(map(_string, texts))
            if len(texts) > 1:
                name = f"{self.names[rule].upper()}K{number}"
                self.lines.append(f"{name}: {first}")
                first = name
            yield " ".join([first, *map(self.symbol, rest)])

    def _define_backwards(self, start: cfg.Machine, label: str) -> None:
        """Each state's rule is the text that leads to it.

        Under right recursion, each step of an Earley parser closes every state passed so far.
        """
        ways: dict[cfg.Rule, list[str]] = {start: []}
        order, ends = list(ways), []
        for state in order:
            here = [] if state is start else [self.names[state]]
            for production in state.productions:
                text = " ".join([*here, *map(self.symbol, production[:-1])]) or '""'
                if not production:
                    ends.append(text)
                    continue
                target = production[-1]
                assert isinstance(target, cfg.Rule)
                if target not in ways:
                    order.append(target)
                ways.setdefault(target, []).append(text)
        self._states.update(order)
        self.lines.append(f"{self.names[start]}{label}: {' | '.join(ends)}")
        self.lines += [f"{self.names[state]}: {' | '.join(ways[state])}" for state in order[1:]]

    def _define_forgetfully(self, rule: cfg.Unordered, label: str) -> None:
        """The required entries in their order, and any others around them."""
        name, entries, count = self.names[rule], rule.entries(), rule.counts.required
        other, comma = cfg.Rule(entries[count:]), self._production(rule.separator)
        self.names = self.names | {other: f"{name}_o"}
        self.define(other, "")
        more = f"({comma} {name}_o)*"
        required = f" {more} {comma} ".join(map(self._production, entries[:count]))
        start = f"({name}_o {comma})* {required}" if count else f"{name}_o"
        self.lines.append(f"{name}{label}: {start} {more}")

    def _define_with_bits(self, rule: cfg.Unordered, label: str) -> None:
        """The parameter has a bit for each entry that has been used."""
        name, (count, required, low, high, *_) = self.names[rule], rule.counts
        high = count if high is None else min(high, count)
        entries = []
        for n, entry in enumerate(rule.named):
            unused = f"bit_clear({n})"
            if rule.counts.in_order and 0 < n < required:
                unused = f"and({unused}, bit_set({n - 1}))"
            if n >= required and high < count:
                unused = f"and({unused}, bit_count_lt([{required}:{count}], {high - required}))"
            entries.append(f"{self._production(entry)} {name}_t::set_bit({n}) %if {unused}")
        enough = f"bit_count_ge([0:{count}], {low})"
        enough = f"and({enough}, is_ones([0:{required}]))" if required else enough
        more = " ".join([*map(self.symbol, rule.separator), f"{name}_e::_"])
        if rule.free:
            entries += [f"{self._production(free.production)} {name}_t::_" for free in rule.free]
            ending = f'"" %if is_ones([0:{required}])' if required else '""'
        else:
            ending = f'"" %if {enough}'
            more += f" %if bit_count_lt([0:{count}], {high})"
        self.lines += [
            f"{name}{label}: {name}_e::0x0",
            f"{name}_e::_: {' | '.join(entries)}",
            f"{name}_t::_: {ending} | {more}",
        ]

    def _production(self, production: cfg.Production) -> str:
        return " ".join(map(self.symbol, production)) or '""'

    def symbol(self, symbol: cfg.Symbol) -> str:
        if isinstance(symbol, str):
            return _string(symbol)
        if isinstance(symbol, cfg.Rule):
            return self.names[symbol]
        if isinstance(symbol, cfg.Repeat):
            return self.names[symbol.rule] + cfg.times(symbol.low, symbol.high)
        if symbol in self.stand_ins:
            return self.names[self.stand_ins[symbol]]
        if isinstance(symbol, cfg.Text):
            return self._terminal(strings.quoted_for_lexer(symbol.language))
        return self._terminal(symbol)

    def _terminal(self, node: Re) -> str:
        """Each part gets a name, so that shared parts are written once and nothing nests."""
        if node not in self._terminals:
            body = self._body(node)
            name = self._terminals[node] = f"T{len(self._terminals)}"
            self.lines.append(f"{name}: {body}")
        return self._terminals[node]

    def _body(self, node: Re) -> str:
        if node.plain and node.op != Op.EMPTY and (regex := _regex(node)) is not None:
            return f"/{regex}/"
        match node.op:
            case Op.EMPTY:
                return '""'
            case Op.CHARS:
                return f"/{_class(node.data)}/"
            case Op.CAT:
                return self._sequence(node)
            case Op.ALT:
                return " | ".join(map(self._sequence, node.parts))
            case Op.REPEAT:
                return self._terminal(node.parts[0]) + cfg.times(*node.data)
        parts = node.parts if node.op == Op.AND else (node,)
        # llguidance's complement holds invalid UTF-8 too, so it never stands alone.
        wanted = [part for part in parts if part.op != Op.NOT] or [algebra.ANYTHING]
        unwanted = ["~" + self._terminal(part.parts[0]) for part in parts if part.op == Op.NOT]
        return " & ".join([*map(self._terminal, wanted), *unwanted])

    def _sequence(self, node: Re) -> str:
        pieces: list[str] = []
        for is_literal, run in itertools.groupby(algebra.sequence(node), _is_one_character):
            if is_literal:
                pieces.append(_string("".join(chr(item.data[0][0]) for item in run)))
            else:
                pieces += map(self._terminal, run)
        return " ".join(pieces)


@remember(MOST)
def _regex(node: Re) -> str | None:
    """llguidance reads one regex sooner than named parts. None if it would be large or deep."""
    if node.op == Op.CHARS:
        return _class(node.data)
    parts = list(map(_regex, algebra.sequence(node) if node.op == Op.CAT else node.parts))
    texts = [part for part in parts if part is not None]
    if len(texts) < len(parts) or sum(map(len, texts)) > _MAX_REGEX_BYTES:
        return None
    if node.op == Op.CAT:
        return "".join(texts)
    group = f"(?:{'|'.join(texts)})"
    if node.op == Op.REPEAT:
        group = (texts[0] if node.parts[0].op in (Op.CHARS, Op.ALT) else group) + cfg.times(
            *node.data
        )
    return group if _depth(group) < _MAX_REGEX_DEPTH else None


def _depth(regex: str) -> int:
    return max(itertools.accumulate((c == "(") - (c == ")") for c in regex))


def _class(ranges: algebra.Ranges) -> str:
    pieces = [_char(a) if a + 1 == b else f"{_char(a)}-{_char(b - 1)}" for a, b in ranges]
    return pieces[0] if len(pieces) == 1 and "-" not in pieces[0] else f"[{''.join(pieces)}]"


def _has_bits(rule: cfg.Unordered) -> bool:
    return not rule.is_loose(MAX_NAMED) or (bool(rule.named) and rule.lacks_only_repeats(MAX_NAMED))


def _is_one_character(node: Re) -> bool:
    return node.op == Op.CHARS and len(node.data) == 1 and node.data[0][1] - node.data[0][0] == 1


def _char(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"


def _string(text: str) -> str:
    return _encode(text).replace("\x7f", "\\u007f")
