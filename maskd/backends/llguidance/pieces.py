"""A frame and its parts in llguidance's Lark, each part written once for all grammars."""

import itertools
from collections.abc import Callable, Container
from typing import NamedTuple

from maskd._memo import MANY, remember
from maskd.backends.llguidance.writer import Writer
from maskd.grammar import cfg
from maskd.grammar.parts import Frame
from maskd.grammar.regular.algebra import Op, Re

_MAX_SAFE_BYTES = 32 << 10
# No token reaches a slot whose part is not compiled yet, so any rule will do.
_UNCOMPILED = '"?"'

_numbers = itertools.count()


class Piece(NamedTuple):
    start: str
    # Its rules, and then the definitions of its terminals, which other pieces may share.
    texts: tuple[str, ...]
    # What might pass llguidance's limits: a large piece, or else intersections and complements.
    risky: tuple[str, ...]


class Slot(NamedTuple):
    # The left side of its rule.
    head: str
    # Once an output holds these bytes, its next token may reach the piece.
    trigger: bytes
    piece: Piece


class Pieces(NamedTuple):
    frame: Piece
    slots: list[Slot]

    def source(self, compiled_slots: Container[int]) -> str:
        lines, texts = [f"start: {self.frame.start}"], list(self.frame.texts)
        for number, (head, _, piece) in enumerate(self.slots):
            lines.append(f"{head}: {piece.start if number in compiled_slots else _UNCOMPILED}")
            texts += piece.texts if number in compiled_slots else ()
        return "\n".join([*lines, *dict.fromkeys(texts), ""])

    def trial(self, tried: Container[str]) -> tuple[str, list[str]]:
        """A grammar of the risky terminals that have not been tried yet, and their names."""
        names, texts = list[str](), list[str]()
        for _, _, piece in self.slots:
            if new := [name for name in piece.risky if name not in tried]:
                names += new
                texts += piece.texts if piece.start in new else piece.texts[1:]
        start = f"start: {_UNCOMPILED} ({' | '.join(dict.fromkeys(names))})"
        return "\n".join([start, *dict.fromkeys(texts), ""]), names

    @property
    def size(self) -> int:
        """About the length of the whole source, in characters."""
        pieces = self.frame, *[slot.piece for slot in self.slots]
        return sum(map(len, {text for piece in pieces for text in piece.texts}))


class _Definition(NamedTuple):
    # Unique among all terminals.
    name: str
    texts: tuple[str, ...]


def write(frame: Frame, trigger_of: Callable[[str], bytes]) -> Pieces:
    names = {slot.rule: f"s{number}" for number, slot in enumerate(frame.slots)}
    labels = {rule: f'[capture="{name}"]' for rule, name in frame.captures.items()}
    slots = [
        Slot(names[rule] + labels.get(rule, ""), trigger_of(after), _of_part(part.root))
        for rule, part, after in frame.slots
    ]
    return Pieces(_piece(frame.root, names), slots)


@remember(MANY)
def _of_part(root: cfg.Rule) -> Piece:
    return _piece(root, {})


def _piece(root: cfg.Rule, outside: dict[cfg.Rule, str]) -> Piece:
    writer = _Rules([])
    rules, prefix = [r for r in cfg.reachable(root) if r not in outside], f"p{next(_numbers)}r"
    writer.names = {rule: f"{prefix}{n}" for n, rule in enumerate(rules)} | outside
    for rule in rules:
        writer.define(rule, "")
    definitions = writer.definitions.items()
    texts = "\n".join(writer.lines), *[text for _, (_, texts) in definitions for text in texts]
    risky = [name for token, (name, _) in definitions if not token.plain]
    start = writer.names[root]
    return Piece(start, texts, (start,) if sum(map(len, texts)) > _MAX_SAFE_BYTES else tuple(risky))


class _Rules(Writer):
    def __init__(self, rules: list[cfg.Rule]) -> None:
        super().__init__(rules)
        self.definitions: dict[Re, _Definition] = {}

    def _terminal(self, node: Re) -> str:
        definition = self.definitions[node] = _definition(node)
        return definition.name


@remember(MANY)
def _definition(token: Re) -> _Definition:
    # The parts of an intersection recur in others, as text without a format's markers does.
    writer = _Rules([]) if token.op == Op.AND else _Terminal([])
    name = f"T{next(_numbers)}"
    writer.lines.append(f"{name}: {writer._body(token)}")
    shared = [text for inner in writer.definitions.values() for text in inner.texts]
    return _Definition(name, ("\n".join(writer.lines), *shared))


class _Terminal(_Rules):
    def _terminal(self, node: Re) -> str:
        if node not in self._terminals:
            body = self._body(node)
            name = self._terminals[node] = f"T{next(_numbers)}"
            self.lines.append(f"{name}: {body}")
        return self._terminals[node]
