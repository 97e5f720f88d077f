"""State ids: all that decides a sequence's masks and spans, and where each token leads."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskd.grammar.automaton import groups, memories
from maskd.grammar.automaton.counters import Counters
from maskd.grammar.automaton.states import Automaton
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Re
from maskd.tokens.classes import Classifier, ClassRow
from maskd.tokens.splitter import CONTEXT_TOKENS
from maskd.tokens.vocab import Vocab
from maskd.worker.sequence.marker import Marker


class StateId(NamedTuple):
    """For one grammar, with one set of stop tokens and one reasoning marker."""

    # What may still follow. During reasoning, the part of the marker that has been written.
    rest: Re | bytes
    # The span that is left to write. None where one is yet to be looked for.
    span: tuple[int, ...] | None = None
    # At the answer's start, where the log's last tokens are not a span's context: the answer's
    # bytes in the marker's last token, and the tokens since.
    opening: tuple[bytes, int] | None = None


# Stands for every state whose masks depend on free keys. No id holds a user's text.
BLIND = StateId(a.NOTHING)


class Successors(NamedTuple):
    class_row: ClassRow
    # For each class of the row, its outcome: an index into `examples`.
    outcomes: NDArray[np.intp]
    examples: list[int]
    state_of: Callable[[int], StateId | None]


class StateIds:
    def __init__(
        self,
        automaton: Automaton,
        marker: Marker | None,
        vocab: Vocab,
        classifier: Classifier,
        counters: Counters,
    ) -> None:
        self._automaton, self._marker, self._tokens = automaton, marker, vocab.tokens
        self._classifier, self._counters = classifier, counters
        self.start = StateId(b"") if marker else StateId(automaton.start, None, (b"", 0))

    def after(self, state: StateId, token: int) -> StateId | None:
        """With every count and key exact. None if the automaton does not take the token."""
        if isinstance(state.rest, Re):
            return _moved(state, self._automaton.after(state.rest, self._tokens[token]))
        assert self._marker is not None
        progress, answer = self._marker.advance(state.rest, token)
        if answer is None:
            return StateId(progress)
        rest = self._automaton.after(self._automaton.start, answer)
        return None if rest is a.NOTHING else StateId(rest, None, (answer, 0))

    def without_keys(self, state: StateId) -> StateId:
        """A first key changes no mask until it has ended, so only its bytes are dropped."""
        if not (open_groups := self._open_groups(state)):
            return state
        assert isinstance(state.rest, Re)
        is_blind = any(group.memory.free for group in open_groups)
        return BLIND if is_blind else state._replace(rest=memories.without_text(state.rest))

    def lacks_text(self, state: StateId) -> bool:
        """Whether `without_keys` may have given it for other states too."""
        return state is BLIND or any(type(p) is groups.KeyEnd for p in self._open_groups(state))

    def relax(self, state: StateId) -> StateId:
        if isinstance(state.rest, bytes):
            return state
        return StateId(self._counters.relax(state.rest), state.span, state.opening)

    def successors(self, state: StateId) -> Successors:
        """`after` for the whole vocabulary, but for special tokens in an answer."""
        if isinstance(state.rest, bytes):
            assert self._marker is not None
            class_row = self._marker.classes(state.rest)
            tokens = class_row.examples.tolist()
            outcomes = np.arange(len(tokens))
            return Successors(class_row, outcomes, tokens, lambda n: self.after(state, tokens[n]))
        fronts = self._automaton.terminals(state.rest)
        terminals = tuple(sorted({terminal.parts[0] for terminal, _ in fronts}, key=id))
        following = frozenset().union(*[self._first_bytes(tail) for _, tail in fronts])
        class_row, outcomes, examples, remains = self._classifier.classify(terminals, following)
        ways = [(terminals.index(t.parts[0]), t.data, tail) for t, tail in fronts]

        def state_of(outcome: int) -> StateId | None:
            if not outcome:
                return None
            if (left := remains[outcome]) is None:
                return self.after(state, examples[outcome])
            options = [a.cat(a.terminal(left[n], slack), tail) for n, slack, tail in ways]
            return _moved(state, options[0] if len(ways) == 1 else a.alt(*options))

        return Successors(class_row, outcomes, examples, state_of)

    def ending(self, state: StateId | None) -> float:
        """The bytes of the shortest way to end its answer, of which reasoning has none."""
        if state is None:
            return math.inf
        return self._automaton.endings.length(state.rest) if isinstance(state.rest, Re) else 0

    def _open_groups(self, state: StateId) -> list[groups.Inside]:
        if isinstance(state.rest, bytes) or not self._automaton.has_free_keys:
            return []
        return memories.open_groups(state.rest)

    def _first_bytes(self, language: Re) -> list[int]:
        self._automaton.steps(language)
        ranges = (bounds for ranges in language.edges().values() for bounds in ranges)
        return [byte for start, end in ranges for byte in range(start, end)]


def _moved(state: StateId, rest: Re) -> StateId | None:
    if rest is a.NOTHING:
        return None
    if state.opening is None or state.opening[1] + 1 == CONTEXT_TOKENS:
        return StateId(rest)
    return StateId(rest, None, (state.opening[0], state.opening[1] + 1))
