"""Rules on their way to a worker, which reads only those that an output reaches."""

import copyreg
import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from maskd._memo import MANY, remember
from maskd.automaton.calls import Measure
from maskd.grammar import cfg
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Op, Re

_RULES = (cfg.Rule, cfg.Unordered, cfg.Helper, cfg.Machine, cfg.Repeatable)


class Stored(NamedTuple):
    rules: bytes
    # Stored apart, since many tools have the same terminals: each is pickled and sent once.
    terminals: tuple[bytes, ...]

    @property
    def size(self) -> int:
        return len(self.rules) + sum(map(len, self.terminals))


def dump(
    root: cfg.Rule,
    slots: Sequence[cfg.Rule] = (),
    measures: Mapping[cfg.Rule, Measure] | None = None,
) -> Stored:
    """Leaves out what the slots hold."""
    rules, empty, terminals = cfg.reachable(root, slots), set(slots), list[bytes]()

    def set_apart(terminal: Re) -> tuple[Any, ...]:
        terminals.append(_dump_terminal(terminal))
        return _Terminal, (len(terminals) - 1,)

    # The rules come first and bare, since pickle would recurse along a chain of them.
    fields = [{} if rule in empty else rule.fields() for rule in rules]
    reducers = {Re: set_apart} | dict.fromkeys(_RULES, _reduce_rule)
    content = rules, fields, list(slots), dict(measures or {})
    return Stored(_pickled(content, reducers), tuple(terminals))


def _pickled(value: object, reducers: dict[Any, Any]) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = reducers
    pickler.dump(value)
    return file.getvalue()


def _reduce_rule(rule: cfg.Rule) -> tuple[Any, ...]:
    return copyreg.__newobj__, (type(rule),)  # type: ignore[attr-defined]


def _reduce_language(node: Re) -> tuple[Any, ...]:
    return a.build, (node.op, a.sequence(node) if node.op == Op.CAT else node.parts, node.data)


@remember(MANY)
def _dump_terminal(terminal: Re) -> bytes:
    return _pickled(terminal, {Re: _reduce_language})


_load_terminal = remember(MANY)(pickle.loads)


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


def load(stored: Stored) -> tuple[cfg.Rule, list[cfg.Rule], dict[cfg.Rule, Measure]]:
    """The root, the slots and the measures that `dump` was given."""
    rules, fields, slots, measures = _Unpickler(stored).load()
    for rule, values in zip(rules, fields, strict=True):
        for name, value in values.items():
            setattr(rule, name, value)
    return rules[0], slots, measures
