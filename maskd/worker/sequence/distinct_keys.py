"""Keeping undeclared keys distinct where a whole output is JSON, and the library does all else.

Reading the keys off the text is several times quicker than following the rules, as `no_repeats`
must do for any other grammar.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from maskd.backends.base import LoadedGrammar, Matcher
from maskd.tokens.vocab import Vocab, without
from maskd.worker.sequence.history import History
from maskd_client._wire.keys import START, KeyReader, Keys


@lru_cache(4)
def key_reader_of(vocab: Vocab) -> KeyReader:
    """The forker calls this before it forks any worker, so that no step waits for it."""
    return KeyReader(vocab.tokens)


class DistinctKeysGrammar:
    def __init__(self, grammar: LoadedGrammar, vocab: Vocab) -> None:
        self._grammar, self._tokens, self._reader = grammar, vocab.tokens, key_reader_of(vocab)

    def matcher(self) -> DistinctKeysMatcher:
        past = History[Keys | None](START, self._after)
        return DistinctKeysMatcher(self._grammar.matcher(), self._reader, [], past)

    def _after(self, keys: Keys | None, token: int) -> Keys | None:
        return keys and self._reader.after(keys, self._tokens[token], {})


class DistinctKeysMatcher:
    def __init__(
        self, matcher: Matcher, reader: KeyReader, tokens: list[int], past: History[Keys | None]
    ) -> None:
        self._matcher, self._reader, self._tokens, self._past = matcher, reader, tokens, past
        self.ban, self.captures = matcher.ban, matcher.captures
        self.forced_bytes, self.can_end = matcher.forced_bytes, matcher.can_end

    def accept(self, token: int) -> bool:
        return bool(self.accept_all((token,)))

    def accept_all(self, tokens: Sequence[int]) -> int:
        count = self._matcher.accept_all(tokens)
        self._tokens += tokens[:count]
        while self._past.at(self._tokens) is None:
            self.rollback(1)
            count -= 1
        return count

    def rollback(self, n: int) -> None:
        self._matcher.rollback(n)
        del self._tokens[len(self._tokens) - n :]
        self._past.truncate(len(self._tokens))

    def fork(self) -> DistinctKeysMatcher:
        past = self._tokens.copy(), self._past.copy()
        return DistinctKeysMatcher(self._matcher.fork(), self._reader, *past)

    def raw_mask(self) -> bytes:
        keys = self._past.at(self._tokens)
        assert keys is not None
        return without(self._matcher.raw_mask(), self._reader.repeating(keys))

    def mask_depends_on_key(self) -> bool:
        """As in `NoRepeatsMatcher`. Only a token with two keys can repeat an object's first."""
        keys = self._past.at(self._tokens)
        return bool(self._reader.with_two_keys and keys and keys[1] is not None)
