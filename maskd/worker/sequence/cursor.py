"""One sequence inside a worker: its matcher, its stop tokens and its forced spans."""

from __future__ import annotations

import copy
import itertools
from typing import NamedTuple, Self

import numpy as np

from maskd._memo import SOME, remember
from maskd.backends.base import Matcher
from maskd.tokens.spacing import OUTSIDE, Spacing
from maskd.tokens.splitter import CONTEXT_TOKENS, Splitter
from maskd.tokens.vocab import Bitmask, MatcherGaveUp, bitmask_of, unpack
from maskd.worker.messages import NO_TOKENS, only_token
from maskd.worker.sequence.distinct_keys import DistinctKeysMatcher
from maskd.worker.sequence.holding import Forced, Holder
from maskd.worker.sequence.no_repeats import NoRepeatsMatcher
from maskd.worker.sequence.paired import PairedMatcher

# A longer forced text becomes several spans, so that no one step takes long.
_MAX_SPAN_BYTES = 4096
_MAX_GUESS = 16


class Span(NamedTuple):
    tokens: tuple[int, ...] = ()
    # The tokens that are likely to follow it.
    likely: tuple[int, ...] = ()


_NO_SPAN = Span()
# In place of a span that has not been looked for. No more than so many come in a row, so that
# finding them is never one long call.
_DEFERRED, _MAX_DEFERRED = (_NO_SPAN, -1), 64


