"""A grammar inside a worker, and opening sequences on it."""

import math
import pickle

from maskd.backends.base import Backend, Compiled, Vocab
from maskd.backends.guide import Guide
from maskd.worker.answers import Answers, Budget
from maskd.worker.checks import Checker
from maskd.worker.cursor import Cursor
from maskd.worker.marker import find_marker
from maskd.worker.messages import Failed, Fault, Open
from maskd.worker.reasoning import ReasoningCursor
from maskd.worker.spans import Splitter

AnyCursor = Cursor | ReasoningCursor

_MAX_GUIDE_STATES = 8000


class Grammar:
    def __init__(
        self, compiled: Compiled, backend: Backend, vocab: Vocab, splitter: Splitter | None
    ) -> None:
        loaded = backend.load(compiled)
        self.checker = Checker(compiled.checks, loaded, vocab) if compiled.checks else None
        self._answers = Answers(loaded, vocab.ban(compiled.named_special), vocab, splitter)
        self._endings = pickle.loads(compiled.endings) if compiled.endings else None
        self._guide: Guide | None = None
        self._vocab, self._min_tokens = vocab, compiled.min_tokens

    def open(self, opened: Open) -> AnyCursor:
        """Raises Failed."""
        marker = None
        if opened.marker is not None:
            marker = find_marker(opened.marker, self._vocab, opened.stop_tokens)
        budget, room = None, math.inf
        if opened.max_tokens is not None:
            budget = Budget(self._current_guide(), opened.max_tokens)
            needed = self._min_tokens + (marker.most_tokens if marker else 0)
            if (room := opened.max_tokens - needed) < 0:
                message = f"max_tokens is {opened.max_tokens}, but the shortest output takes"
                raise Failed(Fault.GRAMMAR, f"{message} {needed} tokens")
        if marker is None:
            cursor = self._answers.begin(opened.stop_tokens, budget)
            assert cursor is not None
            return cursor
        thinking = math.inf if opened.thinking_tokens is None else opened.thinking_tokens
        return ReasoningCursor(marker, self._answers, budget, thinking, room)

    def _current_guide(self) -> Guide:
        """One that has grown large is left to the sequences that use it."""
        if self._endings is None:
            raise Failed(Fault.INVALID_EDIT, "max_tokens needs a grammar compiled as steerable")
        if self._guide is None or self._guide.size > _MAX_GUIDE_STATES:
            self._guide = Guide(self._endings, self._vocab)
        return self._guide
