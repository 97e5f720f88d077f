"""State ids: everything that determines a sequence's masks, its spans and its next states."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskd._memo import MOST, remember
from maskd.automaton import follower, groups, memories
from maskd.automaton.counters import Counters
from maskd.automaton.follower import State
from maskd.automaton.tokens import literals
from maskd.automaton.tokens.classes import Classifier, ClassRow
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.algebra import Re
from maskd.grammar.regular.shortest import Shortest
from maskd.grammar.symbols import Mark, marked, unmarked
from maskd.tokens.prefixes import Prefixes
from maskd.tokens.spacing import ONLY_IN_FREE_TEXT, OUTSIDE, Spacing
from maskd.tokens.splitter import CONTEXT_TOKENS
from maskd.tokens.vocab import Vocab
from maskd.worker.sequence.marker import Marker


class StateId(NamedTuple):
    """Comparable only within one grammar, one set of stop tokens and one reasoning marker."""

    # The follower's state. During reasoning, the part of the
    # marker that has been written.
    rest: State | bytes
    # The rest of the forced span, or None if no span has been looked for yet.
    span: tuple[int, ...] | None = None
    # Set only for the answer's first tokens, where a span's context is not the log's last tokens.
    # Holds the answer's bytes in the marker's last token, and the count of tokens since.
    opening: tuple[bytes, int] | None = None
    # The layout that the open objects have shown, which spans keep to.
    spacing: Spacing = OUTSIDE


# Stands for every state whose mask depends on undeclared keys that were written earlier. They are
# merged so that no state id holds a user's text.
UNCACHEABLE = StateId(())

# A terminal that may take the next byte, its mark, and what follows it.
_Front = tuple[Re, Mark, Re]

# The tokens of neighbouring states run into the same few states, byte after byte.
step = remember(MOST)(follower.step)


class Successors(NamedTuple):
    class_row: ClassRow
    # For each token class, its outcome: an index into `examples`, which has a token for each.
    outcomes: NDArray[np.intp]
    examples: list[int]
    # The state after any token of an outcome, given one of them.
    state_of: Callable[[int, int], StateId | None]
    # The tokens that need not share their class's outcome.
    singled_out: Sequence[int] = ()


class StateIds:
    def __init__(
        self,
        start: State,
        forgets: groups.Forgets,
        has_free_keys: bool,
        marker: Marker | None,
        vocab: Vocab,
        classifier: Classifier,
        prefixes: Prefixes,
        counters: Counters,
        holds_layout: bool,
    ) -> None:
        forgets_optional = forgets is groups.Forgets.OPTIONAL_KEYS_TOO
        self._may_be_watched = has_free_keys or forgets_optional
        # Conditions need to know where strings and objects begin, which the layout tells.
        self._holds_layout = holds_layout or forgets_optional
        self._start, self._marker, self.tokens = start, marker, vocab.tokens
        self._has_free_keys, self._endings = has_free_keys, Shortest()
        self._classifier, self._prefixes, self._counters = classifier, prefixes, counters
        self.start = StateId(b"") if marker else StateId(start, None, (b"", 0))

    def after(self, state: StateId, token: int) -> StateId | None:
        """The exact state id after a token, or None if the grammar rejects the token."""
        if not isinstance(state.rest, bytes):
            rest = reduce(step, self.tokens[token], state.rest)
            return _moved(state, rest, self.spacing_after(state, self.tokens[token]))
        assert self._marker is not None
        progress, answer = self._marker.advance(state.rest, token)
        if answer is None:
            return StateId(progress)
        rest = follower.after(self._start, answer)
        spacing = OUTSIDE.after(answer) if self._holds_layout else OUTSIDE
        return StateId(rest, None, (answer, 0), spacing) if rest else None

    def spacing_after(self, state: StateId, text: bytes) -> Spacing:
        return state.spacing.after(text) if self._follows_layout(state) else OUTSIDE

    def usual_texts(self, state: StateId) -> Callable[[bytes], bool]:
        """Each run of whitespace would take a state, so tokens that end in odd ones get no edge."""
        return state.spacing.usual_texts() if self._follows_layout(state) else lambda _: True

    def is_in_keyed_object(self, state: StateId) -> bool:
        """Whether it is inside an object whose keys the client must watch, or may begin one."""
        if state is UNCACHEABLE or isinstance(state.rest, bytes) or not self._may_be_watched:
            return False
        places = memories.open_groups(follower.fronts(state.rest).items)
        return any(place.group.forgets for place in places)

    def without_keys(self, state: StateId) -> StateId:
        """Removes the user's undeclared keys from a state id.

        The first such key affects no mask until it ends, so only its bytes are dropped. Once one
        has ended, the state is UNCACHEABLE. Groups that forget their keys have none to remove, but
        the client can watch those only where the text is sure to be JSON.
        """
        if self._has_free_keys and self._is_free(state) and self.is_in_keyed_object(state):
            return UNCACHEABLE
        if not (open_groups := self._open_groups(state)):
            return state
        assert not isinstance(state.rest, bytes)
        is_uncacheable = any(place.memory.free and not place.group.forgets for place in open_groups)
        return (
            UNCACHEABLE
            if is_uncacheable
            else state._replace(rest=follower.without_text(state.rest))
        )

    def lacks_text(self, state: StateId) -> bool:
        """Whether `without_keys` may have merged several states into this one."""
        return state is UNCACHEABLE or any(
            type(p) is groups.KeyEnd for p in self._open_groups(state)
        )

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
            return Successors(class_row, outcomes, tokens, lambda _, t: self.after(state, t))
        fronts = [(*unmarked(rest), tail) for rest, tail in follower.fronts(state.rest).items]
        fronts, singled_out = self._without_literals(fronts)
        terminals = tuple(sorted({terminal for terminal, _, _ in fronts}, key=id))
        following = frozenset().union(*[follower.first_bytes_of(tail) for _, _, tail in fronts])
        mode = state.spacing.mode if self._follows_layout(state) else None
        class_row, outcomes, examples, remains = self._classifier.classify(
            terminals, following, mode
        )
        ways = [(terminals.index(terminal), mark, tail) for terminal, mark, tail in fronts]

        def state_of(outcome: int, token: int) -> StateId | None:
            if (left := remains[outcome]) is None:
                return self.after(state, token)
            rest = follower.state_of((marked(left[n], mark), tail) for n, mark, tail in ways)
            return _moved(state, rest, self.spacing_after(state, self.tokens[token]))

        return Successors(class_row, outcomes, examples, state_of, singled_out)

    def _without_literals(self, fronts: list[_Front]) -> tuple[list[_Front], list[int]]:
        """The fronts without their fixed texts, and the tokens that fit those."""
        kept, singled_out = list[_Front](), list[int]()
        for terminal, mark, tail in fronts:
            general, texts = literals.part(terminal)
            if texts is not a.NOTHING:
                tokens = literals.fitting(texts, follower.first_bytes_of(tail), self._prefixes)
                general = terminal if tokens is None else general
                singled_out += tokens or ()
            kept += [(general, mark, tail)] * (general is not a.NOTHING)
        return kept, singled_out

    def ending(self, state: StateId | None) -> float:
        """The length in bytes of the shortest way to finish the answer. 0 during reasoning."""
        if state is None:
            return math.inf
        text = b"" if isinstance(state.rest, bytes) else self._endings.of_items(state.rest)
        return math.inf if text is None else len(text)

    def _follows_layout(self, state: StateId) -> bool:
        """As `Holder.after` decides it: a bracket in free text begins no JSON."""
        return self._holds_layout and (
            state.spacing.container is not None or not self._is_free(state)
        )

    def _is_free(self, state: StateId) -> bool:
        if isinstance(state.rest, bytes):
            return True
        return follower.is_live(step(state.rest, *ONLY_IN_FREE_TEXT))

    def _open_groups(self, state: StateId) -> list[groups.Inside]:
        if isinstance(state.rest, bytes) or not self._has_free_keys:
            return []
        return memories.open_groups(state.rest)


def _moved(state: StateId, rest: State, spacing: Spacing) -> StateId | None:
    if len(rest) > 1:
        # Free text that has run into a marker may be left with no text, and yet go on for ever.
        rest = tuple(item for item in rest if follower.is_live((item,)))
    if not rest:
        return None
    if state.opening is None or state.opening[1] + 1 == CONTEXT_TOKENS:
        return StateId(rest, None, None, spacing)
    return StateId(rest, None, (state.opening[0], state.opening[1] + 1), spacing)
