"""Which backends to try for a grammar, cheapest first."""

from collections.abc import Iterable

from maskd.grammar.spec import Refused, Spec

XGRAMMAR, LLGUIDANCE = "xgrammar", "llguidance"


def route(spec: Spec, special_tokens: Iterable[str]) -> tuple[str, ...]:
    """Both get the same lowered grammar. llguidance is ready in milliseconds, so it goes first."""
    if spec.backend in (XGRAMMAR, LLGUIDANCE):
        return (spec.backend,)
    if spec.backend:
        raise Refused(
            f"unknown backend {spec.backend!r}; use 'auto', {XGRAMMAR!r} or {LLGUIDANCE!r}"
        )
    if spec.kind in ("ebnf", "structural_tag", "tools"):
        return (XGRAMMAR,)
    # llguidance's greedy lexer can lose texts that a hand-written grammar allows, and it
    # never takes a special token for its text.
    text = "\n".join([spec.text.replace("\\", ""), *spec.choices])
    if spec.kind == "lark" or (
        spec.kind != "json_schema" and any(name and name in text for name in special_tokens)
    ):
        return XGRAMMAR, LLGUIDANCE
    return LLGUIDANCE, XGRAMMAR
