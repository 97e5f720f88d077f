"""Taking a grammar's spans from its *forgetful* reading, in which optional keys may repeat.

Cached states are those of that reading, and a client can only take tokens out of their masks. So
spans must not depend on which optional keys have been written, in a worker either.

The price is that the last key left is not forced. Steerable grammars, tool calls, xgrammar and
`key_order="any"` have no such reading, and keep a state for each set of written keys.
"""

from __future__ import annotations

from collections.abc import Sequence

from maskd.backends.base import LoadedGrammar, Matcher


class PairedGrammar:
    def __init__(self, exact: LoadedGrammar, forgetful: LoadedGrammar) -> None:
        self._exact, self._forgetful = exact, forgetful

    def matcher(self) -> PairedMatcher:
        return PairedMatcher(self._exact.matcher(), self._forgetful.matcher())


class PairedMatcher:
    """The forgetful matcher takes every text that the exact one does."""

    def __init__(self, exact: Matcher, forgetful: Matcher) -> None:
        self.exact, self.forgetful = exact, forgetful
        self.ban, self.captures = exact.ban, exact.captures
        self.raw_mask, self.can_end = exact.raw_mask, exact.can_end
        self.forced_bytes = forgetful.forced_bytes

    def accept(self, token: int) -> bool:
        return self.exact.accept(token) and self.forgetful.accept(token)

    def accept_all(self, tokens: Sequence[int]) -> int:
        return self.forgetful.accept_all(tokens[: self.exact.accept_all(tokens)])

    def rollback(self, n: int) -> None:
        self.exact.rollback(n)
        self.forgetful.rollback(n)

    def fork(self) -> PairedMatcher:
        return PairedMatcher(self.exact.fork(), self.forgetful.fork())
