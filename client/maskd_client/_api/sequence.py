"""A sequence: a grammar and a token log."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import NoReturn

from maskd_client._api.drafts import integers
from maskd_client._api.specs import Grammar
from maskd_client._cache.states import START
from maskd_client._errors import MaskdError, TokenRejected, UsageError
from maskd_client._step.exchange import Exchange
from maskd_client._step.token_log import TokenLog


class Sequence:
    """One request's output so far. Made by `Client.open`; used by one thread at a time.

    Editing it first waits for its pending step, if it has one.
    """

    __slots__ = ("__weakref__", "_grammar", "_log")

    def __init__(self, grammar: Grammar, log: TokenLog) -> None:
        self._grammar, self._log = grammar, log

    @property
    def tokens(self) -> list[int]:
        """A copy of the log, with span and stop tokens."""
        return self._log.tokens.copy()

    @property
    def finished(self) -> bool:
        """Whether it accepted a stop token or failed. If there is no error, the output is valid."""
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

        A token that the latest masks disallow fails the sequence and raises TokenRejected. Tokens
        whose mask is not known are checked by the next step. If such a token is a stop token, or if
        the grammar is best-effort, reading `finished` or `error` after a stop token waits for that
        check. Further stop tokens after the end count as padding, and are ignored.
        """
        log = self._log
        # The fast path, taken once per sequence and step: one token that the mask allows.
        if type(tokens) is list and len(tokens) == 1 and type(token := tokens[0]) is int:
            if (state := log.state) is not None:
                state_id = state.edges.get(token)
                if state_id is None and 0 <= token < log.session.width:
                    state_id = state.targets[state.classes[token]]
                if state_id is not None and state_id >= START and token not in state.banned:
                    log.tokens.append(token)
                    following = log.fast_states.get(state_id)
                    if following is not None and not following.is_plain:
                        following = log.own_state_after(state)
                    if following is not None:
                        log.state_list.append(following)
                    log.state = following
                    return
            elif (
                log.mask is not None
                and len(log.tokens) == log.mask_at
                and log.mask.allows(token)
                and token not in log.settings.key.stop_tokens
            ):
                log.tokens.append(token)
                return
        self._wait_until_editable()
        if len(taken := integers(tokens)) == 1:
            self._accept(taken[0])
        else:
            for token in taken:
                self.accept([token])

    def rollback(self, n: int) -> None:
        """Drops the last n tokens, forced and stop tokens included. It does not clear an error."""
        self._wait_until_editable()
        if not 0 <= n <= len(self._log.tokens):
            raise UsageError(f"cannot roll back {n} of {len(self._log.tokens)} tokens")
        if n:
            self._log.truncate(len(self._log.tokens) - n)

    def fork(self) -> Sequence:
        """An independent sequence with the same log and state."""
        self._wait_until_editable()
        return Sequence(self._grammar, self._log.fork())

    def close(self) -> None:
        """Frees its matcher in the daemon. The log stays readable. Never waits."""
        self._log.close()

    def __enter__(self) -> Sequence:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, the modules that closing needs may be gone, and so may this module's names.
        if not is_finalizing():
            self.close()

    def _accept(self, token: int) -> None:
        log = self._log
        is_stop, width = token in log.settings.key.stop_tokens, log.session.width
        if log.stopped or log.stop_unchecked or log.error is not None:
            if is_stop:
                return
            self._reject(f"token {token} comes after the end of the sequence")
        if not 0 <= token < width:
            self._reject(f"token {token} is out of range for a vocabulary of {width}")
        mask = log.next_mask()
        if mask is not None and not mask.allows(token):
            self._reject(f"token {token} is not allowed at position {len(log.tokens)}")
        log.state = None
        log.tokens.append(token)
        if is_stop:
            log.stopped = mask is not None and log.settings.exact
            log.stop_unchecked = not log.stopped
            log.train_drafter()

    def _wait_until_editable(self) -> None:
        if self._log.closed:
            raise UsageError("the sequence is closed")
        if self._log.pending is not None:
            self._log.pending()

    def _check_stop(self) -> None:
        if self._log.pending is None and self._log.error is None:
            if self._log.closed:
                self._log.fail(UsageError("the sequence was closed before its end was checked"))
            else:
                self._log.find_state()
                if self._log.stop_unchecked:
                    Exchange(self._log.session.dispatcher, [self._log])
        if self._log.pending is not None:
            self._log.pending()

    def _reject(self, message: str) -> NoReturn:
        error = TokenRejected(message)
        self._log.fail(error)
        raise error
