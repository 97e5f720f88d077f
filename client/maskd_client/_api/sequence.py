"""A sequence: a grammar and a token log."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NoReturn

from maskd_client import _metrics
from maskd_client._api.drafts import Drafted, integers
from maskd_client._api.specs import Grammar
from maskd_client._errors import MaskdError, TokenRejected, UsageError
from maskd_client._masks.mask import Mask
from maskd_client._transport.dispatcher import Stream
from maskd_client._transport.exchange import Exchange
from maskd_client._wire.proto import maskd_pb2 as pb

_ids = itertools.count(1)


class Sequence:
    """One request's output so far. Made by `Client.open`; used by one thread at a time.

    Editing it first waits for its pending step, if it has one.
    """

    __slots__ = (
        "__weakref__",
        "_closed",
        "_draft",
        "_error",
        "_grammar",
        "_id",
        "_last_step",
        "_mask",
        "_opened",
        "_opening",
        "_parent",
        "_pending",
        "_steered_at",
        "_stop_tokens",
        "_stop_unchecked",
        "_stopped",
        "_stream",
        "_synced",
        "_tokens",
    )

    def __init__(
        self, stream: Stream, grammar: Grammar, stop_tokens: frozenset[int], opening: pb.Open
    ) -> None:
        self._id, self._opening = next(_ids), opening
        self._stream, self._grammar, self._stop_tokens = stream, grammar, stop_tokens
        self._tokens: list[int] = []
        self._error: MaskdError | None = None
        self._stopped = False
        # The log ends in a stop token that the daemon has yet to check.
        self._stop_unchecked = False
        self._closed = False
        # What the daemon holds: nothing yet, or the first `_synced` tokens.
        self._opened = False
        self._synced = 0
        self._parent: int | None = None
        self._pending: Exchange | None = None
        self._last_step: object = None
        # The masks last received: after `_synced` tokens, and after each draft token.
        self._mask: Mask | None = None
        self._draft: Drafted | None = None
        # The first position of the log, or just after it, whose mask `max_tokens` narrowed.
        self._steered_at: int | None = None

    @property
    def tokens(self) -> list[int]:
        """A copy of the log, with span and stop tokens."""
        return self._tokens.copy()

    @property
    def finished(self) -> bool:
        """Whether it took a stop token or failed. Finished with no error means valid."""
        if self._stop_unchecked:
            self._check_stop()
        return self._stopped or self._error is not None

    @property
    def error(self) -> MaskdError | None:
        """Why it failed. A failed sequence is allowed only stop tokens from then on."""
        if self._stop_unchecked:
            self._check_stop()
        return self._error

    @property
    def steered(self) -> bool:
        """Whether `max_tokens` narrowed a mask that one of its tokens was chosen under."""
        return self._steered_at is not None and self._steered_at < len(self._tokens)

    def accept(self, tokens: Iterable[int]) -> None:
        """Appends tokens to the log, without a call to the daemon.

        A token that the masks last received disallow fails the sequence and raises
        TokenRejected. Tokens with no known mask are checked by the next step; if one is
        a stop token, or the grammar is not exact, reading `finished` or `error` waits for
        that check. Further stop tokens after the end are padding, and are passed over.
        """
        mask, log = self._mask, self._tokens
        # The usual call, made once per row and step.
        if mask is not None and type(tokens) is list and len(tokens) == 1:
            token = tokens[0]
            if (
                type(token) is int
                and len(log) == self._synced
                and mask.allows(token)
                and token not in self._stop_tokens
            ):
                log.append(token)
                return
        self._settle()
        width = self._stream.width
        for token in integers(tokens):
            is_stop = token in self._stop_tokens
            if self._stopped or self._stop_unchecked or self._error is not None:
                if is_stop:
                    continue
                self._reject(f"token {token} comes after the end of the sequence")
            if not 0 <= token < width:
                self._reject(f"token {token} is out of range for a vocabulary of {width}")
            mask = self._next_mask()
            if mask is not None and not mask.allows(token):
                self._reject(f"token {token} is not allowed at position {len(log)}")
            log.append(token)
            if is_stop:
                self._stopped = mask is not None and self._grammar.exact
                self._stop_unchecked = not self._stopped

    def rollback(self, n: int) -> None:
        """Drops the last n tokens, span and stop tokens included. An error stays."""
        self._settle()
        if not 0 <= n <= len(self._tokens):
            raise UsageError(f"cannot roll back {n} of {len(self._tokens)} tokens")
        if n:
            del self._tokens[-n:]
            self._stopped = self._stop_unchecked = False
            if self._steered_at is not None and self._steered_at > len(self._tokens):
                self._steered_at = None
            if len(self._tokens) < self._synced:
                self._synced = len(self._tokens)
                self._mask = self._draft = None

    def fork(self) -> Sequence:
        """An independent sequence with the same log and state."""
        self._settle()
        twin = Sequence(self._stream, self._grammar, self._stop_tokens, self._opening)
        twin._steered_at = self._steered_at
        twin._tokens, twin._error = self._tokens.copy(), self._error
        twin._stopped, twin._stop_unchecked = self._stopped, self._stop_unchecked
        twin._synced, twin._mask, twin._draft = self._synced, self._mask, self._draft
        twin._parent = self._id if self._opened else self._parent
        return twin

    def close(self) -> None:
        """Frees its matcher in the daemon. The log stays readable. Never waits."""
        if not self._closed:
            self._closed = True
            self._last_step = self._mask = None
            if self._opened:
                self._stream.close_sequence(self._id)

    def __enter__(self) -> Sequence:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _add_open(self, step: pb.Step) -> pb.Open:
        """All but its grammar."""
        opened = step.opens.add()
        opened.CopyFrom(self._opening)
        opened.sequence = self._id
        return opened

    def _note_steering(self, position: int) -> None:
        if self._steered_at is None or position < self._steered_at:
            self._steered_at = position

    def _settle(self) -> None:
        if self._closed:
            raise UsageError("the sequence is closed")
        if self._pending is not None:
            self._pending.wait_masks()

    def _check_stop(self) -> None:
        if self._pending is None and self._error is None:
            if self._closed:
                self._fail(UsageError("the sequence was closed before its end was checked"))
            else:
                Exchange(self._stream, [self])
        if self._pending is not None:
            self._pending.wait_masks()

    def _next_mask(self) -> Mask | None:
        if len(self._tokens) == self._synced:
            return self._mask
        if self._draft is None:
            return None
        draft, masks, steered = self._draft
        edges = list(zip(draft.parents, draft.tokens, strict=True))
        node = -1
        for token in self._tokens[self._synced :]:
            if (node, token) not in edges:
                return None
            node = edges.index((node, token))
        if node in steered:
            self._note_steering(len(self._tokens))
        return masks[node]

    def _reject(self, message: str) -> NoReturn:
        error = TokenRejected(message)
        self._fail(error)
        raise error

    def _fail(self, error: MaskdError) -> None:
        if self._error is None:
            self._error, self._stop_unchecked, self._mask = error, False, None
            _metrics.count(f"failures:{type(error).__name__}")
            if self._opened:
                self._stream.close_sequence(self._id)
