"""Which backends to try for a grammar, cheapest first. Each enforces it exactly, or refuses."""

from maskd.grammar.lower import Lowered
from maskd.grammar.spec import LLGUIDANCE, XGRAMMAR, Refused


def route(lowered: Lowered, backend: str) -> tuple[str, ...]:
    if backend in (XGRAMMAR, LLGUIDANCE):
        return (backend,)
    if backend:
        raise Refused(f"unknown backend {backend!r}; use 'auto', {XGRAMMAR!r} or {LLGUIDANCE!r}")
    if lowered.kind == "ebnf":
        return (XGRAMMAR,)
    # llguidance is ready in milliseconds. But its greedy lexer can lose texts of Lark that it
    # reads itself, and it never reads a token that it could take by id as text.
    is_doubtful = lowered.kind == "lark" or bool(lowered.tokens)
    return (XGRAMMAR, LLGUIDANCE) if is_doubtful and not lowered.parts else (LLGUIDANCE, XGRAMMAR)
