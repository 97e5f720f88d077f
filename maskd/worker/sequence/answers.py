"""Starting a sequence's *answer*: its constrained part, which follows any reasoning.

The token that ends the reasoning marker may run over into the answer's first bytes.
"""

from typing import NamedTuple

from maskd._memo import FEW, remember_method
from maskd.automaton import follower
from maskd.automaton.tokens.guide import Guide
from maskd.backends.base import LoadedGrammar
from maskd.tokens.spelling import Speller
from maskd.tokens.splitter import Splitter
from maskd.tokens.vocab import Ban, Vocab
from maskd.worker.sequence.budget import BudgetCursor
from maskd.worker.sequence.cursor import Cursor
from maskd.worker.sequence.holding import Holder
from maskd.worker.sequence.marker import Marker


class Budget(NamedTuple):
    guide: Guide
    max_tokens: int


class _Starts(NamedTuple):
    # The reasoning mask, without the tokens that run over the marker into an invalid answer.
    mask: bytes
    # The valid beginnings of an answer among those that such tokens spell.
    allowed: frozenset[bytes]


class Answers:
    """Starts answers for one grammar.

    In each method, `used` counts the sequence's tokens up to and including the marker's last.
    """

    def __init__(
        self,
        grammar: LoadedGrammar,
        ban: Ban,
        vocab: Vocab,
        splitter: Splitter | None,
        holder: Holder | None,
    ) -> None:
        self._holder = holder
        self._grammar, self._ban, self._vocab, self._splitter = grammar, ban, vocab, splitter
        self._starts = remember_method(self._find_starts, FEW)

    def begin(
        self, stop_tokens: frozenset[int], budget: Budget | None, used: int = 0, start: bytes = b""
    ) -> Cursor | None:
        """A cursor that has read the bytes `start`, or None if no answer can begin with them."""
        matcher = self._grammar.matcher()
        # The matcher takes only whole tokens, so the bytes after the marker are tokenized again.
        tokens = self._speller(stop_tokens).spell(start) if start else []
        if tokens is None or (tokens and matcher.accept_all(tokens) < len(tokens)):
            return None
        common = matcher, self._splitter, self._holder, stop_tokens, self._vocab.width, tokens
        if budget is None:
            return Cursor(*common)
        speller = self._speller(stop_tokens)
        if start and not _fits(budget, used, start, speller):
            return None
        limit = budget.max_tokens - used + len(tokens)
        return BudgetCursor(*common, max_tokens=limit, guide=budget.guide, speller=speller)

    def free_mask(self, marker: Marker, progress: bytes, budget: Budget | None, used: int) -> bytes:
        """The mask during reasoning, when `progress` is the part of the marker written so far."""
        if not (running_over := marker.running_over(progress)):
            return marker.free_mask
        mask, allowed = self._starts(marker, progress)
        if budget is None:
            return mask
        speller = self._speller(marker.stop_tokens)
        fitting = {start for start in allowed if _fits(budget, used, start, speller)}
        return mask if fitting == allowed else marker.mask_without(running_over, fitting)

    def _find_starts(self, marker: Marker, progress: bytes) -> _Starts:
        matcher, speller = self._grammar.matcher(), self._speller(marker.stop_tokens)
        running_over, allowed = marker.running_over(progress), set()
        for start in running_over:
            tokens = speller.spell(start) or []
            if taken := matcher.accept_all(tokens):
                matcher.rollback(taken)
                if taken == len(tokens):
                    allowed.add(start)
        return _Starts(marker.mask_without(running_over, allowed), frozenset(allowed))

    def _speller(self, stop_tokens: frozenset[int]) -> Speller:
        return self._vocab.speller(self._ban.tokens | stop_tokens)


def _fits(budget: Budget, used: int, start: bytes, speller: Speller) -> bool:
    state = follower.after(budget.guide.start, start)
    return budget.guide.fits(state, budget.max_tokens - used - 1, speller)
