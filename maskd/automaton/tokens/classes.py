"""Sorting a vocabulary into classes of tokens that a state's terminals treat alike.

What comes after a terminal matters only to the few tokens that run past its end. So the work is
done once per terminal, such as the inside of a JSON string, and shared by every grammar.
"""

import math
from collections import deque
from functools import cache, reduce
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskd._memo import MOST, SOME, remember_method
from maskd.automaton.tokens.walk import Walker
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Re
from maskd.tokens import spacing
from maskd.tokens.vocab import Vocab, unpack

# A walker keeps a kilobyte for each state that it has met, in any grammar.
_MAX_WALKER_STATES = 32_000
_CLASS_ROWS_TO_TRY = 6
_ANY_BYTES = a.repeat(a.chars(((0, 256),)))
_PUNCTUATION = frozenset(b",:]}")


class ClassRow:
    """The class of each token in the vocabulary. Class 0 holds the tokens that are rejected."""

    def __init__(self, classes: NDArray[np.unsignedinteger]) -> None:
        self.classes = classes.astype(np.min_scalar_type(classes.max()))
        # The lowest id of each class, which for most tokenizers is its most common token.
        self.examples = np.zeros(int(classes.max()) + 1, np.intp)
        self.highest = np.zeros_like(self.examples)
        live = np.flatnonzero(classes)
        own = classes.take(live)
        self.examples[own[::-1]], self.highest[own] = live[::-1], live
        self._members: dict[int, NDArray[np.intp]] = {}

    def members(self, number: int) -> NDArray[np.intp]:
        if number not in self._members:
            self._members[number] = np.flatnonzero(self.classes == number)
        return self._members[number]


class Classes(NamedTuple):
    class_row: ClassRow
    # For each class, its outcome: an index into the lists below. Outcome 0 is a rejection.
    outcomes: NDArray[np.intp]
    examples: list[int]
    # Per outcome, what remains of each terminal. None if its tokens run past a terminal's end.
    remains: list[tuple[Re, ...] | None]


