"""Compiling each tool of a long list only once an output is about to call it.

llguidance takes some 30 ms over 100 tools, and an output calls one or two. So a matcher starts on
a grammar in which the arguments are left out. When its text comes within one token of a tool's
arguments, it moves to a grammar that has them. Masks are therefore those of the whole grammar.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from maskd._memo import FEW, remember_method
from maskd.backends.base import LoadedGrammar, Matcher
from maskd.backends.llguidance.pieces import Pieces
from maskd.tokens.vocab import MatcherGaveUp

# Compiling more than this at once would hold up a worker's other sequences.
_MAX_WHOLE_BYTES = 512 << 10

Slots = frozenset[int]


class LazyToolGrammar:
    def __init__(
        self, pieces: Pieces, tokens: list[bytes], load: Callable[[str], LoadedGrammar]
    ) -> None:
        self.tokens, self._pieces, self._load = tokens, pieces, load
        self._triggers: dict[bytes, list[int]] = {}
        for number, slot in enumerate(pieces.slots):
            self._triggers.setdefault(slot.trigger, []).append(number)
        from_the_start = frozenset(self._triggers.pop(b"", ()))
        columns = map(set, zip(*self._triggers, strict=False))
        # The prefix that all triggers share.
        self._common = bytes(c.pop() for c in itertools.takewhile(lambda c: len(c) == 1, columns))
        # The bytes before a token in which a trigger that it completes may begin.
        self.reach = max(map(len, self._triggers), default=0)
        self._everything = frozenset(range(len(pieces.slots)))
        self._variant = remember_method(self._compile, FEW)
        self._spent = 0
        self._first = from_the_start, self._compile(from_the_start)

    def matcher(self) -> LazyToolMatcher:
        compiled_slots, grammar = self._first
        return LazyToolMatcher(self, grammar.matcher(), compiled_slots)

    def triggered_by(self, text: bytes) -> list[int]:
        if self._common not in text:
            return []
        return [
            number
            for trigger, slots in self._triggers.items()
            if trigger in text
            for number in slots
        ]

    def start_for(self, text: bytes) -> tuple[Slots, Matcher]:
        """A new matcher whose grammar has every tool that this text calls."""
        # Once the variants have cost as much as the whole grammar would, compile the whole.
        if self._pieces.size <= min(self._spent, _MAX_WHOLE_BYTES):
            self._first = self._everything, self._variant(self._everything)
        compiled_slots, grammar = self._first
        if compiled_slots != self._everything:
            grammar = self._variant(compiled_slots := compiled_slots.union(self.triggered_by(text)))
        return compiled_slots, grammar.matcher()

    def _compile(self, compiled_slots: Slots) -> LoadedGrammar:
        self._spent += len(source := self._pieces.source(compiled_slots))
        return self._load(source)


class LazyToolMatcher:
    def __init__(self, grammar: LazyToolGrammar, matcher: Matcher, compiled_slots: Slots) -> None:
        self._grammar, self._matcher, self._compiled_slots = grammar, matcher, compiled_slots
        self.ban = matcher.ban
        self._tokens: list[int] = []
        self._text = bytearray()

    def accept(self, token: int) -> bool:
        if not self._matcher.accept(token):
            return False
        self._tokens.append(token)
        self._text += (text := self._grammar.tokens[token])
        self._compile_triggered(b"", len(text))
        return True

    def accept_all(self, tokens: Sequence[int]) -> int:
        spelled = self._grammar.tokens
        texts = [spelled[token] if 0 <= token < len(spelled) else b"" for token in tokens]
        self._compile_triggered(b"".join(texts))
        count = self._matcher.accept_all(tokens)
        self._tokens += tokens[:count]
        self._text += b"".join(texts[:count])
        return count

    def rollback(self, n: int) -> None:
        self._matcher.rollback(n)
        kept = len(self._tokens) - n
        dropped = sum(len(self._grammar.tokens[token]) for token in self._tokens[kept:])
        del self._tokens[kept:], self._text[len(self._text) - dropped :]

    def fork(self) -> LazyToolMatcher:
        twin = LazyToolMatcher(self._grammar, self._matcher.fork(), self._compiled_slots)
        twin._tokens, twin._text = self._tokens.copy(), self._text.copy()
        return twin

    def raw_mask(self) -> bytes:
        return self._matcher.raw_mask()

    def forced_bytes(self) -> bytes:
        # The forced text may run on into arguments that are not compiled yet.
        while (forced := self._matcher.forced_bytes()) and self._compile_triggered(forced):
            pass
        return forced

    def can_end(self) -> bool:
        return self._matcher.can_end()

    def captures(self) -> Sequence[tuple[str, bytes]]:
        return self._matcher.captures()

    def _compile_triggered(self, coming: bytes, unseen: int = 0) -> bool:
        """Compiles the tools that these bytes, or the text's last `unseen`, may call.

        Returns True if there were any.
        """
        grammar = self._grammar
        recent = bytes(self._text[max(0, len(self._text) - unseen - grammar.reach) :])
        if self._compiled_slots.issuperset(grammar.triggered_by(recent + coming)):
            return False
        self._compiled_slots, self._matcher = grammar.start_for(bytes(self._text) + coming)
        if self._matcher.accept_all(self._tokens) < len(self._tokens):
            raise MatcherGaveUp("llguidance rejected tokens that it had accepted before")
        return True
