"""Following a grammar that names tokens by id.

llguidance reads such a token as the byte 0xFF and its number. It then reports those as forced
text, and rolls back by the length of the token's real text, which ruins the matcher.
"""

from __future__ import annotations

from collections.abc import Sequence

from maskd.backends.base import LoadedGrammar, Matcher
from maskd.tokens.vocab import MatcherGaveUp


class ByIdGrammar:
    def __init__(self, grammar: LoadedGrammar) -> None:
        self._grammar = grammar

    def matcher(self) -> ByIdMatcher:
        return ByIdMatcher(self._grammar, self._grammar.matcher(), [])


class ByIdMatcher:
    def __init__(self, grammar: LoadedGrammar, matcher: Matcher, tokens: list[int]) -> None:
        self._grammar, self._matcher, self._tokens = grammar, matcher, tokens
        self.ban = matcher.ban

    def accept(self, token: int) -> bool:
        return self.accept_all([token]) == 1

    def accept_all(self, tokens: Sequence[int]) -> int:
        count = self._matcher.accept_all(tokens)
        self._tokens += tokens[:count]
        return count

    def rollback(self, n: int) -> None:
        del self._tokens[len(self._tokens) - n :]
        self._matcher = self._grammar.matcher()
        if self._matcher.accept_all(self._tokens) < len(self._tokens):
            raise MatcherGaveUp("llguidance rejected tokens that it had accepted before")

    def fork(self) -> ByIdMatcher:
        return ByIdMatcher(self._grammar, self._matcher.fork(), self._tokens.copy())

    def raw_mask(self) -> bytes:
        return self._matcher.raw_mask()

    def forced_bytes(self) -> bytes:
        # On a copy: llguidance consumes the bytes that it finds, so a token would be read twice.
        return self._matcher.fork().forced_bytes().partition(b"\xff")[0]

    def can_end(self) -> bool:
        return self._matcher.can_end()

    def captures(self) -> Sequence[tuple[str, bytes]]:
        return self._matcher.captures()
