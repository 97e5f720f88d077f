"""A grammar inside a worker, and opening sequences on it."""

import math

from maskd.automaton.groups import Forgets
from maskd.automaton.tokens.guide import Automaton, Guide
from maskd.backends.base import Backend, Compiled, TwoReadings
from maskd.tokens.spacing import Habit
from maskd.tokens.splitter import Splitter
from maskd.tokens.vocab import Vocab
from maskd.worker.messages import Failed, Fault, Open
from maskd.worker.sequence.answers import Answers, Budget
from maskd.worker.sequence.checks import Checker
from maskd.worker.sequence.cursor import Cursor
from maskd.worker.sequence.distinct_keys import DistinctKeysGrammar
from maskd.worker.sequence.holding import Holder
from maskd.worker.sequence.marker import find_marker
from maskd.worker.sequence.no_repeats import NoRepeatsGrammar
from maskd.worker.sequence.paired import PairedGrammar
from maskd.worker.sequence.reasoning import ReasoningCursor

AnyCursor = Cursor | ReasoningCursor

_MAX_GUIDES = 32
# Guides' states take memory, and also lengthen every garbage collection.
_MAX_GUIDE_STATES = 40_000


class Guides:
    """The guides of recently opened grammars. An evicted guide lives on in its open sequences."""

    def __init__(self, vocab: Vocab) -> None:
        # Least recently opened first.
        self._vocab, self._guides = vocab, dict[int, Guide]()

    def get(self, grammar: int, automaton: Automaton) -> Guide:
        guide = self._guides.pop(grammar, None)
        if guide is None or guide.size > _MAX_GUIDE_STATES:
            guide = Guide(automaton, self._vocab)
        self._guides[grammar] = guide
        # Guides grow as they are used, so all are weighed again.
        while sum(map(_weight, self._guides.values())) > _MAX_GUIDE_STATES:
            del self._guides[next(iter(self._guides))]
        return guide


def _weight(guide: Guide) -> int:
    return max(guide.size, _MAX_GUIDE_STATES // _MAX_GUIDES)


class WorkerGrammar:
    """A worker's loaded copy of a compiled grammar."""

    def __init__(
        self,
        compiled: Compiled,
        backend: Backend,
        vocab: Vocab,
        splitter: Splitter | None,
        habit: Habit | None = None,
        forgets: Forgets = Forgets.NOTHING,
    ) -> None:
        """Its sequences guess layouts by `habit`."""
        loaded, forgetful = backend.load(compiled), None
        is_forgetful = forgets is Forgets.OPTIONAL_KEYS_TOO
        if isinstance(loaded, TwoReadings):
            exact, forgetful = loaded
            loaded = forgetful if is_forgetful else exact
        self.checker = Checker(compiled.checks, loaded, vocab) if compiled.checks else None
        if (repeat_rules := compiled.repeat_rules) is not None:
            is_enough = (
                repeat_rules.forgetful_only_repeats if is_forgetful else repeat_rules.only_repeats
            )
            if not (forgets and is_enough):
                loaded = NoRepeatsGrammar(loaded, repeat_rules, vocab, forgets)
        if compiled.lets_keys_repeat and not forgets:
            loaded = DistinctKeysGrammar(loaded, vocab)
        paired = (
            PairedGrammar(loaded, forgetful) if forgetful and forgetful is not loaded else loaded
        )
        ban, holder = vocab.ban(compiled.named_special), None
        if compiled.holds_layout and splitter is not None:
            holder = Holder(vocab, habit or Habit())
        self._answers = Answers(paired, ban, vocab, splitter, holder)
        self._without_spans = Answers(loaded, ban, vocab, None, None)
        self._automaton = compiled.automaton
        self._vocab, self._min_tokens, self.size = vocab, compiled.min_tokens, compiled.loaded_bytes

    def open(self, opened: Open, guides: Guides) -> AnyCursor:
        """Raises Failed."""
        marker, answers = None, self._answers if opened.spans else self._without_spans
        if opened.marker is not None:
            marker = find_marker(opened.marker, self._vocab, opened.stop_tokens)
        budget, room = None, math.inf
        if opened.max_tokens is not None:
            if self._automaton is None:
                raise Failed(Fault.INVALID_EDIT, "max_tokens needs a grammar compiled as steerable")
            budget = Budget(guides.get(opened.grammar, self._automaton), opened.max_tokens)
            needed = self._min_tokens + (marker.most_tokens if marker else 0)
            if (room := opened.max_tokens - needed) < 0:
                message = f"max_tokens is {opened.max_tokens}, but the shortest output takes"
                raise Failed(Fault.GRAMMAR, f"{message} {needed} tokens")
        if marker is None:
            cursor = answers.begin(opened.stop_tokens, budget)
            assert cursor is not None
            return cursor
        reasoning_budget = math.inf if opened.reasoning_budget is None else opened.reasoning_budget
        return ReasoningCursor(marker, answers, budget, reasoning_budget, room)
