"""State ids: everything that determines a sequence's masks, its spans and its next states."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskd._memo import SOME, remember
from maskd.automaton import follower, groups, memories
from maskd.automaton.counters import Counters
from maskd.automaton.follower import State
from maskd.automaton.tokens.classes import Classifier, ClassRow
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular.shortest import Shortest
from maskd.grammar.symbols import marked, unmarked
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


class Successors(NamedTuple):
    class_row: ClassRow
    # For each token class, its outcome: an index into `examples`, which has a token for each.
    outcomes: NDArray[np.intp]
    examples: list[int]
    state_of: Callable[[int], StateId | None]


class StateIds:
    def __init__(
        self,
        start: State,
        forgets: groups.Forgets,
        has_free_keys: bool,
        marker: Marker | None,
        vocab: Vocab,
        classifier: Classifier,
        counters: Counters,
        holds_layout: bool,
    ) -> None:
        forgets_optional = forgets is groups.Forgets.OPTIONAL_KEYS_TOO
        self._may_be_watched = has_free_keys or forgets_optional
        # Conditions need to know where strings and objects begin, which the layout tells.
        self._holds_layout = holds_layout or forgets_optional
        self._start, self._marker, self._tokens = start, marker, vocab.tokens
        self._has_free_keys, self._endings = has_free_keys, Shortest()
        self._classifier, self._counters = classifier, counters
        self.start = StateId(b"") if marker else StateId(start, None, (b"", 0))

    def after(self, state: StateId, token: int) -> StateId | None:
        """The exact state id after a token, or None if the grammar rejects the token."""
        if not isinstance(state.rest, bytes):
            rest = follower.after(state.rest, self._tokens[token])
            return _moved(state, rest, self.spacing_after(state, self._tokens[token]))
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
        return _usual_after(state.spacing) if self._follows_layout(state) else lambda _: True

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
            return Successors(class_row, outcomes, tokens, lambda n: self.after(state, tokens[n]))
        fronts = [(*unmarked(rest), tail) for rest, tail in follower.fronts(state.rest).items]
        terminals = tuple(sorted({terminal for terminal, _, _ in fronts}, key=id))
        beyond = follower.fronts(tuple((a.EMPTY, tail) for _, _, tail in fronts)).items
        following = frozenset().union(*[follower.first_bytes(rest) for rest, _ in beyond])
        classes = self._classifier.classify(terminals, following)
        if self._follows_layout(state):
            classes = self._classifier.by_spacing(classes, state.spacing.mode)
        class_row, outcomes, examples, remains = classes
        ways = [(terminals.index(terminal), mark, tail) for terminal, mark, tail in fronts]

        def state_of(outcome: int) -> StateId | None:
            if not outcome:
                return None
            if (left := remains[outcome]) is None:
                return self.after(state, examples[outcome])
            rest = follower.state_of((marked(left[n], mark), tail) for n, mark, tail in ways)
            spacing = self.spacing_after(state, self._tokens[examples[outcome]])
            return _moved(state, rest, spacing)

        return Successors(class_row, outcomes, examples, state_of)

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
        return follower.is_live(follower.after(state.rest, ONLY_IN_FREE_TEXT))

    def _open_groups(self, state: StateId) -> list[groups.Inside]:
        if isinstance(state.rest, bytes) or not self._has_free_keys:
            return []
        return memories.open_groups(state.rest)


@remember(SOME)
def _usual_after(spacing: Spacing) -> Callable[[bytes], bool]:
    # Grammars meet the same few spacings, and each state asks about the same hundreds of tokens.
    known = cache(lambda text: spacing.after(text).is_usual)
    return lambda text: not text[-1:].isspace() or known(text)


def _moved(state: StateId, rest: State, spacing: Spacing) -> StateId | None:
    if len(rest) > 1:
        # Free text that has run into a marker may be left with no text, and yet go on for ever.
        rest = tuple(item for item in rest if follower.is_live((item,)))
    if not rest:
        return None
    if state.opening is None or state.opening[1] + 1 == CONTEXT_TOKENS:
        return StateId(rest, None, None, spacing)
    return StateId(rest, None, (state.opening[0], state.opening[1] + 1), spacing)
