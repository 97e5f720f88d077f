"""The grammar of a custom tool's input, over the characters of the input itself."""

from collections.abc import Callable

from maskd.grammar import cfg, parts
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Re
from maskd.grammar.spec import Refused

# Rules that each use the one before twice would make an expression of any length.
_MAX_SEQUENCE = 4096


class _NotRegular(Exception):
    pass


def read(syntax: str, text: str, read_lark: Callable[[str], cfg.Rule]) -> Re | cfg.Rule:
    """A regular language where that is plain to see, since its masks are cheap. Raises Refused."""
    if syntax == "regex":
        return parts.read_regex(text)
    root = read_lark(text)
    if root not in (finite := cfg.finite_rules(root)):
        raise Refused("bad lark: it matches no text")
    cfg.prune(finite)
    try:
        return _regular(root, {})
    except _NotRegular:
        return root


def _regular(rule: cfg.Rule, done: dict[cfg.Rule, Re | None]) -> Re:
    """By Arden's rule: A = x A | A y | z is x* z y*."""

    def expression(symbol: cfg.Symbol) -> Re:
        if isinstance(symbol, cfg.Repeat):
            return a.repeat(_regular(symbol.rule, done), symbol.low, symbol.high)
        if isinstance(symbol, cfg.Rule):
            return _regular(symbol, done)
        assert isinstance(symbol, str | Re)
        return a.literal(symbol) if isinstance(symbol, str) else symbol

    def sequence(body: cfg.Production) -> Re:
        if len(a.sequence(language := a.cat(*map(expression, body)))) > _MAX_SEQUENCE:
            raise _NotRegular
        return language

    if rule not in done:
        done[rule] = None
        before, after, inner = [], [], []
        for body in rule.productions:
            if body[-1:] == (rule,):
                before.append(sequence(body[:-1]))
            elif body[:1] == (rule,):
                after.append(sequence(body[1:]))
            else:
                inner.append(sequence(body))
        done[rule] = a.cat(a.repeat(a.alt(*before)), a.alt(*inner), a.repeat(a.alt(*after)))
    if (language := done[rule]) is None:
        raise _NotRegular
    return language
