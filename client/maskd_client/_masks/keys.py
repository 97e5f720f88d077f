"""Telling when a key of a JSON object could be about to repeat an earlier one.

A cached state does not know an object's earlier keys, which are a user's text. Its mask is right
unless one token could finish a repeat. Only those steps go to the daemon.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable
from typing import NamedTuple

_LEXEME = re.compile(rb'[{}\[\],"]')
_REST_OF_STRING = re.compile(rb'((?:[^"\\]|\\.)*)("|\\|)', re.DOTALL)
# No real token has this much text before a quote.
_MAX_ENDING = 256


def key_endings(tokens: Iterable[bytes]) -> frozenset[bytes]:
    """Each text that a token has before a quote, and so could end a key with."""
    endings = {part for token in tokens if b'"' in token for part in token.split(b'"')[:-1]}
    for ending in [ending for ending in endings if b"\\" in ending]:
        with contextlib.suppress(ValueError):
            endings.add(json.loads(b'"%s"' % ending).encode())
    return frozenset(endings)


class _Open(NamedTuple):
    parent: _Open | None
    # For an object: each text from which one token could finish an earlier key, and how many keys
    # came before that key. Forks and drafts share it, which can only add misses.
    near: dict[bytes, int] | None
    keys: int = 0
    # One token could write a whole repeat, here or in an enclosing object.
    is_unsafe: bool = False


class Keys(NamedTuple):
    """Where a log stands in the objects that it has open. Immutable."""

    endings: frozenset[bytes]
    open: _Open | None = None
    # The key being written, b"" if one comes next, and else None.
    key: bytes | None = None
    in_string: bool = False
    escaped: bool = False
    # The start of the object was not seen, so nothing is known of its keys.
    is_lost: bool = False

    @property
    def may_repeat(self) -> bool:
        if self.is_lost or self.open is None or self.open.is_unsafe:
            return True
        if self.key is None or self.open.near is None:
            return False
        return b"\\" in self.key or self.open.near.get(self.key, self.open.keys) < self.open.keys

    def begin(self, token: bytes) -> Keys:
        """After the token that opened an object. What it has before the bracket is not JSON's."""
        if token.count(b"{") != 1:
            return self._replace(is_lost=True)
        return self.after(token[token.index(b"{") :])

    def after(self, token: bytes) -> Keys:
        endings, opened, key, in_string, escaped, is_lost = self
        is_plain = in_string and not escaped and b'"' not in token and b"\\" not in token
        if is_lost or (is_plain and key is None):
            return self
        text, start = b"\\" * escaped + token, 0
        escaped = False
        while found := (_REST_OF_STRING.match if in_string else _LEXEME.search)(text, start):
            start = found.end()
            if in_string:
                key = None if key is None else key + found[1] + found[2].strip(b'"')
                if found[2] != b'"':
                    escaped = bool(found[2])
                    break
                if key is not None and opened is not None:
                    opened = _having(opened, key, endings)
                key, in_string = None, False
            elif found[0] == b'"':
                in_string = True
            else:
                if found[0] in b"{[":
                    near: dict[bytes, int] | None = {} if found[0] == b"{" else None
                    opened = _Open(opened, near, 0, opened is not None and opened.is_unsafe)
                elif found[0] != b",":
                    opened = opened and opened.parent
                has_keys = opened is not None and opened.near is not None
                key = b"" if has_keys and found[0] in b"{," else None
        return Keys(endings, opened, key, in_string, escaped)


def _having(opened: _Open, key: bytes, endings: frozenset[bytes]) -> _Open:
    assert opened.near is not None
    for length in range(max(0, len(key) - _MAX_ENDING), len(key) + 1):
        if key[length:] in endings or length == len(key):
            opened.near[key[:length]] = min(opened.keys, opened.near.get(key[:length], opened.keys))
    # A key with an escape has other spellings, which only the daemon compares.
    is_unsafe = opened.is_unsafe or key in endings or not key or b"\\" in key
    return opened._replace(keys=opened.keys + 1, is_unsafe=is_unsafe)
