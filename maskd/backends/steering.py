"""Preparing a compiled grammar for token budgets."""

import dataclasses
import math
from functools import lru_cache

from maskd.automaton import reach, stored
from maskd.automaton.tokens.guide import Automaton, Guide
from maskd.backends.base import Compiled
from maskd.backends.xgrammar import backend as xgrammar
from maskd.backends.xgrammar import normal_form
from maskd.grammar import cfg
from maskd.grammar.lower import Lowered
from maskd.grammar.spec import Problem, Refused
from maskd.tokens.vocab import Vocab

# What the rules take in a worker's memory.
_BYTES_PER_STORED_BYTE = 10
# The backend allows no more than the rules of these kinds do.
_EXACT_KINDS = ("rules", "tools", "file", "substring")


def prepare(compiled: Compiled, lowered: Lowered, vocab: Vocab) -> Compiled:
    """Raises Refused."""
    root = _rules(lowered, compiled.backend)
    measures, longest_ending, terminal_reach = reach.measure(root, _most_openers(vocab))
    rules, is_exact = stored.dump(root, (), measures), lowered.kind in _EXACT_KINDS
    free = reach.has_free_keys(root)
    automaton = Automaton(rules, free, longest_ending, terminal_reach, is_exact)
    ban = vocab.ban(compiled.named_special)
    # The guide needs no time limit of its own here, because the compile has one.
    fewest = Guide(automaton, vocab, math.inf).fewest(vocab.speller(ban.tokens), ban.usable)
    if fewest == math.inf:
        raise Refused("no output was found that is short enough for any token budget")
    return dataclasses.replace(
        compiled,
        automaton=automaton,
        min_tokens=int(fewest) + 1,
        loaded_bytes=compiled.loaded_bytes + _BYTES_PER_STORED_BYTE * rules.size,
    )


@lru_cache(4)
def _most_openers(vocab: Vocab) -> int:
    return max(len(text) - len(text.translate(None, reach.OPENERS)) for text in vocab.tokens)


def _rules(lowered: Lowered, backend: str) -> cfg.Rule:
    if tokens := lowered.tokens:
        line = min(token.line for token in tokens)
        reason = f"line {line}: a token budget cannot follow a token by name; quote its text"
        raise Refused(Problem(reason, line=line))
    if lowered.kind not in ("ebnf", "lark"):
        try:
            return lowered.rules()
        except Refused:
            raise Refused(
                "a token budget cannot follow this structural tag: it needs no tokens by id, "
                "and a fixed string after each regex and each free text"
            ) from None
    if backend != xgrammar.NAME:
        raise Refused("a token budget cannot follow this extension of Lark")
    return normal_form.read(xgrammar.print_normal_form(lowered))
