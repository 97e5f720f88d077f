"""Writing cached states, and what has been learned of them, into the draft table of a device.

A graph is written in the order in which its states arrived, whichever of them requests have been
in. So the table shows no more of anyone's output than the state cache and the drafter do.
"""

from __future__ import annotations

import itertools
import zlib
from array import array
from collections.abc import Iterable, Mapping

import numpy as np

from maskd_client._cache.conditions import named_keys
from maskd_client._cache.state_cache import Graph
from maskd_client._cache.states import SPAN_STRIDE, Blob
from maskd_client._drafts import layout
from maskd_client._drafts.drafter import ANY_KEY, GUESS_CHANCE, Drafter
from maskd_client._wire.proto import maskd_pb2 as pb

# The engine waits for `update`, so each call does about a millisecond of work, counted in states.
_STATES_PER_UPDATE = 24
_STATES_PER_CLASS_ROW = 24
# Enough for a free string. A pattern may have more unusual tokens, and the rarest then end a draft.
_MAX_LISTED = 8192
_SMALL_CLASS = 256
# One token in so many tells how large the classes are.
_SAMPLING = 16
_SPARE_STATES = 32


class _Written:
    """How much of one graph the table has."""

    def __init__(self) -> None:
        self.count = 0
        # By state id. A state has an address, and zeros there, before any edge leads to it.
        self.addresses = np.zeros(1, np.int32)
        # The same for the places inside spans, whose ids are far apart.
        self.in_spans: dict[int, int] = {}

    def address(self, state_id: int) -> int:
        if state_id < len(self.addresses):
            return int(self.addresses.item(state_id))
        return self.in_spans.get(state_id, 0)


