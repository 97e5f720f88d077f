"""Rules on their way to a worker, which reads only those that an output reaches."""

import copyreg
import io
import pickle
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from maskd.grammar import cfg
from maskd.grammar.automaton import threads
from maskd.grammar.automaton.groups import Forgets, Group, Memory
from maskd.grammar.automaton.symbols import Symbols
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re

_MAX_REMEMBERED = 1024
_RULES = (cfg.Rule, cfg.Unordered, cfg.Helper, cfg.Machine)


class Stored(NamedTuple):
    rules: bytes
    # Stored apart, since many tools have the same terminals: each is pickled and sent once.
    terminals: tuple[bytes, ...]


def dump(root: cfg.Rule, slots: Sequence[cfg.Rule] = ()) -> Stored:
    """Leaves out what the slots hold."""
    rules, empty, terminals = cfg.reachable(root, slots), set(slots), list[bytes]()

    def set_apart(terminal: Re) -> tuple[Any, ...]:
        terminals.append(_dump_terminal(terminal))
        return _Terminal, (len(terminals) - 1,)

    # The rules come first and bare, since pickle would recurse along a chain of them.
    fields = [{} if rule in empty else rule.fields() for rule in rules]
    reducers = {Re: set_apart} | dict.fromkeys(_RULES, _reduce_rule)
    return Stored(_pickled((rules, fields, list(slots)), reducers), tuple(terminals))


def _pickled(value: object, reducers: dict[Any, Any]) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = reducers
    pickler.dump(value)
    return file.getvalue()


def _reduce_rule(rule: cfg.Rule) -> tuple[Any, ...]:
    return copyreg.__newobj__, (type(rule),)  # type: ignore[attr-defined]


def _reduce_language(node: Re) -> tuple[Any, ...]:
    return a.build, (node.op, a.sequence(node) if node.op is Op.CAT else node.parts, node.data)


@lru_cache(_MAX_REMEMBERED)
def _dump_terminal(terminal: Re) -> bytes:
    return _pickled(terminal, {Re: _reduce_language})


_load_terminal = lru_cache(_MAX_REMEMBERED)(pickle.loads)


class _Terminal:
    """In a pickle, the name of the function that gives a terminal by its number."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, stored: Stored) -> None:
        super().__init__(io.BytesIO(stored.rules))
        self._terminals = stored.terminals

    def find_class(self, module: str, name: str) -> Any:
        if name == _Terminal.__name__:
            return lambda number: _load_terminal(self._terminals[number])
        return super().find_class(module, name)


class Reader:
    def __init__(self, is_loose: Callable[[cfg.Unordered], bool], forgets: Forgets) -> None:
        self._is_loose, self._forgets, self._symbols = is_loose, forgets, Symbols(self._call)
        self._calls: dict[cfg.Rule, Re] = {}

    def read(self, stored: Stored, parts: Sequence[Stored] = ()) -> Re:
        """`parts` are what `dump` gave for the content of each slot."""
        rules, fields, slots = _Unpickler(stored).load()
        for rule, values in zip(rules, fields, strict=True):
            for name, value in values.items():
                setattr(rule, name, value)
        for slot, part in zip(slots, parts, strict=True):
            self._calls[slot] = a.Lazy(False, partial(self.read, part))
        return self._call(rules[0])

    def _call(self, rule: cfg.Rule) -> Re:
        if rule not in self._calls:
            self._calls[rule] = self._new_call(rule)
        return self._calls[rule]

    def _new_call(self, rule: cfg.Rule) -> Re:
        if not isinstance(rule, cfg.Unordered):
            return a.Lazy(False, partial(self._symbols.body, rule))
        group = cache(partial(self._group, rule))
        if self._is_loose(rule):
            return threads.Loosened(group)
        return a.Lazy(False, lambda: group().between(Memory()))

    def _group(self, rule: cfg.Unordered) -> Group:
        """Thousands of keys would take a step a second to spell, so they stay bytes."""
        starts = [body[0] if isinstance(body[0], str) else "" for body in rule.named]
        rests = [body[bool(start) :] for start, body in zip(starts, rule.named, strict=True)]
        parts = self._symbols.parts(rule, rests)
        encoded = [start.encode(errors="surrogatepass") for start in starts]
        return Group(rule.counts, parts, self._forgets, encoded)