class Classifier:
    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        self._walker = self._new_walker()
        self._banned = np.flatnonzero(~unpack(vocab.ban(frozenset()).usable, vocab.width))
        self._recent: deque[ClassRow] = deque(maxlen=_CLASS_ROWS_TO_TRY)
        self._classify = remember_method(self._find, MOST)
        self._known_kinds, self._kind_numbers = cache(self._first_kinds), dict[object, int]()
        self._split = remember_method(self._split_by_kind, SOME)

    def classify(
        self, terminals: tuple[Re, ...], following: frozenset[int], mode: int | None = None
    ) -> Classes:
        """`following` holds the bytes that may come after any of the terminals.

        With a mode, the tokens of each class also leave JSON's layout alike.
        """
        # Treat all of JSON's punctuation alike, so that one cached result serves for any of it.
        wider = following | _PUNCTUATION if following & _PUNCTUATION else following
        return self._classify(terminals, wider, mode)

    def _by_spacing(self, classes: Classes, mode: int) -> Classes:
        class_row = self._split(classes.class_row, mode)
        before = classes.outcomes.take(classes.class_row.classes.take(class_row.examples))
        before[0] = 0
        pairs = before << 32 | self._kinds(class_row.examples, mode) * (before > 0)
        _, firsts, outcomes = np.unique(pairs, return_index=True, return_inverse=True)
        remains = [classes.remains[outcome] for outcome in before.take(firsts).tolist()]
        return Classes(class_row, outcomes, class_row.examples.take(firsts).tolist(), remains)

    def _kinds(self, tokens: NDArray[np.intp], mode: int) -> NDArray[np.intp]:
        """Equal for the tokens that do the same to the layout. Most tokens are never asked for."""
        texts, kinds = self._vocab.tokens, self._known_kinds(mode)
        for token in tokens[kinds.take(tokens) < 0].tolist():
            kind = spacing.read(mode, texts[token])
            kinds[token] = self._kind_numbers.setdefault(kind, len(self._kind_numbers))
        return kinds.take(tokens)

    def _first_kinds(self, mode: int) -> NDArray[np.intp]:
        """-1 where the kind has yet to be worked out."""
        kinds = np.full(len(self._vocab.tokens), -1, np.intp)
        if mode == spacing.Mode.IN_STRING:
            plain = [b'"' not in text and b"\\" not in text for text in self._vocab.tokens]
            kinds[plain] = self._kind_numbers.setdefault((mode, ()), len(self._kind_numbers))
        return kinds

    def _split_by_kind(self, class_row: ClassRow, mode: int) -> ClassRow:
        live = np.flatnonzero(class_row.classes)
        own, kinds = class_row.classes.take(live), self._kinds(live, mode)
        odd = kinds != self._kinds(class_row.examples, mode).take(own)
        if not odd.any():
            return class_row
        pairs = own[odd].astype(np.intp) << 32 | kinds[odd]
        classes = class_row.classes.astype(np.uint32)
        classes[live[odd]] = len(class_row.examples) + np.unique(pairs, return_inverse=True)[1]
        return ClassRow(classes)

    def _new_walker(self) -> Walker[Re]:
        return Walker(lambda state: state.steps, a.NOTHING, self._vocab, math.inf)

    def _find(
        self, terminals: tuple[Re, ...], following: frozenset[int], mode: int | None
    ) -> Classes:
        # Each terminal ends in its own code point above 255, which no byte matches. That keeps the
        # terminals apart, and only a token that runs past one reaches an accepting state.
        past = a.cat(a.chars(a.ranges_of("".join(map(chr, following)))), _ANY_BYTES)
        marked = [
            a.cat(a.not_empty(terminal), a.alt(a.literal(chr(256 + n)), past))
            for n, terminal in enumerate(terminals)
        ]
        if self._walker.size > _MAX_WALKER_STATES:
            self._walker = self._new_walker()
        states, state_indexes = self._walker.walk(start := a.alt(*marked))
        state_indexes[self._banned] = 0
        running_past = np.array([state.nullable for state in states]).take(state_indexes)
        state_indexes, tokens = state_indexes.astype(np.intp), np.flatnonzero(running_past)
        ends: dict[object, int] = {}
        state_indexes[tokens] = [
            len(states) + ends.setdefault(end, len(ends))
            for end in self._walker.until(start, tokens.tolist(), attrgetter("nullable"))
        ]
        met = np.bincount(state_indexes) > 0
        met[0] = True
        class_row = ClassRow((np.cumsum(met) - 1).astype(np.uint32).take(state_indexes))
        examples = class_row.examples.tolist()
        remains = [
            None if running_past[token] else self._remains(terminals, token) for token in examples
        ]
        classes = Classes(*self._shared(class_row), examples, remains)
        return classes if mode is None else self._by_spacing(classes, mode)

    def _remains(self, terminals: tuple[Re, ...], token: int) -> tuple[Re, ...]:
        return tuple(reduce(Re.after, self._vocab.tokens[token], t) for t in terminals)

    def _shared(self, class_row: ClassRow) -> tuple[ClassRow, NDArray[np.intp]]:
        """Reuses a recent class row if it separates the same tokens, to save sending another.

        That is common: the row for a higher length count also serves for a lower one.
        """
        for earlier in self._recent:
            outcomes = class_row.classes.take(earlier.examples)
            outcomes[0] = 0
            is_likely = len(np.unique(outcomes)) == len(class_row.examples)
            if is_likely and np.array_equal(outcomes.take(earlier.classes), class_row.classes):
                self._recent.remove(earlier)
                self._recent.appendleft(earlier)
                return earlier, outcomes.astype(np.intp)
        self._recent.appendleft(class_row)
        return class_row, np.arange(len(class_row.examples))