class DraftTable:
    """It only grows. When it is full it begins again, with the graphs that are then in use."""

    def __init__(self, drafter: Drafter, width: int, max_words: int = layout.TABLE_WORDS) -> None:
        self._drafter, self._width, self._max_words = drafter, width, max_words
        self._clear()

    def update(self, graphs: Iterable[Graph]) -> layout.Writes | None:
        """Adds more of these graphs. Returns all that has changed since the last call."""
        self._budget = _STATES_PER_UPDATE
        changes = self._drafter.changes
        if len(changes) == changes.maxlen:
            # Some have been lost.
            self._clear()
        for name, state_id in {changes.popleft() for _ in range(len(changes))}:
            if (written := self._graphs.get(name)) and (at := self._address(written, state_id)):
                self._set(at + layout.LIKELY, self._likely(name, state_id, 0))
        for graph in graphs:
            # A grammar that has had only one sequence may never come again.
            if graph.sequences > 1 and graph.name and self._budget > 0:
                self._add_graph(graph)
        if len(self._words) > self._max_words:
            self._clear()
        return self._take_writes()

    def address(self, graph: Graph, state_id: int) -> int:
        """0 unless the table has the state. Valid until the next `update`."""
        written = self._graphs.get(graph.name)
        return self._address(written, state_id) if written else 0

    def _address(self, written: _Written, state_id: int) -> int:
        address = written.address(state_id)
        return address if self._words[address + layout.EDGES] else 0

    def _clear(self) -> None:
        self._words = array("i", [0] * layout.STATE_WORDS)
        self._graphs: dict[int, _Written] = {}
        self._class_rows: dict[bytes, int] = {}
        # The device has the words before this address, but for those that have changed.
        self._sent = len(self._words)
        self._changed: set[int] = set()

    def _take_writes(self) -> layout.Writes | None:
        start, self._sent = self._sent, len(self._words)
        changed, self._changed = list(self._changed), set()
        if start == self._sent and not changed:
            return None
        added = np.arange(start, self._sent, dtype=np.int32)
        addresses = np.concatenate([np.array(changed, np.int32), added])
        return layout.Writes(addresses, np.frombuffer(self._words, np.int32)[addresses])

    def _add_graph(self, graph: Graph) -> None:
        written = self._graphs.get(graph.name) or self._graphs.setdefault(graph.name, _Written())
        if written.count >= len(graph.messages):
            return
        # Another thread may add states, or drop the graph.
        messages, blobs = graph.messages.copy(), graph.blobs.copy()
        for data in itertools.islice(messages.values(), written.count, None):
            if self._budget <= 0 or graph.dropped:
                return
            message = pb.CachedState.FromString(data)
            [address] = self._reserve(written, [message.id])
            if message.by_context and message.targets and message.targets[0] in messages:
                # The span that followed the first context is a good guess for any other.
                message = pb.CachedState.FromString(messages[message.targets[0]])
            if message.span:
                self._add_span(written, address, message)
            elif not message.by_context:
                self._add_choice(written, address, message, graph.name, blobs)
            written.count += 1
            self._budget -= 1

    def _add_span(self, written: _Written, address: int, message: pb.CachedState) -> None:
        later = [self._append([0] * layout.STATE_WORDS) for _ in message.span[1:]]
        written.in_spans |= {message.id + SPAN_STRIDE * n: at for n, at in enumerate(later, 1)}
        later += self._reserve(written, message.targets[:1])
        for token, following in zip(message.span, later, strict=True):
            self._set(address + layout.LIKELY, self._map({}, layout.bid(token, layout.FORCED)))
            self._set(address + layout.EDGES, self._map({token: following}))
            address = following

    def _add_choice(
        self,
        written: _Written,
        address: int,
        message: pb.CachedState,
        name: int,
        blobs: list[Blob],
    ) -> None:
        targets = self._reserve(written, message.targets[:])
        edges = dict(zip(message.tokens, targets, strict=True))
        for token, key in named_keys(message.conditions).items():
            edges[token] = edges.get(token, 0) | key << layout.ADDRESS_BITS
        self._set(address + layout.EDGES, self._map(edges))
        guess = layout.bid(message.guess[0], GUESS_CHANCE) if message.guess else 0
        self._set(address + layout.LIKELY, self._likely(name, message.id, guess))
        if message.classes:
            # Of thousands of classes, few lead anywhere.
            by_class = np.frombuffer(message.class_targets, "<u2")
            live = by_class.nonzero()[0]
            reserved = self._reserve(written, by_class.take(live).tolist())
            self._set(
                address + layout.TARGETS, self._append([len(live), 0, *live.tolist(), *reserved])
            )
            self._set(address + layout.CLASSES, self._class_row(blobs[message.classes - 1].data))

    def _likely(self, name: int, state_id: int, guess: int) -> int:
        learned = self._drafter.likely(name, state_id)
        bids = {key: layout.bid(token, chance) for key, (token, chance) in learned.items()}
        default = bids.pop(ANY_KEY, guess)
        return self._map(bids, default) if bids or default else 0

    def _class_row(self, blob: bytes) -> int:
        """Most tokens share a class, so the map lists only the others."""
        if blob not in self._class_rows:
            data = zlib.decompress(blob)
            classes = np.frombuffer(data, f"<u{len(data) // self._width}", self._width)
            sizes = np.bincount(classes[::_SAMPLING], minlength=1 << 8 * classes.itemsize)
            tokens = np.flatnonzero(classes != (usual := int(sizes.argmax())))
            if len(tokens) > _MAX_LISTED:
                # Structure is in the small classes, and the common tokens have the low ids.
                is_kept = (sizes < _SMALL_CLASS // _SAMPLING).take(classes.take(tokens))
                is_kept[: max(0, _MAX_LISTED - np.count_nonzero(is_kept))] = True
                tokens = tokens[is_kept][:_MAX_LISTED]
            self._class_rows[blob] = self._append([len(tokens), usual])
            words = np.concatenate([tokens, classes.take(tokens)]).astype(np.int32)
            self._words.frombytes(words.tobytes())
            self._budget -= _STATES_PER_CLASS_ROW
        return self._class_rows[blob]

    def _reserve(self, written: _Written, state_ids: list[int]) -> list[int]:
        """Their addresses. Ids are given out in order, so all before the highest get theirs too."""
        if (lacking := max(state_ids, default=0) + 1 - len(written.addresses)) > 0:
            count = lacking + _SPARE_STATES
            first = self._append([0] * (count * layout.STATE_WORDS))
            added = first + layout.STATE_WORDS * np.arange(count, dtype=np.int32)
            written.addresses = np.concatenate([written.addresses, added])
        return list(map(written.addresses.item, state_ids))

    def _map(self, values: Mapping[int, int], default: int = 0) -> int:
        keys = sorted(values)
        return self._append([len(keys), default, *keys, *map(values.__getitem__, keys)])

    def _append(self, words: list[int]) -> int:
        address = len(self._words)
        self._words.extend(words)
        return address

    def _set(self, address: int, word: int) -> None:
        self._words[address] = word
        if address < self._sent:
            self._changed.add(address)