class Cursor:
    """A sequence's token log, and the matcher that follows it.

    The forced span at a position depends on the log alone, never on how the log was reached. A span
    is found once, where it starts, and then followed to its end. Finding it again at each token
    would split the text differently, and would find nothing inside a multi-byte character.
    """

    # Whether a token budget narrowed the mask that was last asked for.
    steered = False

    def __init__(
        self,
        matcher: Matcher,
        splitter: Splitter | None,
        holder: Holder | None,
        stop_tokens: frozenset[int],
        width: int,
        start: list[int],
    ) -> None:
        """The matcher must already have accepted the tokens in `start`.

        They are never rolled back.
        """
        self.tokens = start
        self._matcher, self._splitter, self._holder = matcher, splitter, holder
        self._stop_tokens, self._width = stop_tokens, width
        self.stopped = False
        # Everything that `finish` depends on besides its arguments, for use in a cache key.
        self.bans = matcher.ban.tokens, stop_tokens
        # How many tokens the matcher is ahead of the log. Finding a span advances the matcher to
        # the span's end, and it stays there while the log catches up.
        self._ahead = 0
        # For each length of the log: a span, how much of it has been taken, and the JSON's layout.
        self._spans = [(_NO_SPAN, 0)] * len(start)
        self._spacings = [OUTSIDE]
        for token in start:
            self._spacings.append(self._spacing_after(token, None))
        self._spans.append((self._find_span(), 0))

    def answer(self) -> list[int]:
        """The tokens that the grammar constrains: the log without its stop token."""
        return self.tokens[: len(self.tokens) - self.stopped]

    def fork(self) -> Self:
        self._find_deferred()
        twin = copy.copy(self)
        twin._matcher = self._matcher.fork()
        twin.tokens, twin._spans = self.tokens.copy(), self._spans.copy()
        twin._spacings = self._spacings.copy()
        return twin

    def push(self, token: int) -> bool:
        """Appends a token if the grammar allows it, even if it departs from the forced span."""
        if self.stopped or not 0 <= token < self._width:
            return False
        if self._spans[-1] is _DEFERRED:
            self._find_deferred()
        span, taken = self._spans[-1]
        follows = taken < len(span.tokens) and span.tokens[taken] == token
        if self._ahead and not follows:
            self._matcher.rollback(self._ahead)
            self._ahead = 0
        spacing = self._spacing_after(token, None if follows else self._matcher)
        if self._ahead:
            self._ahead -= 1
        elif token in self._stop_tokens:
            if not self._matcher.can_end():
                return False
            self.stopped = True
        elif not self._matcher.accept(token):
            return False
        self.tokens.append(token)
        self._spacings.append(spacing)
        if follows:
            self._spans.append((span, taken + 1))
        else:
            self._spans.append((_NO_SPAN if self.stopped else self._find_span(), 0))
        return True

    def push_early(self, token: int) -> bool:
        """As `push`, for a token that another will follow. Most such spans are never needed."""
        is_usual = 0 <= token < self._width and token not in self._stop_tokens and not self.stopped
        may_defer = self._holder and not self._ahead and len(self.tokens) % _MAX_DEFERRED
        if not (is_usual and may_defer):
            return self.push(token)
        spacing = self._spacing_after(token, self._matcher)
        if not self._matcher.accept(token):
            return False
        self.tokens.append(token)
        self._spacings.append(spacing)
        self._spans.append(_DEFERRED)
        return True

    def skip(self, count: int) -> None:
        """Jumps forward: appends the first `count` tokens of the forced span."""
        span, taken = self._spans[-1]
        tokens = span.tokens[taken : taken + count]
        if self._ahead:
            self._ahead -= count
        elif self._matcher.accept_all(tokens) < count:
            raise MatcherGaveUp("the matcher refused its own forced tokens")
        self.tokens += tokens
        for token in tokens:
            self._spacings.append(self._spacing_after(token, None))
        self._spans += [(span, taken + n) for n in range(1, count + 1)]

    def push_sampled(self, token: int) -> bool:
        """Appends a token if the mask allows it. Inside a span, only the span's next token is."""
        (span, _), taken = self._spans[-1]
        if taken < len(span):
            return span[taken] == token and self.push(token)
        if token in self._strange() and not unpack(self.raw_mask()[0], self._width)[token]:
            return False
        return self.push(token)

    def truncate(self, length: int) -> None:
        if length < len(self.tokens):
            if steps := len(self.tokens) + self._ahead - length - self.stopped:
                self._matcher.rollback(steps)
            self.stopped, self._ahead = False, 0
            del self.tokens[length:], self._spans[length + 1 :], self._spacings[length + 1 :]
            self._find_deferred()

    def span(self) -> tuple[int, ...]:
        span, taken = self._spans[-1]
        return span.tokens[taken:]

    def guess(self) -> tuple[int, ...]:
        """A draft that needs no earlier request: the span, and what is likely to follow it."""
        span, taken = self._spans[-1]
        if not span.likely:
            return ()
        return (*span.tokens[taken : taken + _MAX_GUESS], *span.likely)[:_MAX_GUESS]

    @property
    def spacing(self) -> Spacing:
        return self._spacings[-1]

    def span_depends_on_context(self) -> bool:
        """At the start of a span: whether other preceding tokens could give a different span."""
        if self._ahead:
            self._matcher.rollback(self._ahead)
            self._ahead = 0
        forced = self._forced().text
        return bool(forced and self._splitter and self._splitter.depends_on_context(forced))

    def mask_depends_on_key(self) -> bool:
        exact = self._matcher.exact if isinstance(self._matcher, PairedMatcher) else self._matcher
        return (
            isinstance(exact, NoRepeatsMatcher | DistinctKeysMatcher)
            and exact.mask_depends_on_key()
        )

    def mask_code(self) -> int | None:
        """The next position's mask code, or None if that mask needs bytes."""
        if self.stopped:
            return NO_TOKENS
        (span, _), taken = self._spans[-1]
        return only_token(span[taken]) if taken < len(span) else None

    def raw_mask(self) -> tuple[bytes, bool]:
        """The mask before `finish`, and whether the grammar may end."""
        raw = self._allowed()
        # Under a tight token budget, one of those tokens may be the only way to end.
        if (strange := self._strange()) and not self.steered:
            others = _masks_of(strange, self._width)[1]
            raw = (np.frombuffer(raw, np.int32, len(others)) & others).tobytes()
        return raw, self._matcher.can_end()

    def finish(self, raw: bytes, can_end: bool) -> Bitmask:
        """Turns a raw mask into the final one, by applying the banned and stop tokens."""
        stop, others = _masks_of(self._stop_tokens, self._width)
        mask = np.frombuffer(raw, np.int32, len(stop)) & self._matcher.ban.usable
        return mask | stop if can_end else mask & others

    def _find_deferred(self) -> None:
        """Goes back to where the span is known, or none can be, and pushes the rest again."""
        rest = []
        while self._spans[-1] is _DEFERRED:
            assert self._holder is not None
            if self._holder.forces_nothing(self._matcher, self._spacings[-1], self.tokens[-1]):
                self._spans[-1] = _NO_SPAN, 0
            else:
                rest.append(self.tokens.pop())
                del self._spans[-1], self._spacings[-1]
                self._matcher.rollback(1)
        if not all(map(self.push, reversed(rest))):
            raise MatcherGaveUp("the matcher refused tokens that it had taken before")

    def _allowed(self) -> bytes:
        return self._matcher.raw_mask()

    def _strange(self) -> frozenset[int]:
        """The tokens to mask, although they fit, because the model has never seen them here.

        A model that wants a number writes a lone space after the colon. If it must write a string,
        its best token is then junk such as `">`, which would end up in the value.
        """
        spacing = self._spacings[-1]
        if spacing.last != b":" or spacing.gap != b" " or self._splitter is None:
            return frozenset()
        return self._splitter.never_after_space

    def _spacing_after(self, token: int, matcher: Matcher | None) -> Spacing:
        return self._holder.after(self._spacings[-1], token, matcher) if self._holder else OUTSIDE

    def _forced(self) -> Forced:
        if self._holder is None:
            return Forced(self._matcher.forced_bytes()[:_MAX_SPAN_BYTES])
        matcher = self._matcher
        forcing = matcher.forgetful if isinstance(matcher, PairedMatcher) else matcher
        text, likely = self._holder.forced(forcing, self._spacings[-1])
        return Forced(text[:_MAX_SPAN_BYTES], likely)

    def _find_span(self) -> Span:
        if self._splitter is None:
            return _NO_SPAN
        forced, likely = self._forced()
        span = self._settled(self._splitter, forced) if forced else ()
        if self._holder is None or not (forced or likely):
            return Span(span) if span else _NO_SPAN
        # With no context, so that a cached state's guess holds nothing of a user's text.
        guess = self._splitter.split((), forced + likely).tokens
        return Span(span, guess[len(span) :] if guess[: len(span)] == span else ())

    def _settled(self, splitter: Splitter, forced: bytes) -> tuple[int, ...]:
        """The tokens of forced text that no later text changes. The matcher moves past them."""
        tokens, length = splitter.split(self.tokens[-CONTEXT_TOKENS:], forced)
        # A stop token, or a special one that the grammar does not name, cuts the span short.
        if not self._stop_tokens.isdisjoint(tokens):
            tokens = tuple(itertools.takewhile(lambda t: t not in self._stop_tokens, tokens))
            length = min(length, len(tokens))
        allowed = self._matcher.accept_all(tokens)
        if allowed == len(tokens) > length and self._must_end():
            length = allowed
        self._ahead = min(length, allowed)
        if allowed > length:
            self._matcher.rollback(allowed - length)
        return tokens[: self._ahead]

    def _must_end(self) -> bool:
        """Whether only a stop token can follow, so that no later text can merge with a span."""
        return self._matcher.can_end() and not self.finish(self._matcher.raw_mask(), False).any()


def common_prefix(a: list[int], b: list[int]) -> int:
    shorter = min(len(a), len(b))
    if a[:shorter] == b[:shorter]:
        return shorter
    return next(index for index in range(shorter) if a[index] != b[index])


@remember(SOME)
def _masks_of(tokens: frozenset[int], width: int) -> tuple[Bitmask, Bitmask]:
    """The mask of these tokens, and that of all others."""
    among = np.zeros(width, np.bool_)
    among[list(tokens)] = True
    return bitmask_of(among), bitmask_of(~among)
