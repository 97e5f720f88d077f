"""The cached states that one token log passes through."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from maskd_client._cache.state_cache import GraphKey
from maskd_client._cache.state_fetcher import StateFetcher, StateRequest
from maskd_client._cache.states import START, State
from maskd_client._wire.keys import START as START_KEYS
from maskd_client._wire.keys import KeyReader
from maskd_client._wire.proto import maskd_pb2 as pb

# A log keeps what it has of a key at each of the key's tokens.
_MAX_KEY_BYTES = 1024


class Vocabulary(Protocol):
    @property
    def tokens(self) -> Sequence[bytes]: ...

    @property
    def _key_reader(self) -> KeyReader: ...


class SequenceSettings(NamedTuple):
    """What a sequence was opened with. Its forks share them."""

    key: GraphKey
    source: pb.Grammar
    # True unless the grammar is best-effort: the masks alone make every output valid.
    exact: bool
    vocabulary: Vocabulary
    max_tokens: float
    reasoning_budget: float
    name: str = ""


class Visited:
    """The log's state at each offset, as far as it is known. It can be rebuilt from the log."""

    __slots__ = (
        "_answered",
        "_fetcher",
        "_latest_key",
        "_request",
        "_state_at_offset",
        "graph",
        "settings",
        "states",
    )

    def __init__(self, fetcher: StateFetcher, settings: SequenceSettings) -> None:
        self._fetcher, self.settings = fetcher, settings
        self.states: list[State] = []
        self._request: StateRequest | None = None
        self.graph = fetcher.cache.open(settings.key)
        self._state_at_offset: dict[int, int] = {}
        # The daemon has answered for the offsets up to this one, so asking again is useless.
        self._answered = -1
        # An offset, and the latest key there.
        self._latest_key = 0, 0

    def fork(self) -> Visited:
        """A fork is no new request, so it does not make its grammar count as recurring."""
        twin = self.copy()
        twin._request, twin._state_at_offset = None, self._state_at_offset.copy()
        return twin

    def copy(self) -> Visited:
        """A snapshot for the same log."""
        twin = copy.copy(self)
        twin.states = self.states.copy()
        return twin

    def truncate(self, length: int) -> None:
        del self.states[length + 1 :]
        self._answered = min(self._answered, length)
        if self._latest_key[0] > length:
            self._latest_key = 0, 0
        if self._state_at_offset:
            self._state_at_offset = {
                offset: state for offset, state in self._state_at_offset.items() if offset <= length
            }

    def follow(self, tokens: list[int], checked: int, may_ask: bool = True) -> State | None:
        """The state at the log's end, or None for a miss, which with `may_ask` starts a fetch.

        The daemon has already accepted the log's first `checked` tokens.
        """
        if self.graph.dropped and may_ask:
            self.graph = self._fetcher.cache.open(self.settings.key)
            self.truncate(-1)
        states, budget = self.states, self.settings.reasoning_budget
        while (offset := len(states)) <= len(tokens):
            if not offset:
                state = self._within_budget(self._state(START), 0)
            elif states[-1].reasoning and offset > max(budget, checked):
                # Only the daemon knows whether this token belongs to the forced marker.
                return None
            elif states[-1].uncacheable and offset > checked:
                # Only the daemon knows whether this token repeats a key.
                return None
            else:
                state = self.after(states[-1], tokens[offset - 2], tokens[offset - 1], offset)
                if state is None and self._state_at_offset and offset in self._state_at_offset:
                    if states[-1].keys is not None and offset > checked:
                        # The deriver lets keys repeat, so its reply does not vouch for this token.
                        return None
                    state = self._within_budget(self._state(self._state_at_offset[offset]), offset)
                    state = state and self._for_log(state, states[-1], tokens[offset - 1], False)
            if state is not None:
                states.append(state)
            elif not self._read_reply(tokens):
                if may_ask:
                    self._ask(tokens)
                return None
        return states[-1] if self.holds(states[-1], len(tokens)) else None

    def latest_key(self, tokens: list[int], offset: int) -> int:
        """The last optional key that a token before `offset` singled out, or 0.

        A state forgets which key came last, and that is what foretells the next.
        """
        start, key = self._latest_key if self._latest_key[0] <= offset else (0, 0)
        states = self.states
        for at in range(start, end := min(offset, len(states))):
            if named := states[at].named:
                key = named.get(tokens[at], key)
        self._latest_key = max(start, end), key
        return key

    def holds(self, state: State, offset: int) -> bool:
        """Whether the state's mask is usable at this offset."""
        return offset < self.settings.reasoning_budget if state.reasoning else not state.uncacheable

    def after(self, state: State, previous: int, token: int, offset: int) -> State | None:
        """The state at `offset`, given the one before and the last two tokens."""
        if (state_id := state.edges.get(token)) is None:
            state_id = state.targets[state.classes[token]]
        graph = self.graph
        following = graph.states.get(state_id) or self._fetcher.cache.load(graph, state_id)
        if following is not None and following.by_context:
            context = (previous, token) if offset > 1 else (token,)
            following = self._state(graph.contexts.get((state_id, *context), 0))
        if following is None or token in state.banned:
            return None
        if offset + following.need > self.settings.max_tokens:
            return None
        return following if following.is_plain else self._for_log(following, state, token, True)

    def ask_ahead(self, tokens: list[int], draft: list[int]) -> None:
        """Fetches the states along a draft that left the cached ones, if the fetcher is idle."""
        if self._fetcher.idle and self.settings.max_tokens == math.inf:
            self._fetcher.ask(self.graph, self.settings.source, StateRequest(tokens + draft))

    def _for_log(self, state: State, before: State, token: int, counts: bool) -> State | None:
        """Adds what this log has counted and remembered. None if only the daemon can go on."""
        vocabulary, keys, spent = self.settings.vocabulary, before.keys, 0
        text = vocabulary.tokens[token] if token < len(vocabulary.tokens) else b""
        if counts and state.slack and before.slack:
            spent = before.spent + len(text)
        if spent > state.slack:
            return None
        if not (state.in_keyed_object or (state.uncacheable and keys)):
            return state.for_log(spent, None, None) if spent else state
        if keys is None:
            if before.uncacheable or text.count(b"{") != 1:
                return _lost(state)
            # What the token has before the bracket is not JSON's.
            keys, text = START_KEYS, text[text.index(b"{") :]
        reader = vocabulary._key_reader
        if (keys := reader.after(keys, text, self.graph.key_bits)) is None:
            return None
        if keys is before.keys and state.id == before.id and spent == before.spent:
            # As inside most strings.
            return before
        if len(keys[1] or b"") > _MAX_KEY_BYTES:
            return _lost(state)
        banned = state.conditions.banned(keys[0]) if state.conditions else None
        if repeating := reader.repeating(keys):
            banned = repeating | banned if banned else repeating
        return state.for_log(spent, keys, banned)

    def _state(self, state_id: int) -> State | None:
        return self.graph.states.get(state_id) or self._fetcher.cache.load(self.graph, state_id)

    def _within_budget(self, state: State | None, offset: int) -> State | None:
        return None if state is None or offset + state.need > self.settings.max_tokens else state

    def _ask(self, tokens: list[int]) -> None:
        if len(self.states) > self._answered:
            wanted = self._request = self._request or StateRequest(tokens)
            if not wanted.queued:
                self._fetcher.ask(self.graph, self.settings.source, wanted)

    def _read_reply(self, tokens: list[int]) -> bool:
        if self._request is None or (reply := self._request.reply) is None:
            return False
        self._request.reply = None
        if reply.graph is self.graph:
            # The log may have been rolled back since it was sent.
            same = self._answered = common_prefix(reply.tokens, tokens)
            self._state_at_offset = {
                offset: state for offset, state in reply.state_at_offset.items() if offset <= same
            }
        return True


def _lost(state: State) -> State:
    """For a log whose keys are not known. It stays so until it has left their object."""
    twin = state.for_log(0, None, None)
    twin.uncacheable = True
    return twin


def common_prefix(a: list[int], b: list[int]) -> int:
    """The length of the common prefix. Fast when the lists differ only near their ends."""
    length = min(len(a), len(b))
    while a[:length] != b[:length]:
        length -= 1
    return length
