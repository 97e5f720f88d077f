"""What the sequences of one client share: its connection, its caches and its drafter."""

from __future__ import annotations

import threading

from maskd_client._cache.grammar_cache import GrammarCache
from maskd_client._cache.state_cache import StateCache
from maskd_client._cache.state_fetcher import StateFetcher
from maskd_client._drafts.drafter import Drafter
from maskd_client._transport.connection import Options
from maskd_client._transport.dispatcher import Dispatcher
from maskd_client._transport.reconnect import Reconnector


class Session:
    # Its compiles and sequences serve no request, so the daemon counts no failure of theirs.
    is_shadow = False

    def __init__(self, reconnector: Reconnector, width: int, options: Options) -> None:
        """Waits for a first daemon."""
        self.width = width
        self.cache = StateCache(options.state_cache_bytes, width)
        self.grammars, self.drafter = GrammarCache(), Drafter()
        self.dispatcher = Dispatcher(reconnector, options, self)
        self.fetcher = StateFetcher(self.cache, lambda: self.dispatcher.connection)

    def on_new_daemon(self, is_other_version: bool) -> None:
        # It may not hold these grammars, and another version may give other masks.
        self.grammars.clear()
        if is_other_version:
            self.cache.clear()

    def after_fork(self) -> None:
        self.cache.lock = threading.Lock()

    def close(self) -> None:
        if not self.dispatcher.is_inherited:
            self.fetcher.close()
            self.dispatcher.close()
