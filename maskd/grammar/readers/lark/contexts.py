"""Plain rules from those whose terminals depend on their neighbours.

Each rule gets a copy for each context that it may start in and each that it may leave. Most
terminals leave none that matters, so most rules have one copy.
"""

from collections import defaultdict

from maskd.grammar import cfg
from maskd.grammar.readers.lark.matching import FREE, Context
from maskd.grammar.readers.lark.places import Places
from maskd.grammar.regular.algebra import TooComplex

_MAX_COPIES = 100_000

_Start = tuple[cfg.Rule, Context]


def resolve(root: cfg.Rule, places: Places) -> cfg.Rule:
    """Some of the rules may be dead ends. Raises Mistake or TooComplex."""
    ends = _Resolver(places).run((root, FREE))
    return cfg.Rule((rule,) for end, rule in ends.items() if end.ahead.nullable)


class _Resolver:
    def __init__(self, places: Places) -> None:
        self._places = places
        self._copies: dict[_Start, dict[Context, cfg.Rule]] = {}
        self._users: dict[_Start, dict[_Start, None]] = defaultdict(dict)
        self._waiting: dict[_Start, None] = {}
        self._unrolled: dict[cfg.Repeat, cfg.Rule] = {}

    def run(self, start: _Start) -> dict[Context, cfg.Rule]:
        result = self._rule(start, start)
        while self._waiting:
            self._write(self._waiting.popitem()[0])
            if len(self._copies) > _MAX_COPIES:
                raise TooComplex
        return result

    def _rule(self, start: _Start, user: _Start) -> dict[Context, cfg.Rule]:
        """The rule's copies that are known so far.

        Its caller is written again when there are more.
        """
        if start not in self._copies:
            self._copies[start], self._waiting[start] = {}, None
        self._users[start][user] = None
        return self._copies[start]

    def _write(self, start: _Start) -> None:
        bodies: dict[Context, list[cfg.Production]] = defaultdict(list)
        for production in start[0].productions:
            for end, found in self._production(production, start).items():
                bodies[end] += found
        copies = self._copies[start]
        if bodies.keys() - copies.keys():
            self._waiting = self._users[start] | self._waiting
        for end, found in bodies.items():
            copies.setdefault(end, cfg.Rule()).productions = found

    def _production(
        self, production: cfg.Production, start: _Start
    ) -> dict[Context, list[cfg.Production]]:
        heads: dict[Context, list[cfg.Production]] = {start[1]: [()]}
        for symbol in production:
            longer = defaultdict(list)
            for context, options in heads.items():
                head = options[0] if len(options) == 1 else (cfg.Rule(options),)
                for end, tail in self._symbol(symbol, context, start).items():
                    longer[end].append((*head, tail))
            heads = longer
        return heads

    def _symbol(
        self, symbol: cfg.Symbol, context: Context, user: _Start
    ) -> dict[Context, cfg.Symbol]:
        if isinstance(symbol, cfg.Repeat):
            ends = self._rule((symbol.rule, context), user)
            if not ends:
                return {} if symbol.low else {context: cfg.Rule([()])}
            if list(ends) == [context]:
                return {context: symbol._replace(rule=ends[context])}
            symbol = self._unroll(symbol)
        assert isinstance(symbol, cfg.Rule)
        if self._places.is_leaf(symbol):
            return self._places.matches(symbol, context)
        return dict(self._rule((symbol, context), user))

    def _unroll(self, repeat: cfg.Repeat) -> cfg.Rule:
        """By halves, so that a count takes few rules."""
        if repeat not in self._unrolled:
            item, low, high = repeat
            rule = self._unrolled[repeat] = cfg.Rule()
            pair = cfg.Rule([(item, item)])
            if high is None and low <= 1:
                rule.productions = [(item,) * low, (rule, item)]
            elif high is not None and high <= 1:
                rule.productions = [(item,) * count for count in range(low, high + 1)]
            elif low == high:
                rule.productions = [(cfg.Repeat(pair, low // 2, low // 2), *(item,) * (low % 2))]
            elif low or high is None:
                rest = cfg.Repeat(item, 0, high and high - low)
                rule.productions = [(cfg.Repeat(item, low, low), rest)]
            elif high % 2:
                rule.productions = [(cfg.Repeat(pair, 0, high // 2), cfg.Repeat(item, 0, 1))]
            else:
                rule.productions = [(), (item, cfg.Repeat(item, 0, high - 1))]
        return self._unrolled[repeat]
