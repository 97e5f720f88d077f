"""Rules on their way to a worker, which reads only those that an output reaches."""

import copyreg
import io
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from maskd.grammar import cfg
from maskd.grammar.automaton import threads
from maskd.grammar.automaton.groups import Group, Memory
from maskd.grammar.automaton.symbols import Symbols
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re

_RULES = (cfg.Rule, cfg.Unordered, cfg.Helper)


def dump(root: cfg.Rule, slots: Sequence[cfg.Rule] = ()) -> bytes:
    """Leaves out what the slots hold."""
    rules, empty = cfg.reachable(root, slots), set(slots)
    # The rules come first and bare, since pickle would recurse along a chain of them.
    fields = [{} if rule in empty else rule.fields() for rule in rules]
    pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {Re: _reduce_language} | dict.fromkeys(_RULES, _reduce_rule)
    pickler.dump((rules, fields, list(slots)))
    return file.getvalue()


def _reduce_rule(rule: cfg.Rule) -> tuple[Any, ...]:
    return copyreg.__newobj__, (type(rule),)  # type: ignore[attr-defined]


def _reduce_language(node: Re) -> tuple[Any, ...]:
    return a.build, (node.op, a.sequence(node) if node.op is Op.CAT else node.parts, node.data)


class Reader:
    def __init__(self, is_loose: Callable[[cfg.Unordered], bool]) -> None:
        self._is_loose, self._symbols = is_loose, Symbols(self._call)
        self._calls: dict[cfg.Rule, Re] = {}

    def read(self, data: bytes, parts: Sequence[bytes] = ()) -> Re:
        """`parts` are what `dump` gave for the content of each slot."""
        rules, fields, slots = pickle.loads(data)
        for rule, values in zip(rules, fields, strict=True):
            for name, value in values.items():
                setattr(rule, name, value)
        for slot, part in zip(slots, parts, strict=True):
            self._calls[slot] = a.Lazy(False, partial(self.read, part))
        return self._call(rules[0])

    def _call(self, rule: cfg.Rule) -> Re:
        if rule not in self._calls:
            plain = partial(self._symbols.body, rule)
            if not isinstance(rule, cfg.Unordered):
                self._calls[rule] = a.Lazy(False, plain)
            elif self._is_loose(rule):
                self._calls[rule] = threads.Loosened(partial(self._group, rule), plain)
            else:
                self._calls[rule] = a.Lazy(False, partial(self._group, rule))
        return self._calls[rule]

    def _group(self, rule: cfg.Unordered) -> Re:
        return Group(rule.counts, self._symbols.parts(rule)).between(Memory())
