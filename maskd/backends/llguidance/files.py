"""Writing a grammar file's rules in llguidance's Lark."""

import json

from maskd.backends.llguidance import left_corners
from maskd.backends.llguidance.writer import Writer
from maskd.grammar import cfg
from maskd.grammar.lower import Lowered
from maskd.grammar.readers import lexemes
from maskd.grammar.readers.source import Tokens
from maskd.grammar.regular.algebra import TooComplex
from maskd.grammar.spec import Refused


def write(lowered: Lowered) -> str:
    """Takes a lowered grammar file or substring. Raises Refused."""
    if lowered.kind == "substring":
        # llguidance builds its own suffix automaton far sooner than it would read one as rules.
        text = json.dumps({"substring_chars": lowered.text}, ensure_ascii=False)
        return f"start: QUOTE\nQUOTE: ANY_PART & /(?s:.+)/\nANY_PART: %regex {text}\n"
    frame = lowered.frame()
    try:
        copies = lexemes.cut(frame.whole())
    except TooComplex:
        raise Refused(
            "its terminals overlap in too many ways for llguidance's greedy lexer; use 'auto'"
        ) from None
    kept = {*lowered.tokens, *[copies[slot.rule] for slot in frame.slots if slot.rule in copies]}
    left_corners.rewrite(copies[frame.root], kept, set(copies.values()))
    labels = {copies.get(rule): f'[capture="{name}"]' for rule, name in frame.captures.items()}
    writer = Writer(cfg.reachable(copies[frame.root]))
    for rule, name in list(writer.names.items()):
        if isinstance(rule, Tokens):
            ranges = ",".join(f"{start}-{end - 1}" for start, end in rule.ids)
            writer.lines.append(f"{name}: <[{ranges}]>")
        else:
            writer.define(rule, labels.get(rule, ""))
    return "\n".join(["start: r0", *writer.lines, ""])
