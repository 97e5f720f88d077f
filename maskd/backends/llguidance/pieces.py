"""A frame and its parts in llguidance's Lark, each part written once for all grammars."""

import itertools
from collections.abc import Callable, Container
from functools import lru_cache
from typing import NamedTuple

from maskd.backends.llguidance.writer import Writer
from maskd.grammar import cfg
from maskd.grammar.parts import Frame
from maskd.grammar.regular.algebra import Re

_MAX_REMEMBERED = 2048
_MAX_SAFE_BYTES = 32 << 10
# No token reaches a slot that is asleep, so any rule will do.
_ASLEEP = '"?"'

_numbers = itertools.count()


class Piece(NamedTuple):
    start: str
    # Its rules, and then the definitions of its terminals, which other pieces may share.
    texts: tuple[str, ...]
    # It is large, or has an intersection or a complement, and so might pass llguidance's limits.
    is_risky: bool


class Slot(NamedTuple):
    # The left side of its rule.
    head: str
    # Once an output holds these bytes, its next token may reach the piece.
    cue: bytes
    piece: Piece


class Pieces(NamedTuple):
    frame: Piece
    slots: list[Slot]

    def source(self, awake: Container[int]) -> str:
        lines, texts = [f"start: {self.frame.start}"], list(self.frame.texts)
        for number, (head, _, piece) in enumerate(self.slots):
            lines.append(f"{head}: {piece.start if number in awake else _ASLEEP}")
            texts += piece.texts if number in awake else ()
        return "\n".join([*lines, *dict.fromkeys(texts), ""])

    @property
    def size(self) -> int:
        """About the characters of the whole source."""
        pieces = self.frame, *[slot.piece for slot in self.slots]
        return sum(map(len, {text for piece in pieces for text in piece.texts}))


def write(frame: Frame, cue_of: Callable[[str], bytes]) -> Pieces:
    names = {slot.rule: f"s{number}" for number, slot in enumerate(frame.slots)}
    labels = {rule: f'[capture="{name}"]' for rule, name in frame.captures.items()}
    slots = [
        Slot(names[rule] + labels.get(rule, ""), cue_of(after), _of_part(part.root))
        for rule, part, after in frame.slots
    ]
    return Pieces(_piece(frame.root, names), slots)


@lru_cache(_MAX_REMEMBERED)
def _of_part(root: cfg.Rule) -> Piece:
    return _piece(root, {})


def _piece(root: cfg.Rule, outside: dict[cfg.Rule, str]) -> Piece:
    writer = _Rules([])
    rules, prefix = [r for r in cfg.reachable(root) if r not in outside], f"p{next(_numbers)}r"
    writer.names = {rule: f"{prefix}{n}" for n, rule in enumerate(rules)} | outside
    for rule in rules:
        writer.define(rule, "")
    texts = "\n".join(writer.lines), *writer.definitions.values()
    is_plain = all(token.plain for token in writer.definitions)
    return Piece(writer.names[root], texts, not is_plain or sum(map(len, texts)) > _MAX_SAFE_BYTES)


class _Rules(Writer):
    def __init__(self, rules: list[cfg.Rule]) -> None:
        super().__init__(rules)
        self.definitions: dict[Re, str] = {}

    def _terminal(self, node: Re) -> str:
        name, self.definitions[node] = _definition(node)
        return name


@lru_cache(_MAX_REMEMBERED)
def _definition(token: Re) -> tuple[str, str]:
    """A name that no other terminal has, and all the lines that it needs."""
    writer = _Terminal([])
    return writer.symbol(token), "\n".join(writer.lines)


class _Terminal(Writer):
    def _terminal(self, node: Re) -> str:
        if node not in self._terminals:
            body = self._body(node)
            name = self._terminals[node] = f"T{next(_numbers)}"
            self.lines.append(f"{name}: {body}")
        return self._terminals[node]
