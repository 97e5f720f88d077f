"""Preparing a compiled grammar for the rules that its library reads only loosely.

llguidance keeps up to 63 named entries distinct by itself. The loose reading is for more of them,
for undeclared keys and the items of a set, and for xgrammar.
"""

import dataclasses
import re

from maskd._memo import MANY, remember
from maskd.automaton import stored
from maskd.backends.base import Compiled, RepeatRules
from maskd.backends.llguidance.writer import MAX_NAMED
from maskd.grammar import cfg
from maskd.grammar.lower import Lowered
from maskd.grammar.spec import LLGUIDANCE
from maskd.grammar.symbols import spell

_MAX_ENTRY_BYTES = 12
# An estimate for a worker that has read the parts which outputs usually reach.
_BYTES_PER_STORED_BYTE = 10

# Parts are shared by the tool lists that have the same tool.
_dump = remember(MANY)(stored.dump)


def prepare(compiled: Compiled, lowered: Lowered) -> Compiled:
    max_named = MAX_NAMED if compiled.backend == LLGUIDANCE else 0
    loose = [
        r for part in lowered.parts for r in cfg.unordered_in(part.root) if r.is_loose(max_named)
    ]
    if not loose:
        return compiled
    others = [rule for rule in loose if not rule.lacks_only_repeats(max_named)]
    roots = list(dict.fromkeys(part.root for part in lowered.parts))
    if lowered.kind == "rules" and not others and not cfg.may_need_repeats(roots[0]):
        return dataclasses.replace(compiled, lets_keys_repeat=True)
    whole_entry_pattern = b"|".join(sorted(set(map(_whole_entry_pattern, loose))))
    only_keys = all(rule.counts.is_forgettable for rule in others)
    frame, parts = stored.dump(lowered.rules(), roots), tuple(map(_dump, roots))
    pickles = {data for rules, terminals in (frame, *parts) for data in (rules, *terminals)}
    triggers = {b""}
    # With other loose rules, spans come from the follower too, so it is needed throughout.
    if compiled.triggers and not others:
        pairs, found = zip(lowered.frame().slots, compiled.triggers, strict=True), set(loose)
        triggers = {
            t for slot, t in pairs if not found.isdisjoint(cfg.unordered_in(slot.part.root))
        }
    trigger = b"|".join(map(re.escape, sorted(triggers))), max(map(len, triggers), default=0)
    return dataclasses.replace(
        compiled,
        repeat_rules=RepeatRules(
            frame, parts, max_named, whole_entry_pattern, not others, only_keys, *trigger
        ),
        loaded_bytes=compiled.loaded_bytes + _BYTES_PER_STORED_BYTE * sum(map(len, pickles)),
    )


@remember(MANY)
def _whole_entry_pattern(rule: cfg.Unordered) -> bytes:
    """Only a token that holds a whole entry, and a byte on each side, can break a new rule.

    If its entries keep an order, the start of the wrong one is enough.
    """
    has_order = rule.counts.in_order or rule.counts.gates is not None
    if rule.whole_entry_pattern:
        return rule.whole_entry_pattern + rb'|\{\s*".' * has_order
    firsts, shortest = set[int](), 1 if has_order else _MAX_ENTRY_BYTES
    for entry in rule.entries():
        shortest = min(shortest, sum(map(_fewest_bytes, entry)))
        if not _fewest_bytes(head := entry[0]) or isinstance(head, cfg.Rule | cfg.Repeat):
            firsts.update(range(256))
        elif isinstance(head, str):
            firsts.add(head.encode(errors="surrogatepass")[0])
        else:
            ranges = (bounds for ranges in spell(head).edges().values() for bounds in ranges)
            firsts.update(byte for bounds in ranges for byte in range(*bounds))
    first = b"." if firsts & set(b"\n ") else b"[%s]" % re.escape(bytes(sorted(firsts)))
    return b".%s.{%d}" % (first, shortest)


def _fewest_bytes(symbol: cfg.Symbol) -> int:
    """A lower bound. An object may have thousands of keys, so keys are not spelled out."""
    if isinstance(symbol, cfg.Rule | cfg.Repeat):
        return 0
    return len(symbol) if isinstance(symbol, str) else spell(symbol).shortest
