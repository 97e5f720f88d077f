"""Which terminal may come after which, as far as that shows without a stack."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from maskd.grammar import cfg

# In a set of uses, the bit for the end of the text.
END = 1


class Uses:
    """Each place where a terminal stands has a number. A set of them is an integer's bits."""

    def __init__(self, root: cfg.Rule, may_be_empty: Callable[[cfg.Symbol], bool | None]) -> None:
        """`may_be_empty` is None for a rule or a repetition that is not a terminal."""
        self._may_be_empty = may_be_empty
        self.symbols: list[cfg.Symbol] = [""]
        # Each set is a node, which includes the sets of the nodes that feed it.
        self._sets: list[int] = []
        self._feeds: list[list[int]] = []
        self._after_use = [self._node()]
        self._first: dict[cfg.Rule, int] = defaultdict(self._node)
        self._after: dict[cfg.Rule, int] = defaultdict(self._node)
        rules = cfg.reachable(root, [r for r in cfg.reachable(root) if may_be_empty(r) is not None])
        rules = [rule for rule in rules if may_be_empty(rule) is None]
        self._nullable = self._nullable_rules(rules)
        start = self._node()
        self._sequence((root,), start, self._node(END), True)
        for rule in rules:
            for production in rule.productions:
                self._sequence(production, self._first[rule], self._after[rule], False)
        self._spread()
        self.first = self._sets[start]
        self.after = [self._sets[node] for node in self._after_use]

    def _node(self, uses: int = 0) -> int:
        self._sets.append(uses)
        self._feeds.append([])
        return len(self._sets) - 1

    def _nullable_rules(self, rules: list[cfg.Rule]) -> set[cfg.Rule]:
        twins = {rule: cfg.Rule() for rule in rules}
        for rule, twin in twins.items():
            for production in rule.productions:
                needed = (s for s in production if not isinstance(s, cfg.Repeat) or s.low)
                symbols = [s.rule if isinstance(s, cfg.Repeat) else s for s in needed]
                if all(self._may_be_empty(symbol) is not False for symbol in symbols):
                    inner = cfg.rules_in(symbols)
                    twin.productions.append(tuple(twins[r] for r in inner if r in twins))
        finite = cfg.finite_rules(cfg.Rule((twin,) for twin in twins.values()))
        return {rule for rule, twin in twins.items() if twin in finite}

    def _sequence(self, production: cfg.Production, first: int, after: int, is_all: bool) -> None:
        """What comes after a rule is no part of its first terminals, unless it is the whole."""
        is_first = True
        waiting: int | None = None
        for symbol in production:
            begins, ends, is_optional = self._symbol(symbol)
            if is_first:
                self._feeds[begins].append(first)
            if waiting is not None:
                self._feeds[begins].append(waiting)
            following = self._node()
            self._feeds[following].append(ends)
            if is_optional and waiting is not None:
                self._feeds[following].append(waiting)
            waiting, is_first = following, is_first and is_optional
        if waiting is not None:
            self._feeds[after].append(waiting)
        if is_first and is_all:
            self._feeds[after].append(first)

    def _symbol(self, symbol: cfg.Symbol) -> tuple[int, int, bool]:
        """The nodes of what it begins with and of what comes after it, and if it may be empty."""
        if isinstance(symbol, cfg.Repeat):
            begins, ends, is_optional = self._symbol(symbol.rule)
            if symbol.high != 1:
                self._feeds[begins].append(ends)
            return begins, ends, is_optional or not symbol.low
        if (may_be_empty := self._may_be_empty(symbol)) is None:
            assert isinstance(symbol, cfg.Rule)
            return self._first[symbol], self._after[symbol], symbol in self._nullable
        self.symbols.append(symbol)
        self._after_use.append(self._node())
        return self._node(1 << len(self.symbols) - 1), self._after_use[-1], may_be_empty

    def _spread(self) -> None:
        sets = self._sets
        changed = dict.fromkeys(node for node, uses in enumerate(sets) if uses)
        while changed:
            nodes, changed = changed, {}
            for node in nodes:
                for other in self._feeds[node]:
                    if (uses := sets[other] | sets[node]) != sets[other]:
                        sets[other], changed[other] = uses, None


def numbers(uses: int) -> Iterator[int]:
    """Without the end of the text."""
    uses &= ~END
    while uses:
        lowest = uses & -uses
        yield lowest.bit_length() - 1
        uses ^= lowest
