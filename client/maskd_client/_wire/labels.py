"""Users' names as the values of a metric's label, of which there must be few."""

import threading
from collections import Counter

OTHER = "(other)"
MAX_TENANTS, MAX_SCHEMAS = 20, 50

_MAX_CHARS = 64
_MAX_CANDIDATES = 1024
_RECURRING = 20


class Labels:
    """Half of the values go to the first names, and half to names that recur.

    So a flood of one-off names leaves room for those that matter. All the rest are OTHER.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._given: set[str] = set()
        self._candidates: Counter[str] = Counter()

    def of(self, name: str) -> str:
        label = name[:_MAX_CHARS]
        if not label.isprintable():
            label = "".join(char if char.isprintable() else "\ufffd" for char in label)
        return label if label in self._given or self._admit(label) else OTHER

    def _admit(self, label: str) -> bool:
        with self._lock:
            if len(self._given) >= self._limit:
                return False
            if len(self._given) >= self._limit // 2:
                if len(self._candidates) >= _MAX_CANDIDATES:
                    self._candidates = Counter(dict(self._candidates.most_common(self._limit)))
                self._candidates[label] += 1
                if self._candidates[label] < _RECURRING:
                    return False
            self._given.add(label)
            return True
