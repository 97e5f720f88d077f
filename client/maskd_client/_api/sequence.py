"""A sequence: a grammar and a token log."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn

from maskd_client._api.drafts import integers
from maskd_client._api.specs import Grammar
from maskd_client._errors import MaskdError, TokenRejected, UsageError
from maskd_client._transport.exchange import Exchange
from maskd_client._transport.log import TokenLog


class Sequence:
    """One request's output so far. Made by `Client.open`; used by one thread at a time.

    Editing it first waits for its pending step, if it has one.
    """

    __slots__ = ("__weakref__", "_grammar", "_last_step", "_log")

    def __init__(self, grammar: Grammar, log: TokenLog) -> None:
        self._grammar, self._log = grammar, log
        self._last_step: object = None

    @property
    def tokens(self) -> list[int]:
        """A copy of the log, with span and stop tokens."""
        return self._log.tokens.copy()

    @property
    def finished(self) -> bool:
        """Whether it took a stop token or failed. Finished with no error means valid."""
        if self._log.stop_unchecked:
            self._check_stop()
        return self._log.stopped or self._log.error is not None

    @property
    def error(self) -> MaskdError | None:
        """Why it failed. A failed sequence is allowed only stop tokens from then on."""
        if self._log.stop_unchecked:
            self._check_stop()
        return self._log.error

    @property
    def steered(self) -> bool:
        """Whether `max_tokens` narrowed a mask that one of its tokens was chosen under."""
        return self._log.steered_at is not None and self._log.steered_at < len(self._log.tokens)

    def accept(self, tokens: Iterable[int]) -> None:
        """Appends tokens to the log, without a call to the daemon.

        A token that the masks last received disallow fails the sequence and raises
        TokenRejected. Tokens with no known mask are checked by the next step; if one is
        a stop token, or the grammar is not exact, reading `finished` or `error` waits for
        that check. Further stop tokens after the end are padding, and are passed over.
        """
        mask, logged = self._log.mask, self._log.tokens
        # The usual call, made once per row and step.
        if mask is not None and type(tokens) is list and len(tokens) == 1:
            token = tokens[0]
            if (
                type(token) is int
                and len(logged) == self._log.synced
                and mask.allows(token)
                and token not in self._log.terms.stop_tokens
            ):
                logged.append(token)
                return
        self._settle()
        width = self._log.dispatcher.width
        for token in integers(tokens):
            is_stop = token in self._log.terms.stop_tokens
            if self._log.stopped or self._log.stop_unchecked or self._log.error is not None:
                if is_stop:
                    continue
                self._reject(f"token {token} comes after the end of the sequence")
            if not 0 <= token < width:
                self._reject(f"token {token} is out of range for a vocabulary of {width}")
            mask = self._log.next_mask()
            if mask is not None and not mask.allows(token):
                self._reject(f"token {token} is not allowed at position {len(logged)}")
            logged.append(token)
            if is_stop:
                self._log.stopped = mask is not None and self._grammar.exact
                self._log.stop_unchecked = not self._log.stopped

    def rollback(self, n: int) -> None:
        """Drops the last n tokens, span and stop tokens included. An error stays."""
        self._settle()
        if not 0 <= n <= len(self._log.tokens):
            raise UsageError(f"cannot roll back {n} of {len(self._log.tokens)} tokens")
        if n:
            self._log.truncate(len(self._log.tokens) - n)

    def fork(self) -> Sequence:
        """An independent sequence with the same log and state."""
        self._settle()
        return Sequence(self._grammar, self._log.fork())

    def close(self) -> None:
        """Frees its matcher in the daemon. The log stays readable. Never waits."""
        self._last_step = None
        self._log.close()

    def __enter__(self) -> Sequence:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _settle(self) -> None:
        if self._log.closed:
            raise UsageError("the sequence is closed")
        if self._log.pending is not None:
            self._log.pending()

    def _check_stop(self) -> None:
        if self._log.pending is None and self._log.error is None:
            if self._log.closed:
                self._log.fail(UsageError("the sequence was closed before its end was checked"))
            else:
                Exchange(self._log.dispatcher, [self._log])
        if self._log.pending is not None:
            self._log.pending()

    def _reject(self, message: str) -> NoReturn:
        error = TokenRejected(message)
        self._log.fail(error)
        raise error
