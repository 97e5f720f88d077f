"""Reading which keys a log's open JSON objects have, and which tokens would repeat one.

Neither a grammar library nor a cached state knows the undeclared keys, which are a user's text. So
the workers and the client both read them here. The workers import nothing else of the client's.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

_BETWEEN, _IN_STRING, _ESCAPED = range(3)
_QUOTE, _BACKSLASH, _COMMA, _OBJECT, _ARRAY = b'"\\,{['
_MARK = re.compile(rb'[{}\[\],"]')
_REST_OF_STRING = re.compile(rb'((?:[^"\\]|\\.)*)("|\\|)', re.DOTALL)
_ESCAPE = rb'\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt])'
_ESCAPES = re.compile(rb"%s(?:%s)*" % (_ESCAPE, _ESCAPE))
_LONGEST_ESCAPE = 6
_ESCAPE_LETTERS, _NONE = b'"\\/bfnrtu', frozenset[int]()
_GOES_ON_WITH_CODE = b"0123456789abcdefABCDEF\\"
# A token that could finish two keys.
TWO_KEYS = re.compile(rb'"\s*:.+,\s*"[^"]*"', re.DOTALL)


class _Store(NamedTuple):
    """An object's keys. Forks and drafts share it for as long as they write the same ones."""

    by_number: dict[int, bytes]
    # A key's stem is what is left without any text that a token has before a quote.
    by_stem: dict[bytes, dict[bytes, int]]


class Open(NamedTuple):
    """An object, or an array if it has no store."""

    parent: Open | None
    store: _Store | None
    # How many of the store's keys it has, and its latest one, which is stored only with the next.
    # So a draft or a trial that ends one key makes no copy of the store.
    stored: int
    latest: bytes | None
    # The keys of this object, and of those around it, that fit into one token.
    small: tuple[bytes, ...]
    # The bits of its declared keys.
    written: int


# Where a log stands: the innermost container, the key being written (b"" if one comes next, and
# else None), and whether it is in a string. It is a plain tuple, since most tokens make one.
Keys = tuple[Open | None, bytes | None, int]
START: Keys = None, None, _BETWEEN


