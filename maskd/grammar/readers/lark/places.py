"""What each use of a terminal matches, and which conditions it passes on to the next."""

from collections import defaultdict
from collections.abc import Sequence

from maskd.grammar import cfg
from maskd.grammar.parts import Slot
from maskd.grammar.readers import source, uses
from maskd.grammar.readers.lark import gaps
from maskd.grammar.readers.lark.matching import FREE, Context, Gap, Matching, Terminal
from maskd.grammar.readers.lark.paths import Ends
from maskd.grammar.readers.source import Mistake
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Re

_JSON_STARTS = a.ranges_of('{["-0123456789tfn')


class Use(cfg.Rule):
    """One place in the rules where a terminal stands, or where text may be ignored."""

    __slots__ = ("token",)

    def __init__(self, token: Terminal | Gap) -> None:
        super().__init__([()])
        self.token = token


class Places:
    def __init__(self, root: cfg.Rule, slots: Sequence[Slot]) -> None:
        self._slots = {slot.rule for slot in slots}
        tokens = dict.fromkeys(r.token for r in cfg.reachable(root) if isinstance(r, Use))
        terminals = [t for token in tokens for t in _terminals(token)]
        self._matching = matching = Matching(terminals, [_JSON_STARTS] if slots else [])
        self._uses = uses.Uses(root, self._may_be_empty)
        self._after = dict(zip(self._uses.symbols, self._uses.after, strict=True))
        looking = set(filter(matching.looks_behind, tokens))
        self._looking_behind = sum(
            1 << number
            for number, use in enumerate(self._uses.symbols)
            if isinstance(use, Use) and use.token in looking
        )
        self._idle: dict[tuple[Re, int], bool] = {}
        self._left: dict[tuple[object, Re], set[Re] | None] = {}
        self._variants: dict[object, dict[Context, Re]] = {}
        self._bounded: dict[Re, Re] = {}
        self._origins: dict[Context, Terminal] = {}
        # A terminal that cannot match somewhere, and the one before it that is the cause.
        self.clash: tuple[Terminal, Terminal] | None = None

    def is_leaf(self, rule: cfg.Rule) -> bool:
        return isinstance(rule, Use | source.Tokens) or rule in self._slots

    def matches(self, leaf: cfg.Rule, context: Context) -> dict[Context, cfg.Symbol]:
        """Its texts, by the context that they leave. Raises Mistake."""
        if not isinstance(leaf, Use):
            return {FREE: leaf} if self._leftovers(leaf, context.ahead) is not None else {}
        token, terminal = leaf.token, _terminals(leaf.token)[0]
        try:
            if (key := (token, context, self._after[leaf])) not in self._variants:
                self._variants[key] = self._matches(*key)
        except a.TooComplex:
            raise too_complex(terminal.name, terminal.line) from None
        if isinstance(token, Terminal):
            for end in self._variants[key]:
                self._origins.setdefault(end, token)
            if not self._variants[key] and context != FREE and context in self._origins:
                self.clash = self.clash or (token, self._origins[context])
            return dict(self._variants[key])
        # As a rule, so that a parser follows one gap where many alternatives begin with it.
        gaps_by_end = self._variants[key].items()
        return {end: text if text is a.EMPTY else cfg.Rule([(text,)]) for end, text in gaps_by_end}

    def _may_be_empty(self, symbol: cfg.Symbol) -> bool | None:
        if isinstance(symbol, Use):
            return isinstance(symbol.token, Gap) or symbol.token.wide.may_be_empty
        return False if isinstance(symbol, cfg.Rule) and self.is_leaf(symbol) else None

    def _matches(self, token: Terminal | Gap, context: Context, after: int) -> dict[Context, Re]:
        matching, plain = self._matching, token.plain if isinstance(token, Terminal) else None
        if not matching.looks_behind(token) and not after & self._looking_behind:
            context = context._replace(behind=FREE.behind)
        if isinstance(token, Terminal) and plain and self._is_as_written(token, context, after):
            return {FREE: plain}
        machine = matching.machine(token, context, exact=True)
        finals = defaultdict(list)
        for state, ends in enumerate(machine.ends):
            needed = {self._needed(end, after) for end in ends}
            for end in needed:
                # A text that leaves no condition need not also leave one.
                if end.ahead is a.ANYTHING or end._replace(ahead=a.ANYTHING) not in needed:
                    finals[end].append(state)
        found = {end: matching.expression(machine, final, plain) for end, final in finals.items()}
        if isinstance(token, Gap):
            return {end: gaps.bounded(text, self._bounded) for end, text in found.items()}
        return found

    def _is_as_written(self, terminal: Terminal, context: Context, after: int) -> bool:
        """Whether the terminal plainly matches as written, seen without a state for each count."""
        if after & self._looking_behind or not self._is_idle_in(terminal, context.ahead, after):
            return False
        if terminal.ends is Ends.ANYWHERE:
            return True
        if terminal.ends is not Ends.AS_PYTHON or not terminal.wide.is_widened:
            return False
        condition = self._matching.ends_in_full(terminal)
        return condition is not None and self._is_idle(condition, after)

    def _is_idle_in(self, terminal: Terminal, condition: Re, after: int) -> bool:
        if condition is a.ANYTHING:
            return True
        left = self._leftovers(terminal, condition)
        empty = [condition] * terminal.wide.may_be_empty
        return left is not None and all(self._is_idle(rest, after) for rest in (*left, *empty))

    def _needed(self, context: Context, after: int) -> Context:
        """Without what cannot matter to the uses that may come next. Each context costs rules."""
        behind = context.behind if after & self._looking_behind else FREE.behind
        return Context(behind, a.ANYTHING if self._is_idle(context.ahead, after) else context.ahead)

    def _is_idle(self, condition: Re, after: int) -> bool:
        """Whether all that may come next meets the condition."""
        if condition is a.ANYTHING:
            return True
        if (condition, after) not in self._idle:
            self._idle[condition, after] = self._always_holds(condition, after)
        return self._idle[condition, after]

    def _always_holds(self, condition: Re, after: int) -> bool:
        stack, seen = [(condition, after)], defaultdict[Re, int](int)
        while stack:
            condition, after = stack.pop()
            after &= ~seen[condition]
            seen[condition] |= after
            if after & uses.END and not condition.nullable:
                return False
            for number in uses.numbers(after):
                use = self._uses.symbols[number]
                left = self._leftovers(use.token if isinstance(use, Use) else use, condition)
                if left is None:
                    return False
                stack += [(rest, self._uses.after[number]) for rest in left]
        return True

    def _leftovers(self, token: object, condition: Re) -> set[Re] | None:
        """What its texts leave of the condition. None if one of them may break it."""
        if (token, condition) not in self._left:
            left: set[Re] | None
            if isinstance(token, Terminal | Gap):
                left = self._through(token, condition)
            elif isinstance(token, source.Tokens):
                left = set() if condition.nullable else None
            else:
                rests = map(condition.after, self._matching.alphabet.within(_JSON_STARTS))
                holds = all(self._matching.condition(rest) is a.ANYTHING for rest in rests)
                left = set() if holds else None
            self._left[token, condition] = left
        return self._left[token, condition]

    def _through(self, token: Terminal | Gap, condition: Re) -> set[Re] | None:
        matching, left = self._matching, set[Re]()
        for behind in matching.behinds if matching.looks_behind(token) else [FREE.behind]:
            edges, ends = matching.machine(token, Context(behind, a.ANYTHING), exact=False)
            pairs, seen = [(0, condition)], set[tuple[int, Re]]()
            for state, before in pairs:
                for letter, target in edges[state].items():
                    if (rest := matching.condition(before.after(letter))) is a.NOTHING:
                        return None
                    if rest is not a.ANYTHING and (target, rest) not in seen:
                        seen.add((target, rest))
                        pairs.append((target, rest))
                        left.update([rest] if ends[target] else [])
        return left


def too_complex(name: str, line: int) -> Mistake:
    return Mistake(line, f"{name} takes too many states; lower its counts, or split it up")


def _terminals(token: Terminal | Gap) -> Sequence[Terminal]:
    return token.terminals if isinstance(token, Gap) else [token]
