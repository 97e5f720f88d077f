"""Reading from a log which keys its open JSON objects have, since cached states do not know.

Undeclared keys are a user's text. A state's mask is right unless one token could finish a repeat of
one, and only those steps go to the daemon. Optional keys have too many sets, so a state says which
of its tokens to take out once certain keys have been written.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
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
    # The bits of the declared keys that it has.
    written: int = 0


class Keys(NamedTuple):
    """Where a log stands in the objects that it has open. Immutable."""

    endings: frozenset[bytes]
    # The bit of each key that a condition may refer to.
    bits: Mapping[bytes, int]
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

    def written(self, levels: int) -> int:
        """The bits of the keys that the object has, this many levels out from the innermost."""
        opened = self.open
        for _ in range(levels):
            opened = opened and opened.parent
        return opened.written if opened else 0

    def begin(self, token: bytes) -> Keys:
        """After the token that opened an object. What it has before the bracket is not JSON's."""
        if token.count(b"{") != 1:
            return self._replace(is_lost=True)
        return self.after(token[token.index(b"{") :])

    def after(self, token: bytes) -> Keys:
        endings, bits, opened, key, in_string, escaped, is_lost = self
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
                    opened = _having(opened, key, endings, bits.get(key, 0))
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
        return Keys(endings, bits, opened, key, in_string, escaped)


def _having(opened: _Open, key: bytes, endings: frozenset[bytes], bit: int) -> _Open:
    assert opened.near is not None
    for length in range(max(0, len(key) - _MAX_ENDING), len(key) + 1):
        if key[length:] in endings or length == len(key):
            opened.near[key[:length]] = min(opened.keys, opened.near.get(key[:length], opened.keys))
    # A key with an escape has other spellings, which only the daemon compares.
    is_unsafe = opened.is_unsafe or key in endings or not key or b"\\" in key
    return _Open(opened.parent, opened.near, opened.keys + 1, is_unsafe, opened.written | bit)