class KeyReader:
    def __init__(self, tokens: Sequence[bytes]) -> None:
        self._tokens = tokens
        ending_with = defaultdict[bytes, list[int]](list)
        # By key and mode, the tokens that have all of it between two quotes.
        self._holding: dict[bytes, tuple[list[int], ...]] = {}
        self._within_escape: dict[int, list[int]] = {_IN_STRING: [], _ESCAPED: []}
        quoting = [(token, text) for token, text in enumerate(tokens) if _QUOTE in text]
        for token, text in quoting:
            if (ending := _ending(text)) is not None:
                ending_with[_decoded(ending)].append(token)
                self._within_escape[_IN_STRING] += [token] * (text[0] in _GOES_ON_WITH_CODE)
            if text[0] in _ESCAPE_LETTERS and _ending(b"\\" + text) is not None:
                self._within_escape[_ESCAPED].append(token)
            for mode in (_BETWEEN, _IN_STRING, _ESCAPED):
                strings = [content for mark, content in _read(mode, text)[1] if mark == _QUOTE]
                for whole in strings[mode != _BETWEEN :]:
                    self._holding.setdefault(_decoded(whole), ([], [], []))[mode].append(token)
        self._ending_with = {text: frozenset(found) for text, found in ending_with.items()}
        self._ending_bytes = bytes(set(b"".join(self._ending_with)))
        # These can repeat a key that no earlier token has finished.
        self.with_two_keys = frozenset(token for token, text in quoting if TWO_KEYS.search(text))

    def after(self, keys: Keys, text: bytes, bits: Mapping[bytes, int]) -> Keys | None:
        """None if the text repeats a key. `bits` has one for each declared key that matters."""
        opened, key, mode = keys
        if mode == _IN_STRING and _QUOTE not in text and _BACKSLASH not in text:
            return keys if key is None else (opened, key + text, mode)
        following, events = _read(mode, text)
        if not events and following == mode:
            return keys
        for mark, content in events:
            if mark == _QUOTE:
                if key is not None and opened is not None:
                    if (opened := self._having(opened, key + content, bits)) is None:
                        return None
                    key = None
            elif not mark:
                key = None if key is None else key + content
            elif mark == _COMMA:
                key = None if opened is None or opened.store is None else b""
            elif mark in (_OBJECT, _ARRAY):
                store, key = (_Store({}, {}), b"") if mark == _OBJECT else (None, None)
                opened = Open(opened, store, 0, None, opened.small if opened else (), 0)
            else:
                opened, key = opened and opened.parent, None
        return opened, key, following

    def repeating(self, keys: Keys) -> frozenset[int]:
        """The tokens that would finish a key which its object has. Nearly always there are none."""
        opened, key, mode = keys
        found, doubtful = _NONE, self.with_two_keys
        if opened and opened.small:
            doubtful = doubtful.union(*[self._holding[small][mode] for small in opened.small])
        if key is not None and mode != _BETWEEN and opened and opened.latest is not None:
            is_near_escape = _BACKSLASH in key[-_LONGEST_ESCAPE:]
            key = _decoded(key) if _BACKSLASH in key else key
            for earlier in self._alike(opened, key):
                if earlier.startswith(key):
                    ending = self._ending_with.get(earlier[len(key) :], _NONE)
                    found = found | ending if found else ending
            if is_near_escape:
                found, doubtful = _NONE, doubtful.union(found, self._within_escape[mode])
        if not doubtful:
            return found
        return found.union(t for t in doubtful if self.after(keys, self._tokens[t], {}) is None)

    def _alike(self, opened: Open, key: bytes) -> list[bytes]:
        """The latest of the object's keys, and those with this stem."""
        assert opened.store is not None
        found = [] if opened.latest is None else [opened.latest]
        if alike := opened.store.by_stem.get(key.rstrip(self._ending_bytes)):
            found += [earlier for earlier, n in list(alike.items()) if n < opened.stored]
        return found

    def _having(self, opened: Open, key: bytes, bits: Mapping[bytes, int]) -> Open | None:
        parent, store, stored, latest, small, written = opened
        assert store is not None
        written |= bits.get(key, 0)
        if _BACKSLASH in key:
            key = _decoded(key)
        if latest is not None:
            if key in self._alike(opened, key):
                return None
            if store.by_number.setdefault(stored, latest) != latest:
                store, shared = _Store({}, {}), store.by_number
                for number in range(stored):
                    self._put(store, number, shared[number])
            self._put(store, stored, latest)
            stored += 1
        small = (*small, key) if key in self._holding and key not in small else small
        return Open(parent, store, stored, key, small, written)

    def _put(self, store: _Store, number: int, key: bytes) -> None:
        store.by_number[number] = key
        store.by_stem.setdefault(key.rstrip(self._ending_bytes), {})[key] = number


@lru_cache(1 << 13)
def _read(mode: int, text: bytes) -> tuple[int, tuple[tuple[int, bytes], ...]]:
    """The mode after the text, and its marks. A quote ends a string, and 0 leaves one unfinished.

    Those two come with their part of the string's content.
    """
    events, start, skipped = [], 0, int(mode == _ESCAPED)
    text, mode = b"\\" * skipped + text, min(mode, _IN_STRING)
    while found := (_MARK.search if mode == _BETWEEN else _REST_OF_STRING.match)(text, start):
        start = found.end()
        if mode == _BETWEEN:
            if found[0] == b'"':
                mode = _IN_STRING
            else:
                events.append((found[0][0], b""))
        elif found[2] == b'"':
            events.append((_QUOTE, found[1][skipped:]))
            mode, skipped = _BETWEEN, 0
        else:
            events += [(0, found[0][skipped:])] * bool(found[0])
            return _ESCAPED if found[2] else _IN_STRING, tuple(events)
    return mode, tuple(events)


def _ending(text: bytes) -> bytes | None:
    """What it adds to a string before it ends it, if it does."""
    found = _REST_OF_STRING.match(text)
    return found[1] if found and found[2] == b'"' else None


def _decoded(key: bytes) -> bytes:
    """An unfinished escape or character stays as it is."""
    return _ESCAPES.sub(
        lambda run: json.loads(b'"%s"' % run[0]).encode(errors="surrogatepass"), key
    )
