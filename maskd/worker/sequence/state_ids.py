"""State ids: everything that determines a sequence's masks, its spans and its next states."""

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
from maskd.tokens.spacing import ONLY_IN_FREE_TEXT, OUTSIDE, Spacing
from maskd.tokens.splitter import CONTEXT_TOKENS
from maskd.tokens.vocab import Vocab
from maskd.worker.sequence.marker import Marker


class StateId(NamedTuple):
    """Comparable only within one grammar, one set of stop tokens and one reasoning marker."""

    # The automaton's state: the text that may still follow. During reasoning, the part of the
    # marker that has been written.
    rest: Re | bytes
    # The rest of the forced span, or None if no span has been looked for yet.
    span: tuple[int, ...] | None = None
    # Set only for the answer's first tokens, where a span's context is not the log's last tokens.
    # Holds the answer's bytes in the marker's last token, and the count of tokens since.
    opening: tuple[bytes, int] | None = None
    # The layout that the open objects have shown, which spans keep to.
    spacing: Spacing = OUTSIDE


# Stands for every state whose mask depends on undeclared keys that were written earlier. They are
# merged so that no state id holds a user's text.
BLIND = StateId(a.NOTHING)


class Successors(NamedTuple):
    class_row: ClassRow
    # For each token class, its outcome: an index into `examples`, which has a token for each.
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
        holds_layout: bool,
    ) -> None:
        forgets_optional = automaton.forgets is groups.Forgets.OPTIONAL_KEYS_TOO
        self._may_be_watched = automaton.has_free_keys or forgets_optional
        # Conditions need to know where strings and objects begin, which the layout tells.
        self._holds_layout = holds_layout or forgets_optional
        self._automaton, self._marker, self._tokens = automaton, marker, vocab.tokens
        self._classifier, self._counters = classifier, counters
        self.start = StateId(b"") if marker else StateId(automaton.start, None, (b"", 0))

    def after(self, state: StateId, token: int) -> StateId | None:
        """The exact state id after a token, or None if the automaton rejects the token."""
        if isinstance(state.rest, Re):
            rest = self._automaton.after(state.rest, self._tokens[token])
            return _moved(state, rest, self.spacing_after(state, self._tokens[token]))
        assert self._marker is not None
        progress, answer = self._marker.advance(state.rest, token)
        if answer is None:
            return StateId(progress)
        rest = self._automaton.after(self._automaton.start, answer)
        spacing = OUTSIDE.after(answer) if self._holds_layout else OUTSIDE
        return None if rest is a.NOTHING else StateId(rest, None, (answer, 0), spacing)

    def spacing_after(self, state: StateId, text: bytes) -> Spacing:
        return state.spacing.after(text) if self._follows_layout(state) else OUTSIDE

    def is_in_keyed_object(self, state: StateId) -> bool:
        """Whether it is inside an object whose keys the client must watch, or may begin one."""
        if state is BLIND or isinstance(state.rest, bytes) or not self._may_be_watched:
            return False
        tails = a.alt(*[tail for _, tail in self._automaton.terminals(state.rest)])
        return any(place.group.forgets for place in memories.open_groups(tails))

    def without_keys(self, state: StateId) -> StateId:
        """Removes the user's undeclared keys from a state id.

        The first such key affects no mask until it ends, so only its bytes are dropped. Once one
        has ended, the state is BLIND. Groups that forget their keys have none to remove, but the
        client can watch those only where the text is sure to be JSON.
        """
        if (
            self._automaton.has_free_keys
            and self._is_free(state)
            and self.is_in_keyed_object(state)
        ):
            return BLIND
        if not (open_groups := self._open_groups(state)):
            return state
        assert isinstance(state.rest, Re)
        is_blind = any(place.memory.free and not place.group.forgets for place in open_groups)
        return BLIND if is_blind else state._replace(rest=memories.without_text(state.rest))

    def lacks_text(self, state: StateId) -> bool:
        """Whether `without_keys` may have merged several states into this one."""
        return state is BLIND or any(type(p) is groups.KeyEnd for p in self._open_groups(state))

    def relax(self, state: StateId) -> StateId:
        """Merges the states that differ only in a length count that is far from its limit."""
        if isinstance(state.rest, bytes):
            return state
        return state._replace(rest=self._counters.relax(state.rest))

    def successors(self, state: StateId) -> Successors:
        """`after` for every token at once, except for special tokens inside the answer."""
        if isinstance(state.rest, bytes):
            assert self._marker is not None
            class_row = self._marker.classes(state.rest)
            tokens = class_row.examples.tolist()
            outcomes = np.arange(len(tokens))
            return Successors(class_row, outcomes, tokens, lambda n: self.after(state, tokens[n]))
        fronts = self._automaton.terminals(state.rest)
        terminals = tuple(sorted({terminal.parts[0] for terminal, _ in fronts}, key=id))
        following = frozenset().union(*[self._first_bytes(tail) for _, tail in fronts])
        classes = self._classifier.classify(terminals, following)
        if self._follows_layout(state):
            classes = self._classifier.by_spacing(classes, state.spacing.mode)
        class_row, outcomes, examples, remains = classes
        ways = [(terminals.index(t.parts[0]), t.data, tail) for t, tail in fronts]

        def state_of(outcome: int) -> StateId | None:
            if not outcome:
                return None
            if (left := remains[outcome]) is None:
                return self.after(state, examples[outcome])
            options = [a.cat(a.terminal(left[n], slack), tail) for n, slack, tail in ways]
            spacing = self.spacing_after(state, self._tokens[examples[outcome]])
            return _moved(state, options[0] if len(ways) == 1 else a.alt(*options), spacing)

        return Successors(class_row, outcomes, examples, state_of)

    def ending(self, state: StateId | None) -> float:
        """The length in bytes of the shortest way to finish the answer. 0 during reasoning."""
        if state is None:
            return math.inf
        return self._automaton.endings.length(state.rest) if isinstance(state.rest, Re) else 0

    def _follows_layout(self, state: StateId) -> bool:
        """As `Holder.after` decides it: a bracket in free text begins no JSON."""
        return self._holds_layout and (
            state.spacing.container is not None or not self._is_free(state)
        )

    def _is_free(self, state: StateId) -> bool:
        if isinstance(state.rest, bytes):
            return True
        self._automaton.steps(state.rest)
        return state.rest.after(ONLY_IN_FREE_TEXT[0]) is not a.NOTHING

    def _open_groups(self, state: StateId) -> list[groups.Inside]:
        if isinstance(state.rest, bytes) or not self._automaton.has_free_keys:
            return []
        return memories.open_groups(state.rest)

    def _first_bytes(self, language: Re) -> list[int]:
        self._automaton.steps(language)
        ranges = (bounds for ranges in language.edges().values() for bounds in ranges)
        return [byte for start, end in ranges for byte in range(start, end)]


def _moved(state: StateId, rest: Re, spacing: Spacing) -> StateId | None:
    if rest is a.NOTHING:
        return None
    if state.opening is None or state.opening[1] + 1 == CONTEXT_TOKENS:
        return StateId(rest, None, None, spacing)
    return StateId(rest, None, (state.opening[0], state.opening[1] + 1), spacing)
