"""The shortest text of each rule, by Dijkstra's algorithm as Knuth extended it to grammars."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable

from maskd.automaton import groups
from maskd.grammar import cfg, keys
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import shortest
from maskd.grammar.symbols import spell


def shortest_texts(
    rules: list[cfg.Rule], of_token: Callable[[cfg.Symbol], bytes | None]
) -> dict[cfg.Rule, bytes]:
    found: dict[cfg.Rule, bytes] = {}
    # An item with no text asks for a cfg.Unordered to be measured again, once for many changes.
    ready: list[tuple[int, bool, bytes, int, cfg.Rule]] = []
    waiting, asked, order = defaultdict(list), set[cfg.Rule](), itertools.count()

    def of_symbol(symbol: cfg.Symbol) -> bytes | None:
        if isinstance(symbol, cfg.Repeat):
            return shortest.repeated(found.get(symbol.rule), symbol.low)
        return found.get(symbol) if isinstance(symbol, cfg.Rule) else of_token(symbol)

    def of_body(body: cfg.Production) -> bytes | None:
        return shortest.joined(map(of_symbol, body))

    def offer(rule: cfg.Rule, text: bytes | None, is_whole: bool) -> None:
        if text is not None and (is_whole or rule not in asked):
            heapq.heappush(ready, (len(text), is_whole, text, next(order), rule))
            asked.update([] if is_whole else [rule])

    for rule in rules:
        is_plain = not isinstance(rule, cfg.Unordered)
        for body in rule.entries() if isinstance(rule, cfg.Unordered) else rule.productions:
            missing = set(cfg.needs(body))
            for other in missing:
                waiting[other].append((rule, body, missing, is_plain))
            if not missing:
                offer(rule, of_body(body), is_plain)
    while ready:
        _, is_whole, text, _, done = heapq.heappop(ready)
        if done in found:
            continue
        if isinstance(done, cfg.Unordered) and not is_whole:
            asked.remove(done)
            offer(done, _of_unordered(done, of_body), True)
            continue
        found[done] = text
        for rule, body, missing, is_plain in waiting.pop(done, ()):
            missing.remove(done)
            if not missing and rule not in found:
                offer(rule, of_body(body), is_plain)
    return found


def _of_unordered(
    rule: cfg.Unordered, of_body: Callable[[cfg.Production], bytes | None]
) -> bytes | None:
    supply = keys.supply(a.alt(*[spell(entry.key) for entry in rule.free]))
    around = [of_body((*entry.before, *entry.after)) for entry in rule.free]
    texts = groups.Texts(of_body(rule.separator), list(map(of_body, rule.named)), around, supply)
    return texts.ending(rule.counts, groups.Memory())
