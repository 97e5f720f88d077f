"""Wraps a library's matcher to enforce the rules that the library can only read loosely.

Those rules forbid repeated keys and repeated items. The loose reading allows repeats, so the
wrapper takes the tokens that would make one out of the library's mask. Where only some tools of a
list have such rules, it does nothing until the output is about to call one of those.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from functools import partial, reduce

from maskd._memo import SOME, remember
from maskd.automaton import follower, memories
from maskd.automaton.follower import State
from maskd.automaton.groups import Forgets
from maskd.automaton.reader import Reader
from maskd.automaton.tokens.repeat_filter import BannedTokens, Readings, repeat_filter_of
from maskd.backends.base import LoadedGrammar, Matcher, RepeatRules
from maskd.grammar import cfg
from maskd.tokens.vocab import Vocab, without
from maskd.worker.sequence.history import History


class NoRepeatsGrammar:
    def __init__(
        self, grammar: LoadedGrammar, repeat_rules: RepeatRules, vocab: Vocab, forgets: Forgets
    ) -> None:
        self._forgets = forgets
        self._grammar, self.repeat_rules, self.vocab = grammar, repeat_rules, vocab
        self._trigger = re.compile(repeat_rules.trigger_pattern)

    def matcher(self) -> NoRepeatsMatcher:
        start = _start(self.repeat_rules, self._forgets)
        exact, loose = History(start, self._exactly_after), History(start, self._loosely_after)
        needed_from = 0 if self.ends_trigger([]) else math.inf
        return NoRepeatsMatcher(self._grammar.matcher(), self, [], exact, loose, needed_from)

    def ends_trigger(self, tokens: list[int]) -> bool:
        """Whether there is a trigger among the last tokens. No token is empty."""
        recent = tokens[-self.repeat_rules.longest_trigger :]
        return bool(self._trigger.search(b"".join(map(self.vocab.tokens.__getitem__, recent))))

    def _exactly_after(self, before: State, token: int) -> State:
        state = follower.after(before, self.vocab.tokens[token])
        # Outside any group, the library's own check covers whether a terminal can end. A token that
        # breaks a group's rule may leave only the dead remains of the free text around a call.
        if any(rest.plain for rest, _ in state) or not memories.open_groups(before + state):
            return state
        return state if follower.is_live(state) else ()

    def _loosely_after(self, state: State, token: int) -> State:
        return reduce(follower.step_loosely, self.vocab.tokens[token], state)


class NoRepeatsMatcher:
    def __init__(
        self,
        matcher: Matcher,
        grammar: NoRepeatsGrammar,
        tokens: list[int],
        exact: History[State],
        loose: History[State],
        needed_from: float,
    ) -> None:
        """Until it has `needed_from` tokens, the library's own answers are exact."""
        self._matcher, self._grammar, self._vocab = matcher, grammar, grammar.vocab
        self.ban, self.captures = matcher.ban, matcher.captures
        self._only_repeats = grammar.repeat_rules.only_repeats
        self._tokens, self._exact, self._loose = tokens, exact, loose
        self._needed_from = needed_from

    def accept(self, token: int) -> bool:
        if not self._matcher.accept(token):
            return False
        self._tokens.append(token)
        if self._is_idle:
            if self._grammar.ends_trigger(self._tokens):
                self._needed_from = len(self._tokens)
            return True
        # Only a quote can finish a key.
        if (self._only_repeats and b'"' not in self._vocab.tokens[token]) or self._state():
            return True
        self.rollback(1)
        return False

    def accept_all(self, tokens: Sequence[int]) -> int:
        return len(list(itertools.takewhile(self.accept, tokens)))

    def rollback(self, n: int) -> None:
        self._matcher.rollback(n)
        del self._tokens[len(self._tokens) - n :]
        if self._is_idle:
            self._needed_from = math.inf
        self._exact.truncate(len(self._tokens))
        self._loose.truncate(len(self._tokens))

    def fork(self) -> NoRepeatsMatcher:
        past = self._tokens.copy(), self._exact.copy(), self._loose.copy()
        return NoRepeatsMatcher(self._matcher.fork(), self._grammar, *past, self._needed_from)

    def raw_mask(self) -> bytes:
        if self._is_idle:
            return self._matcher.raw_mask()
        raw, exact = self._matcher.raw_mask(), self._state()
        banned, unsure = self._banned_tokens(raw)
        allows = repeat_filter_of(self._vocab).allows
        return without(raw, banned + [token for token in unsure if not allows(exact, token)])

    def mask_depends_on_key(self) -> bool:
        """Whether the mask depends on the bytes of the undeclared key that is being written."""
        return not self._is_idle and bool(self._banned_tokens(self._matcher.raw_mask()).unsure)

    def forced_bytes(self) -> bytes:
        if self._only_repeats:
            return self._matcher.forced_bytes()
        return follower.forced(self._state())

    def can_end(self) -> bool:
        return self._matcher.can_end() and (self._is_idle or follower.fronts(self._state()).can_end)

    @property
    def _is_idle(self) -> bool:
        return len(self._tokens) < self._needed_from

    def _banned_tokens(self, raw: bytes) -> BannedTokens:
        repeat_filter, exact = repeat_filter_of(self._vocab), self._state()
        if self._only_repeats and not repeat_filter.repeats.is_near(exact):
            return BannedTokens([], [])
        readings = Readings(self._loose.at(self._tokens), exact)
        return repeat_filter.banned_tokens(
            readings, raw, self._grammar.repeat_rules.whole_entry_pattern
        )

    def _state(self) -> State:
        """The exact reading of all the accepted tokens. It is empty if it rejects the last."""
        return self._exact.at(self._tokens)


# A start holds the rules that have been read, which take far more than their stored form.
@remember(SOME)
def _start(repeat_rules: RepeatRules, forgets: Forgets) -> State:
    is_loose = partial(cfg.Unordered.is_loose, max_named=repeat_rules.max_named)
    return follower.start(Reader(forgets, is_loose).read(repeat_rules.frame, repeat_rules.parts))
