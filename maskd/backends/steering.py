"""Preparing a compiled grammar for token budgets."""

import dataclasses
import math
import pickle

from maskd.backends.base import Compiled
from maskd.backends.xgrammar import backend as xgrammar
from maskd.backends.xgrammar import normal_form
from maskd.grammar import cfg
from maskd.grammar.automaton import build
from maskd.grammar.lower import Lowered
from maskd.grammar.spec import Refused
from maskd.tokens.guide import Guide
from maskd.tokens.vocab import Vocab

# What a node takes in a worker's memory.
_BYTES_PER_NODE = 200


def prepare(compiled: Compiled, lowered: Lowered, vocab: Vocab) -> Compiled:
    """Raises Refused."""
    endings = build.write(_rules(lowered, compiled.backend))
    if lowered.kind not in ("rules", "tools", "file", "substring"):
        # The backend may allow more than these rules, so the guide has to see every step.
        endings = endings._replace(longest_ending=math.inf)
    ban = vocab.ban(compiled.named_special)
    # The guide needs no time limit of its own here, because the compile has one.
    fewest = Guide(endings, vocab, math.inf).fewest(vocab.speller(ban.tokens), ban.usable)
    if fewest == math.inf:
        raise Refused("no output was found that is short enough for any token budget")
    return dataclasses.replace(
        compiled,
        endings=pickle.dumps(endings),
        min_tokens=int(fewest) + 1,
        loaded_bytes=compiled.loaded_bytes + _BYTES_PER_NODE * len(endings.nodes),
    )


def _rules(lowered: Lowered, backend: str) -> cfg.Rule:
    if tokens := lowered.tokens:
        line = min(token.line for token in tokens)
        raise Refused(f"line {line}: a token budget cannot follow a token by name; quote its text")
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
