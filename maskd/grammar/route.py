"""Which backends to try for a grammar, cheapest first. Each enforces it exactly, or refuses."""

from maskd.grammar import cfg
from maskd.grammar.arguments.styles import JSON
from maskd.grammar.lower import Lowered
from maskd.grammar.regular import algebra
from maskd.grammar.spec import LLGUIDANCE, XGRAMMAR, Refused

_MAX_LIGHT_LENGTH = 40
_MAX_LIGHT_SCHEMAS = 16


def route(lowered: Lowered, backend: str) -> tuple[str, ...]:
    if backend in (XGRAMMAR, LLGUIDANCE):
        return (backend,)
    if backend:
        raise Refused(f"unknown backend {backend!r}; use 'auto', {XGRAMMAR!r} or {LLGUIDANCE!r}")
    if lowered.kind == "ebnf":
        return (XGRAMMAR,)
    if lowered.kind == "structural_tag" and all(p.style is JSON for p in lowered.parts):
        # xgrammar's masks in free text are cheaper, if it can compile the schemas in good time.
        schemas = [part.root for part in lowered.parts if part.has_schema]
        xgrammar_first = len(schemas) <= _MAX_LIGHT_SCHEMAS and all(map(_is_light, schemas))
    else:
        # llguidance is ready in milliseconds. But its greedy lexer can lose texts of Lark that it
        # reads itself, and it never reads a token that it could take by id as text.
        is_doubtful = lowered.kind == "lark" or bool(lowered.tokens)
        xgrammar_first = is_doubtful and not lowered.parts
    return (XGRAMMAR, LLGUIDANCE) if xgrammar_first else (LLGUIDANCE, XGRAMMAR)


def _is_light(root: cfg.Rule) -> bool:
    """xgrammar walks the whole vocabulary for each state of a string, and each count is one."""
    # xgrammar has no rules for keys in any order.
    if cfg.unordered_in(root):
        return False
    for rule in cfg.reachable(root):
        for symbol in (symbol for production in rule.productions for symbol in production):
            if isinstance(symbol, cfg.Text) and symbol.language is not algebra.ANYTHING:
                language = symbol.language
                if not language.plain or language.longest > _MAX_LIGHT_LENGTH:
                    return False
    return True
