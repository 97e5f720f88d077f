"""Rules as one terminal, where they need no stack."""

from maskd.grammar import cfg
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import strings
from maskd.grammar.regular.algebra import Re
from maskd.grammar.schema.builder import Builder
from maskd.grammar.schema.lower import is_coarse

_MAX_RULES = 200
_MAX_XGRAMMAR_STATES = 300


def as_one(root: cfg.Rule, builder: Builder) -> Re | None:
    """None if they recur, take keys in any order, allow too much or are too large."""
    rules = cfg.reachable(root)
    if len(rules) > _MAX_RULES or any(
        type(rule) is not cfg.Rule or rule in builder.gaps for rule in rules
    ):
        return None
    done: dict[cfg.Rule, Re | None] = {}

    def of(symbol: cfg.Symbol) -> Re:
        if isinstance(symbol, cfg.Repeat):
            return a.repeat(of(symbol.rule), symbol.low, symbol.high)
        if isinstance(symbol, cfg.Text):
            return strings.quoted(symbol.language)
        if not isinstance(symbol, cfg.Rule):
            return a.literal(symbol) if isinstance(symbol, str) else symbol
        if symbol not in done:
            done[symbol] = None
            done[symbol] = a.alt(*[a.cat(*map(of, body)) for body in symbol.productions])
        if (language := done[symbol]) is None:
            raise a.TooComplex
        return language

    try:
        language = of(root)
        if is_coarse(builder.spec):
            a.automaton(language, _MAX_XGRAMMAR_STATES)
    except a.TooComplex:
        return None
    return language
